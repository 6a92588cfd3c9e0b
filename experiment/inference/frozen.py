"""Finding the non-tensor values in a batch that a model reads, which tracing freezes into constants."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.nested import KeyPath, Unreadable, leaves, replace_at
from concern.seeding import seed_globals
from concern.tensors import is_identical, is_sequence_without_tensors, map_tensors, tensors_by_path
from experiment.inference.names import name_for_path

MAX_TRIED_VALUES = 100  # A value such as a file's name differs in each sample, and each try runs the model.


@torch.no_grad()
def outputs_with(model: nn.Module, batch: Any, replacements: dict[KeyPath, Any]) -> dict[KeyPath, Tensor]:
    """Return the model's output tensors for a copy of the batch with the values at these paths replaced."""
    seed_globals("export")
    return tensors_by_path(model(replace_at(map_tensors(batch, torch.clone), replacements), training=False))


def changes_outputs(
    model: nn.Module, batch: Any, replacements: dict[KeyPath, Any], expected: dict[KeyPath, Tensor]
) -> bool:
    """Return whether the model fails, or gives other outputs than `expected`, with these values replaced."""
    try:
        outputs = outputs_with(model, batch, replacements)
    except Exception:
        return True
    return not all(is_identical(tensor, outputs.get(key)) for key, tensor in expected.items())


def frozen_values(model: nn.Module, batch: Any) -> dict[str, dict[str, Any]]:
    """Return the non-tensor values in the batch that the model reads, and that tracing would make constant.

    An exported file is correct only for these values, so it records them as `{name: {"key": path, "value":
    value}}`. A value counts as read if replacing it with a placeholder makes the model fail or changes its
    prediction.
    """
    values = non_tensor_values(batch)
    expected_outputs = outputs_with(model, batch, {}) if values else {}
    return {
        name_for_path(path, "input"): {"key": list(path), "value": value_summary(value)}
        for path, value in values.items()
        if changes_outputs(model, batch, {path: Unreadable()}, expected_outputs)
    }


def require_constant(
    model: nn.Module, traced_batch: Any, frozen: Mapping[str, Mapping[str, Any]], batches: Iterable[Any]
) -> None:
    """Raise InputError if a value that tracing made constant would change the prediction for some batch.

    `frozen` is what `frozen_values` returned for `traced_batch`, and `batches` have the size of that batch.
    """
    traced_values = non_tensor_values(traced_batch)
    tried_values = {name: [entry["value"]] for name, entry in frozen.items()}
    for batch in batches:
        values = non_tensor_values(batch)
        for name, entry in frozen.items():
            path = tuple(entry["key"])
            value = value_summary(values.get(path))
            if value in tried_values[name] or len(tried_values[name]) > MAX_TRIED_VALUES:
                continue
            tried_values[name].append(value)
            if changes_outputs(model, batch, {path: traced_values[path]}, outputs_with(model, batch, {})):
                raise InputError(
                    f"the prediction depends on `{name}`, which is {reprlib.repr(entry['value'])} in one "
                    f"batch and {reprlib.repr(value)} in another, but only a tensor can be an input of a "
                    "graph; collate it as a tensor, or export to .safetensors"
                )


def non_tensor_values(batch: Any) -> dict[KeyPath, Any]:
    """Return the non-tensor values inside a batch, by key path.

    A list without tensors counts as one value, since it may have an item for each sample.
    """
    pairs = leaves(batch, is_sequence_without_tensors)
    return {path: value for path, value in pairs if path and not isinstance(value, Tensor)}


def value_summary(value: Any) -> Any:
    """Return a JSON-compatible form of a batch's value, to store at export and to compare with later batches.

    A list of equal items is reduced to one item, so that the result does not depend on the batch size.
    """

    def as_json_value(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else repr(item)

    summary = json.loads(json.dumps(value, skipkeys=True, default=as_json_value), parse_constant=str)
    if isinstance(summary, list) and all(item == summary[0] for item in summary):
        return summary[:1]
    return summary
