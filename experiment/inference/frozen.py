"""Finding the non-tensor values in a batch that a model reads, which tracing freezes into constants."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from concern.nested import KeyPath, Unreadable, leaves, replace_at
from concern.seeding import seed_globals
from concern.tensors import is_identical, is_sequence_without_tensors, map_tensors, tensors_by_path
from experiment.inference.names import name_for_path


def frozen_values(model: nn.Module, batch: Any) -> dict[str, dict[str, Any]]:
    """Return the non-tensor values in the batch that the model reads, and that tracing would make constant.

    An exported file is correct only for these values, so it records them as `{name: {"key": path, "value":
    value}}`. A value counts as read if replacing it with a placeholder makes the model fail or changes its
    prediction.
    """

    @torch.no_grad()
    def outputs_with(replacements: dict[KeyPath, Any]) -> dict[KeyPath, Tensor]:
        """Return the model's output tensors for a copy of the batch with these values replaced."""
        seed_globals("export")
        return tensors_by_path(
            model(replace_at(map_tensors(batch, torch.clone), replacements), training=False)
        )

    def is_read(path: KeyPath) -> bool:
        """Return whether the model fails, or predicts differently, with a placeholder at this key path."""
        try:
            outputs = outputs_with({path: Unreadable()})
        except Exception:
            return True
        return not all(is_identical(tensor, outputs.get(key)) for key, tensor in expected_outputs.items())

    values = non_tensor_values(batch)
    expected_outputs = outputs_with({}) if values else {}
    return {
        name_for_path(path, "input"): {"key": list(path), "value": value_summary(value)}
        for path, value in values.items()
        if is_read(path)
    }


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
