"""Calling the hooks at the start and the end of each epoch."""

import logging
from contextlib import AbstractContextManager
from typing import Any

from data.dataset_interface import has_state
from data.loading.feeds import EpochLength
from data.loading.sampler import Position
from experiment.run.progress import Progress
from experiment.training.batches import StepBatches
from experiment.training.hooks import Hooks
from experiment.training.seeds import Seeds

log = logging.getLogger("labrig")


class Epochs:
    """Calls `before_epoch` and `after_epoch` once for each epoch.

    Checkpoints hold `progress.begun_epoch`, so a run that resumes within an epoch does not call
    `before_epoch` for it again.

    Args:
        batches: Fetches the training batches.
        unsafe_to_save: A context that marks the run's state as inconsistent, so that an error inside it saves
            no checkpoint.
    """

    def __init__(
        self,
        progress: Progress,
        batches: StepBatches,
        dataset: Any,
        hooks: Hooks,
        seeds: Seeds,
        unsafe_to_save: AbstractContextManager[None],
    ) -> None:
        """Prepare to call the hooks' `before_epoch` and `after_epoch`, from the position in `progress`.

        An error inside the context `unsafe_to_save` saves no checkpoint.
        """
        self.progress = progress
        self.batches = batches
        self.dataset = dataset
        self.hooks = hooks
        self.seeds = seeds
        self.unsafe_to_save = unsafe_to_save
        # With a larger batch size, a resumed run may find no batch left in its epoch.
        feed = batches.feed
        is_counted = feed.epoch_length is EpochLength.COUNTED
        self.is_used_up = is_counted and feed.batches_left(progress.position.sample) == 0
        # On a resume, a hook's `before_train` can redo the changes that its `before_epoch` had made.
        can_restore = all(hasattr(hook, "before_train") for hook in hooks.having("before_epoch"))
        self.may_lose_changes = not (has_state(dataset) or can_restore)

    def begin_if_due(self) -> None:
        """Start a new epoch and call the hooks' `before_epoch`, if the next batch is the first of an epoch.

        The loop calls this before it fetches each step's batches. If a resumed run has no batch left in its
        current epoch (`is_used_up`), that epoch is ended first.
        """
        progress = self.progress
        if progress.position.epoch == progress.begun_epoch and not self.is_used_up:
            return
        with self.unsafe_to_save:
            if self.is_used_up:
                self.is_used_up = False
                progress.position = Position(progress.position.epoch + 1)
                self.seeds.seed_epoch(progress.epoch)
                self.hooks.call("after_epoch")
            progress.epoch = progress.begun_epoch = progress.position.epoch
            if self.hooks.having("before_epoch"):
                self.call_before_epoch()

    def end_if_due(self) -> None:
        """Call the hooks' `after_epoch` if the step that has just been taken was the epoch's last.

        A stream shows that only by being read on. That is done here, so that it sees the updated model.
        """
        if self.batches.undecided:
            self.progress.position = self.batches.read_ahead(self.batches.undecided)
        if self.progress.position.epoch > self.progress.epoch:
            self.hooks.call("after_epoch")

    def call_before_epoch(self) -> None:
        """Call the hooks' `before_epoch`.

        Warn once if a hook sets an attribute of the dataset that would be lost when the run is resumed.
        """
        before = dict(getattr(self.dataset, "__dict__", {}))
        self.seeds.seed_epoch(self.progress.epoch)
        self.hooks.call("before_epoch")
        name = type(self.dataset).__name__
        after = getattr(self.dataset, "__dict__", {})
        changed = [key for key, value in after.items() if before.get(key) is not value]
        if changed and self.may_lose_changes:
            self.may_lose_changes = False
            log.warning(
                f"a hook's `before_epoch` set `{changed[0]}` of {name}, which a resumed run would lose; give "
                f"{name} a `state_dict` and `load_state_dict`, or set it in `before_train` too"
            )
