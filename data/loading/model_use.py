"""Observing whether a loader's dataset, collate function or sampler holds the model that is being trained.

Such data must be made from the current weights. A worker has only a copy of them, and works ahead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from concern.seeding import CPU
from concern.tensors import is_dense
from data.loading.changes.loading_code import is_user_function
from data.loading.changes.snapshot import search_from
from data.loading.contents import is_hugging_face_stream, reachable_objects
from data.loading.hugging_face import is_stage, stages_of

trained_model: ContextVar[nn.Module | None] = ContextVar("trained_model", default=None)


@contextmanager
def feeding(model: nn.Module) -> Iterator[None]:
    """Make the feeds (sources of batches) know during the block that `model` is being trained."""
    token = trained_model.set(model)
    try:
        yield
    finally:
        trained_model.reset(token)


def path_to_model(*roots: Any) -> str | None:
    """Return where these objects hold a layer or a weight of the trained model, such as `Rollouts.policy`.

    Their attributes and closures are searched, and the variables that their code reads. Return None if they
    hold nothing of the model, or outside of `feeding`.
    """
    model = trained_model.get()
    if model is None:
        return None
    layer_ids = {id(layer) for layer in model.modules() if next(layer.parameters(), None) is not None}
    addresses = {address_of(tensor) for tensor in (*model.parameters(), *model.buffers())} - {0}
    objects, search = search_from(*roots, *stage_arguments(*roots))
    for path, value in (*objects, *search.objects):
        if id(value) in layer_ids or (isinstance(value, Tensor) and address_of(value) in addresses):
            return path
    return None


def device_to_seed(*roots: Any) -> torch.device:
    """Return the trained model's device if these objects hold the model, and otherwise the CPU.

    Such data may draw from that device's generator. Other data leaves the device alone.
    """
    model = trained_model.get()
    weight = None if model is None else next(model.parameters(), None)
    return CPU if weight is None or weight.is_cpu or not path_to_model(*roots) else weight.device


def runs_user_code(dataset: Any) -> bool:
    """Return whether reading a dataset may run a function or a method of the user's."""
    _, search = search_from(dataset, *stage_arguments(dataset))
    return any(map(is_user_function, search.functions))


def stage_arguments(*roots: Any) -> list[Any]:
    """Return the functions, and their keywords, that were given to the Hugging Face streams in `roots`."""
    streams = [value for _, value in reachable_objects(*roots) if is_hugging_face_stream(value)]
    values = [value for stream in streams for stage in stages_of(stream) for value in vars(stage).values()]
    return [value for value in values if not is_stage(value) and (callable(value) or isinstance(value, dict))]


def address_of(tensor: Tensor) -> int:
    """Return the address of a tensor's storage, which its views share, or 0 if it has no plain storage."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else 0
