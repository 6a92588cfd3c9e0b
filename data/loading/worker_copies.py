"""Telling whether the workers' copies of a dataset still equal the original in the main process."""

import logging

from data.loading.changes.parts import Change
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.fetcher import Fetcher

log = logging.getLogger("labrig")

# Workers that are replaced after so few batches, time after time, cost more than they save.
FEW_BATCHES = 5
FEW_RESTARTS = 5


class WorkerCopies:
    """What the main process knows of the workers' copies of a dataset.

    It says when the copies are outdated, and warns of the changes that new workers cannot make up for.
    """

    def __init__(self, fetcher: Fetcher, is_forked: bool) -> None:
        self.fetcher = fetcher
        self.is_forked = is_forked
        self.snapshot = DatasetSnapshot()
        self.paths_written_by_workers: set[str] = set()
        self.batches_since_start = 0
        self.early_restarts = 0  # How many times in a row the workers were replaced after a few batches.
        self.warned_topics: set[str] = set()

    def take_snapshot(self) -> None:
        """Record that the workers' copies equal the dataset as it is at this moment."""
        self.snapshot = DatasetSnapshot(self.fetcher.dataset, self.fetcher.collate, thorough=True)

    def are_stale(self, thorough: bool) -> bool:
        """Return whether the dataset has changed since the snapshot, so that the workers must be replaced.

        `thorough` also compares the large parts, which is too slow to do before each batch.
        """
        changes = self.made_in_main_process(self.snapshot.changes())
        if not changes and not (thorough and self.check_large_parts()):
            return False
        for change in changes:
            if change.kind == "global" and not self.is_forked:
                self.warn_once(
                    "global",
                    f"{change.path} changed, but only forked workers see a class's or a module's variable; "
                    "keep it in the dataset itself, or use `num_workers: 0`",
                )
        self.early_restarts = self.early_restarts + 1 if self.batches_since_start <= FEW_BATCHES else 0
        if changes and self.early_restarts > FEW_RESTARTS and self.fetcher.split == "train":
            self.warn_once(
                "often",
                f"{changes[0].path} changes so often that the workers keep restarting; "
                "`num_workers: 0` gives the same result, and may be faster",
            )
        self.batches_since_start = 0
        return True

    def check_large_parts(self) -> bool:
        """Return whether a large part of the dataset has changed, and warn if training has missed that."""
        changes = self.made_in_main_process(self.snapshot.changes_in_large_parts())
        if changes and self.fetcher.split == "train":  # Nothing changes within a pass of validation.
            self.warn_once(
                "large",
                f"{changes[0].path} is large and was changed in place, which workers see only from the next "
                "epoch on; assign a changed copy instead, or use `num_workers: 0`",
            )
        return bool(changes)

    def warn_of_missed_changes(self) -> None:
        """Warn if a large part changed in the epoch that the run ends in, which no later check would tell."""
        if self.fetcher.split == "train" and not self.made_in_main_process(self.snapshot.changes()):
            self.check_large_parts()

    def made_in_main_process(self, changes: list[Change]) -> list[Change]:
        """Return the changes, less those to a cache in shared memory that the workers fill."""
        return [
            change
            for change in changes
            if change.kind != "values" or change.path not in self.paths_written_by_workers
        ]

    def record_batch(self, changed_paths: list[str], progress_paths: list[str]) -> None:
        """Count a batch, and take in what its worker saw change in its own copy while loading it.

        `progress_paths` are those of `changed_paths` that lead to a counter, a generator or a state.
        """
        if not self.batches_since_start:  # In a later batch, the main process may have been the writer.
            self.paths_written_by_workers.update(changed_paths)
        self.batches_since_start += 1
        if progress_paths:
            self.warn_once(
                "progress",
                f"{progress_paths[-1]} changes as samples are loaded, but only in each worker's copy, so "
                "`num_workers` or a resume may change the result; draw from the global generators, "
                "or use `num_workers: 0`",
            )

    def warn_once(self, topic: str, message: str) -> None:
        """Log the warning, unless one on the same topic has been logged already."""
        if topic not in self.warned_topics:
            self.warned_topics.add(topic)
            log.warning(message)
