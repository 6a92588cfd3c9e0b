"""The start and end of each epoch, for the hooks."""

import logging
from contextlib import AbstractContextManager
from typing import Any

from data.loading.feeds import Feed, IndexedFeed
from data.loading.sampler import Position
from experiment.checkpoints.components import is_stateful
from experiment.run.progress import Progress
from experiment.training.hooks import Hooks
from experiment.training.seeds import Seeds

log = logging.getLogger("labrig")


class Epochs:
    """Checkpoints hold `progress.begun_epoch`, so a resumed run calls no hook a second time."""

    def __init__(
        self,
        progress: Progress,
        feed: Feed,
        dataset: Any,
        hooks: Hooks,
        seeds: Seeds,
        unsafe_to_save: AbstractContextManager[None],
    ) -> None:
        self.progress, self.dataset, self.hooks, self.seeds = progress, dataset, hooks, seeds
        self.unsafe_to_save = unsafe_to_save
        # With a larger batch size, a resumed run may find no batch left in its epoch.
        is_counted = isinstance(feed, IndexedFeed) and feed.has_exact_length
        self.is_used_up = is_counted and feed.batches_left(progress.position.sample) == 0
        # A hook's `before_train` can put back what its `before_epoch` changed.
        owners = [getattr(method, "__self__", None) for method in hooks.methods["before_epoch"]]
        self.may_lose_changes = not (
            is_stateful(dataset) or all(hasattr(one, "before_train") for one in owners)
        )

    def begin_if_due(self) -> None:
        """Before a step's batches are fetched."""
        progress = self.progress
        if progress.position.epoch == progress.begun_epoch and not self.is_used_up:
            return
        with self.unsafe_to_save:
            if self.is_used_up:
                self.is_used_up, progress.position = False, Position(progress.position.epoch + 1)
                self.seeds.seed_epoch(progress.epoch)
                self.hooks.call("after_epoch")
            progress.epoch = progress.begun_epoch = progress.position.epoch
            if self.hooks.methods["before_epoch"]:
                self.call_before_epoch()

    def end_if_due(self) -> None:
        """After a step."""
        if self.progress.position.epoch > self.progress.epoch:
            self.hooks.call("after_epoch")

    def call_before_epoch(self) -> None:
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
