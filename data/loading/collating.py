"""Joining samples into a batch."""

from typing import Any

import torch


def default_collate(samples: list[Any]) -> Any:
    """Collate like torch's `default_collate`, with a fast path for samples that are tuples."""
    if type(samples[0]) is tuple:
        return [collate_field(column) for column in zip(*samples, strict=True)]
    return torch.utils.data.default_collate(samples)


def collate_field(values: tuple[Any, ...]) -> Any:
    """Collate one field of tuple samples, such as all the images of a batch.

    Plain tensors are stacked directly, which skips the slow type checks of torch's `default_collate`. In a
    worker, torch's function is always used, because it stacks straight into shared memory.
    """
    first = values[0]
    is_plain_tensor = type(first) is torch.Tensor and first.layout is torch.strided and not first.is_nested
    if is_plain_tensor and torch.utils.data.get_worker_info() is None:
        return torch.stack(values)
    return torch.utils.data.default_collate(list(values))
