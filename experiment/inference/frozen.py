"""The values of a batch that are no tensors. A graph keeps those that the model reads as they were traced."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from concern.seeding import seed_globals
from concern.tensors import identical, map_tensors
from experiment.inference.nested import Place, fields_of, name_of, tensors_in, with_value


class Unreadable:
    """Any use of it fails."""

    def fail(self, *_: Any) -> NoReturn:
        raise TypeError("this value was read")

    __eq__ = __hash__ = __bool__ = __str__ = fail


def frozen_values(model: nn.Module, batch: Any) -> dict[str, dict[str, Any]]:
    """For the metadata: each value without which the model fails, or predicts otherwise."""

    @torch.no_grad()
    def outputs(given: Any) -> dict[Place, Tensor]:
        seed_globals("export")
        return tensors_in(model(map_tensors(given, torch.clone), training=False))

    def is_read(place: Place) -> bool:
        try:
            found = outputs(with_value(batch, place, Unreadable()))
        except Exception:
            return True
        return not all(identical(tensor, found.get(key)) for key, tensor in expected.items())

    values = dict(other_values(batch))
    expected = outputs(batch) if values else {}
    return {
        name_of(place, "input"): {"key": list(place), "value": summary(value)}
        for place, value in values.items()
        if is_read(place)
    }


def other_values(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """A list without tensors is one value, as it may have an item for each sample."""
    parts = fields_of(value)
    if parts is None and isinstance(value, list | tuple) and tensors_in(value):
        parts = dict(enumerate(value))
    if parts is not None:
        for key, part in parts.items():
            yield from other_values(part, (*place, key))
    elif place and not isinstance(value, Tensor):
        yield place, value


def summary(value: Any) -> Any:
    """As JSON has it. A list of equal items keeps one, so that the size of the batch does not matter."""
    text = json.dumps(value, skipkeys=True, default=lambda one: getattr(one, "tolist", one.__repr__)())
    plain = json.loads(text, parse_constant=str)
    return plain[:1] if isinstance(plain, list) and all(one == plain[0] for one in plain) else plain
