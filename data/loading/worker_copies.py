"""Whether the workers' copies of a dataset still equal the main process's, and what they cannot see."""

import logging

from data.loading.fetcher import Fetcher
from data.loading.watch import Change, Watch

log = logging.getLogger("labrig")

FEW_BATCHES = 5  # workers that serve no more than this many, time after time, cost more than they save


class WorkerCopies:
    def __init__(self, fetcher: Fetcher, forked: bool) -> None:
        self.fetcher, self.forked = fetcher, forked
        self.watch = Watch()
        self.written_by_workers: set[str] = set()
        self.served = 0  # batches since the workers started
        self.short_lives = 0
        self.warned: set[str] = set()

    def remember(self) -> None:
        """The copies equal the dataset as it is now."""
        self.watch = Watch(self.fetcher.dataset, self.fetcher.collate, thorough=True)

    def are_stale(self, thorough: bool) -> bool:
        changes = self.made_here(self.watch.changes())
        if not changes and not (thorough and self.large_part_changed()):
            return False
        for change in changes:
            if change.kind == "global" and not self.forked:
                self.warn_once(
                    "global",
                    f"{change.path} changed, but only forked workers see a class's or a module's variable; "
                    "keep it in the dataset itself, or use `num_workers: 0`",
                )
        self.short_lives = self.short_lives + 1 if self.served <= FEW_BATCHES else 0
        if changes and self.short_lives > FEW_BATCHES and self.fetcher.split == "train":
            self.warn_once(
                "often",
                f"{changes[0].path} changes so often that the workers keep restarting; "
                "`num_workers: 0` gives the same result, and may be faster",
            )
        self.served = 0
        return True

    def large_part_changed(self) -> bool:
        changes = self.made_here(self.watch.changes_in_large_parts())
        if changes and self.fetcher.split == "train":  # nothing changes within a pass of validation
            self.warn_once(
                "large",
                f"{changes[0].path} is large and was changed in place, which workers see only from the next "
                "epoch on; assign a changed copy instead, or use `num_workers: 0`",
            )
        return bool(changes)

    def finish(self) -> None:
        """A run may end within the epoch in which a large part changed."""
        if self.fetcher.split == "train" and not self.made_here(self.watch.changes()):
            self.large_part_changed()

    def made_here(self, changes: list[Change]) -> list[Change]:
        """Leaves out a cache in shared memory, which the workers fill."""
        return [one for one in changes if one.kind != "values" or one.path not in self.written_by_workers]

    def note_own_changes(self, changed: list[str], advanced: list[str]) -> None:
        """Takes what a worker reports with each batch."""
        if not self.served:  # later, the main process may have been the one that wrote
            self.written_by_workers.update(changed)
        self.served += 1
        if advanced:
            self.warn_once(
                "own",
                f"{advanced[-1]} changes as samples are loaded, but only in each worker's copy, so "
                "`num_workers` or a resume may change the result; draw from the global generators, "
                "or use `num_workers: 0`",
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning(message)
