"""Detecting when the dataset changes in the main process, which makes the workers' copies stale."""

import logging

import numpy as np
import torch

from data.loading.changes.parts import BUFFER_TYPES, Change, is_shared_memory
from data.loading.changes.snapshot import DatasetSnapshot
from data.loading.fetcher import Fetcher

log = logging.getLogger("labrig")

# Workers cost more than they save if they are restarted within FEW_BATCHES batches, more than FEW_RESTARTS
# times in a row.
FEW_BATCHES = 5
FEW_RESTARTS = 5


class WorkerCopies:
    """Tracks whether the workers' copies of a dataset still match the dataset in the main process.

    A hook may change the dataset during training, and the workers must then be restarted. This class detects
    that, and also the changes that a restart cannot pass on.
    """

    def __init__(self, fetcher: Fetcher, is_forked: bool) -> None:
        """Start tracking changes to the dataset of `fetcher`. `is_forked` says if workers start by `fork`."""
        self.fetcher = fetcher
        self.is_forked = is_forked
        self.can_be_renewed = True  # This is False once a change was made that new workers would miss too.
        self.snapshot = DatasetSnapshot()
        self.paths_written_by_workers: set[str] = set()
        self.batches_since_start = 0
        self.early_restarts = 0  # How many times in a row the workers were replaced after a few batches.
        self.warned_topics: set[str] = set()

    def take_snapshot(self) -> None:
        """Record the dataset as the workers have it now, for `are_stale` to compare with later."""
        self.snapshot = DatasetSnapshot(self.fetcher.dataset, self.fetcher.collate, thorough=True)

    def are_stale(self, thorough: bool) -> bool:
        """Return whether the dataset has changed since the workers copied it, so that they must restart.

        `thorough` also compares large arrays and lists, which is too slow to do before each batch. A result
        of True is counted as a restart. Warn if restarts are too frequent, or if new workers would miss the
        change.
        """
        changes = self.made_in_main_process(self.snapshot.changes())
        if not (changes or thorough) and self.are_large_parts_changing():
            return True
        if not changes and not (thorough and self.check_large_parts()):
            return False
        self.note_global_changes(changes)
        self.early_restarts = self.early_restarts + 1 if self.batches_since_start <= FEW_BATCHES else 0
        if changes and self.early_restarts > FEW_RESTARTS and self.fetcher.split == "train":
            self.warn_once(
                "often",
                f"{changes[0].path} changes so often that the workers keep restarting; "
                "`num_workers: 0` gives the same result, and may be faster",
            )
        self.batches_since_start = 0
        return True

    def are_large_parts_changing(self) -> bool:
        """Return whether a large array or list has changed within an epoch, and if so give up on workers.

        Comparing those is slow, so it is done only after 1, 2, 4, 8… batches. That finds a change that is
        made at every step, as to a memory bank or a target network, before any batch has missed it.
        """
        if self.fetcher.split != "train" or self.batches_since_start.bit_count() != 1:
            return False
        # The workers themselves may be filling a cache in shared memory.
        changes = [
            each for each in self.snapshot.changes_in_large_parts() if not is_shared_memory(each.owner)
        ]
        if changes:
            self.give_up(f"{changes[0].path} is large and was changed in place", "assign a changed copy")
        return bool(changes)

    def give_up(self, reason: str, fix: str) -> None:
        """Make the main process load all further batches, and say why and how to keep the workers."""
        self.can_be_renewed = False
        self.warn_once("no workers", f"{reason}, so loading goes on without workers; {fix}")

    def note_global_changes(self, changes: list[Change]) -> None:
        """Warn and give up on loader workers, if a class or module variable changed and they are not forked.

        Spawned workers import the user's modules afresh and so miss the change, even after a restart.
        Clearing `can_be_renewed` makes the main process load the batches.
        """
        for change in changes:
            if change.kind == "global" and not self.is_forked:
                self.give_up_for_variable(change.path)

    def give_up_for_variable(self, path: str) -> None:
        self.give_up(
            f"{path} changed, but only forked workers see a class's or a module's variable",
            "keep the value in the dataset itself",
        )

    def check_large_parts(self) -> bool:
        """Return whether a large array or list in the dataset has changed since the workers copied it.

        Those are compared only between epochs, so for training data this warns that the change was seen late.
        """
        changes = self.made_in_main_process(self.snapshot.changes_in_large_parts())
        self.note_global_changes(changes)
        if changes and self.fetcher.split == "train":  # Nothing changes within a pass of validation.
            self.warn_once(
                "large",
                f"{changes[0].path} is large and was changed in place, which workers see only from the next "
                "epoch on; assign a changed copy instead, or use `num_workers: 0`",
            )
        return bool(changes)

    def warn_of_missed_changes(self) -> None:
        """At the end of a run, warn if the workers missed an in-place change to a large array or list.

        Those are otherwise compared only when an epoch starts, so a change in the last epoch would go
        unreported.
        """
        if self.fetcher.split == "train" and not self.made_in_main_process(self.snapshot.changes()):
            self.check_large_parts()

    def made_in_main_process(self, changes: list[Change]) -> list[Change]:
        """Filter out the changes that the workers made themselves, by filling a cache in shared memory."""
        return [
            change
            for change in changes
            if change.path not in self.paths_written_by_workers or not is_change_of_values(change)
        ]

    def record_batch(self, changed_paths: list[str], progress_paths: list[str]) -> None:
        """Count a batch from a worker, and give up on workers if loading it advanced some state in one.

        Args:
            changed_paths: The attributes, such as `Crops.cache`, that loading changed in the worker's copy.
            progress_paths: Those of `changed_paths` that are counters, random generators or a `state_dict`.
                Each worker would repeat the others' values of them.
        """
        if not self.batches_since_start:  # In a later batch, the main process may have been the writer.
            self.paths_written_by_workers.update(changed_paths)
        self.batches_since_start += 1
        if progress_paths:
            self.give_up(
                f"{progress_paths[-1]} changes as samples are loaded, but only in each worker's copy",
                "to keep them, draw from the global generators, which labrig seeds, and count nothing",
            )

    def warn_once(self, topic: str, message: str) -> None:
        """Log the warning, unless one on the same topic has been logged already."""
        if topic not in self.warned_topics:
            self.warned_topics.add(topic)
            log.warning(message)


def is_change_of_values(change: Change) -> bool:
    """Return whether the change is to the contents of an array or the like, which workers may share."""
    if change.kind == "global":
        return isinstance(change.owner, (torch.Tensor, np.ndarray, *BUFFER_TYPES))
    return change.kind == "values"
