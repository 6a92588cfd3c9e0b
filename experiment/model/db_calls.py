"""Calling components that were written for DB (the DBNet authors' project).

DB passes extra arguments to its components. labrig passes each only to a method that declares it.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from experiment.distributed.ranks import local_rank
from experiment.model.quantized import keep_weights_as_quantized


def bind_accepted(method: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return a partial of `method` with those keyword `options` that it declares. The rest are dropped."""
    parameters = inspect.signature(method).parameters
    return partial(method, **{name: value for name, value in options.items() if name in parameters})


def builder_call(builder: Any) -> Callable[..., Any]:
    """Return the builder's `build` as a function of the device alone.

    A builder written for DB (the DBNet authors' project) also gets `local_rank` and `distributed=False`,
    since labrig handles distributed training itself.
    """
    build = bind_accepted(builder.build, distributed=False, local_rank=local_rank())

    def build_model(device: Any) -> Any:
        model = build(device)
        if isinstance(model, nn.Module):
            keep_weights_as_quantized(model)
        return model

    return build_model


def output_call(method: Callable[..., Any], representer: Any, flags: dict[str, Any]) -> Callable[..., Any]:
    """Return a representer's `represent` or a measurer's `validate_measure`, with extra arguments bound.

    Methods written for DB (the DBNet authors' project) may take `is_output_polygon` and `box_thresh`. Each is
    bound only if the method declares it. The values come from the command-line `flags`, or else from the
    representer's attributes.
    """
    polygon = flags.get("polygon", getattr(representer, "polygon", False))
    box_thresh = flags.get("box_thresh", getattr(representer, "box_thresh", 0.6))
    return bind_accepted(method, is_output_polygon=polygon, box_thresh=box_thresh)
