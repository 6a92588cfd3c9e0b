"""Arguments that DB passes to its users' components, and that labrig passes only to those that ask."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from experiment.distributed.ranks import local_rank


def with_accepted(method: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return the method with each of the options bound that its signature has a parameter for."""
    parameters = inspect.signature(method).parameters
    return partial(method, **{name: value for name, value in options.items() if name in parameters})


def builder_call(builder: Any) -> Callable[..., Any]:
    """Return the builder's `build` as a function of the device alone.

    A builder in DB's style is told that the run is not distributed, since labrig does the distributing.
    """
    return with_accepted(builder.build, distributed=False, local_rank=local_rank())


def output_call(method: Callable[..., Any], representer: Any, flags: dict[str, Any]) -> Callable[..., Any]:
    """Return a representer's `represent` or a measurer's `validate_measure`, with DB's extra arguments bound.

    `is_output_polygon` and `box_thresh` come from the flags, or else from the representer's settings.
    """
    polygon = flags.get("polygon", getattr(representer, "polygon", False))
    box_thresh = flags.get("box_thresh", getattr(representer, "box_thresh", 0.6))
    return with_accepted(method, is_output_polygon=polygon, box_thresh=box_thresh)
