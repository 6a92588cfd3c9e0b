"""Keeping scores and checkpoints in agreement when a hook changes a model that has just been scored."""

import logging
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import nn

from concern.shards import is_sharded, local_shard
from concern.tensors import is_dense
from experiment.checkpoints.checkpointer import Checkpointer
from experiment.checkpoints.frozen import checksum
from experiment.distributed.group import Group
from experiment.run.scores import Scores
from experiment.training.hooks import Hooks

log = logging.getLogger("labrig")


class ModelEdits:
    """The caller of the hooks' `after_validation` and `after_train`, which sees if they change the model.

    Args:
        user_hooks: The hooks of the experiment file. labrig's own hooks change no weight.
    """

    def __init__(
        self, hooks: Hooks, user_hooks: Sequence[Any], checkpointer: Checkpointer, group: Group
    ) -> None:
        self.hooks = hooks
        self.user_hooks = user_hooks
        self.checkpointer = checkpointer
        self.group = group
        self.model: nn.Module = hooks.trainer.model
        self.has_changed_since_scored = False

    def after_validation(self, scores: Scores) -> None:
        """Call the hooks' `after_validation`. A new `best` gets the weights that were scored, in any case."""
        if not self.is_observed("after_validation"):
            self.hooks.call("after_validation", scores)
            return
        scored_weights, checksums = self.checkpointer.snapshot_of_new_best(), self.checksums()
        self.hooks.call("after_validation", scores)
        self.has_changed_since_scored = any(self.group.all_gather(self.checksums() != checksums))
        if self.has_changed_since_scored:
            self.checkpointer.best_weights = scored_weights

    def after_train(self) -> bool:
        """Call the hooks' `after_train`, and return whether the model must be scored and saved again."""
        if not self.is_observed("after_train"):
            self.hooks.call("after_train")
            return self.has_changed_since_scored
        layout, checksums = self.layout(), self.checksums()
        self.hooks.call("after_train")
        if any(self.group.all_gather(self.layout() != layout)):  # The experiment could not load such a model.
            log.warning("`after_train` has converted the model; `final` and its scores are from before that")
            return False
        if not any(self.group.all_gather(self.checksums() != checksums)):
            return self.has_changed_since_scored
        self.model.zero_grad()
        self.model.to(self.hooks.trainer.device)  # A hook that exports the model may have moved it.
        # The hook may have acted in the main process alone.
        self.group.broadcast([*filterfalse(is_sharded, self.model.parameters()), *self.model.buffers()])
        return True

    def is_observed(self, point: str) -> bool:
        """Return whether one of the user's hooks has the method named `point`."""
        return any(hasattr(hook, point) for hook in self.user_hooks)

    def layout(self) -> dict[str, tuple[torch.Size, torch.dtype]]:
        """Return the shape and the dtype of each parameter, by name."""
        return {name: (parameter.shape, parameter.dtype) for name, parameter in self.model.named_parameters()}

    def checksums(self) -> list[list[int]]:
        """Return a checksum of this process's values of each parameter and buffer."""
        tensors = map(local_shard, [*self.model.parameters(), *self.model.buffers()])
        return [checksum(tensor) for tensor in tensors if is_dense(tensor) and tensor.numel()]
