"""Noticing, without a GPU sync, that a forward pass has written into a gathered parameter."""

from bisect import bisect
from itertools import accumulate

import torch
from torch import Tensor

from concern.shards import local_shard, local_slices
from experiment.checkpoints.frozen import INTEGER_OF_SIZE
from experiment.sharding.units import ShardedParameter


class WriteCheck:
    """Compares the gathered parameters of one FSDP module with this rank's shards of them.

    The parameters of one dtype are compared in one operation, and the result stays on the device.
    """

    def __init__(self, parameters: list[ShardedParameter]) -> None:
        self.groups: dict[torch.dtype, list[ShardedParameter]] = {}
        for parameter in parameters:
            if local_shard(parameter.shard).numel():
                self.groups.setdefault(parameter.shard.dtype, []).append(parameter)
        self.slices = {parameter.shard: local_slices(parameter.shard) for parameter in parameters}
        # For each group, this is the index of a changed value in its joined shards, or -1.
        self.changed_indices: dict[torch.dtype, Tensor] = {}

    @torch.no_grad()
    def compare(self) -> None:
        """Record whether the parameters, which must be gathered, differ from their shards."""
        for dtype, group in self.groups.items():
            current = torch.cat([member.gathered[self.slices[member.shard]].flatten() for member in group])
            stored = torch.cat([member.shard.to_local().flatten() for member in group]).to(current)
            bits = INTEGER_OF_SIZE.get(current.itemsize, torch.int32)  # Comparing bits makes NaN equal NaN.
            is_changed, index = current.view(bits).ne(stored.view(bits)).max(0)
            self.changed_indices[dtype] = index.where(is_changed, self.changed_indices.get(dtype, -1))

    def written_parameter(self) -> ShardedParameter | None:
        """Return a parameter that has differed from its shard since the last call, or None if none has."""
        indices, self.changed_indices = self.changed_indices, {}
        for dtype, index in indices.items():
            if index >= 0:
                group = self.groups[dtype]
                ends = list(accumulate(local_shard(member.shard).numel() for member in group))
                return group[bisect(ends, int(index))]
        return None
