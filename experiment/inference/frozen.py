"""The values of a batch that are no tensors. A graph holds those that the model reads as they were traced."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from concern.nested import KeyPath, Unreadable, leaves, replace_at
from concern.seeding import seed_globals
from concern.tensors import is_identical, is_sequence_without_tensors, map_tensors, tensors_by_path
from experiment.inference.names import name_for_path


def frozen_values(model: nn.Module, batch: Any) -> dict[str, dict[str, Any]]:
    """Return the `key` and the `value` of each value of the batch that is no tensor and that the model reads.

    The model reads a value if it fails, or predicts otherwise, with a placeholder in that value's place.
    """

    @torch.no_grad()
    def outputs_with(replacements: dict[KeyPath, Any]) -> dict[KeyPath, Tensor]:
        seed_globals("export")
        return tensors_by_path(
            model(replace_at(map_tensors(batch, torch.clone), replacements), training=False)
        )

    def is_read(path: KeyPath) -> bool:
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
    """Return the values inside a batch that are no tensors, by their paths.

    A list without tensors counts as one value, since it may have an item for each sample.
    """
    pairs = leaves(batch, is_sequence_without_tensors)
    return {path: value for path, value in pairs if path and not isinstance(value, Tensor)}


def value_summary(value: Any) -> Any:
    """Return a value as JSON would hold it.

    A list of equal items keeps one, so the batch size does not matter.
    """

    def as_json_value(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else repr(item)

    summary = json.loads(json.dumps(value, skipkeys=True, default=as_json_value), parse_constant=str)
    if isinstance(summary, list) and all(item == summary[0] for item in summary):
        return summary[:1]
    return summary
