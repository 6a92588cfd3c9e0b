"""Calling the hooks at the start and the end of each epoch."""

from contextlib import AbstractContextManager

from concern.seeding import restore_states, storable_states
from data.loading.feeds import EpochLength
from data.loading.sampler import Position
from experiment.run.progress import Progress
from experiment.training.batches import StepBatches
from experiment.training.dataset_edits import DatasetEdits
from experiment.training.hooks import Hooks
from experiment.training.seeds import Seeds


class Epochs:
    """Calls `before_epoch` and `after_epoch` once for each epoch.

    Checkpoints hold `progress.begun_epoch`, so a run that resumes within an epoch does not call
    `before_epoch` for it again.

    Args:
        batches: Fetches the training batches.
        edits: Records what the hooks set on the datasets.
        unsafe_to_save: A context that marks the run's state as inconsistent, so that an error inside it saves
            no checkpoint.
    """

    def __init__(
        self,
        progress: Progress,
        batches: StepBatches,
        edits: DatasetEdits,
        hooks: Hooks,
        seeds: Seeds,
        unsafe_to_save: AbstractContextManager[None],
    ) -> None:
        """Prepare to call the hooks' `before_epoch` and `after_epoch`, from the position in `progress`.

        An error inside the context `unsafe_to_save` saves no checkpoint.
        """
        self.progress = progress
        self.batches = batches
        self.edits = edits
        self.hooks = hooks
        self.seeds = seeds
        self.unsafe_to_save = unsafe_to_save
        # With a larger batch size, a resumed run may find no batch left in its epoch.
        feed = batches.feed
        is_counted = feed.epoch_length is EpochLength.COUNTED
        self.is_used_up = is_counted and feed.batches_left(progress.position.sample) == 0

    def begin_if_due(self) -> None:
        """Start a new epoch and call the hooks' `before_epoch`, if the next batch is the first of an epoch.

        The loop calls this before it fetches each step's batches. If a resumed run has no batch left in its
        current epoch (`is_used_up`), that epoch is ended first.
        """
        progress = self.progress
        if progress.position.epoch != progress.begun_epoch or self.is_used_up:
            self.begin()
        if self.edits.lost:
            self.edits.require_none_lost()

    def begin(self) -> None:
        """Start the epoch of the current position, or the next if this one `is_used_up`."""
        progress = self.progress
        with self.unsafe_to_save:
            if self.is_used_up:
                self.is_used_up = False
                progress.position = Position(progress.position.epoch + 1)
                self.seeds.seed_epoch(progress.epoch)
                self.call("after_epoch")
            progress.epoch = progress.begun_epoch = progress.position.epoch
            if self.hooks.having("before_epoch"):
                self.seeds.seed_epoch(progress.epoch)
                self.call("before_epoch")

    def end_if_due(self) -> None:
        """Call the hooks' `after_epoch` if the step that has just been taken was the epoch's last.

        A stream shows that only by being read on. That is done here, so that it sees the updated model. If
        the read fails, the step stays `unfinished`, and a resumed run calls this again.
        """
        progress, batches = self.progress, self.batches
        if progress.unfinished:
            restore_states(progress.unfinished, self.seeds.device)
            progress.position = batches.read_ahead_on_resume(progress.position)
        elif batches.undecided:
            progress.position = batches.read_ahead(batches.undecided)
        progress.unfinished = storable_states(self.seeds.device) if batches.failure else None
        if progress.position.epoch > progress.epoch:
            self.call("after_epoch")

    def call(self, point: str) -> None:
        """Call the hooks' method `point`, and record what they set on the datasets."""
        if self.hooks.having(point):
            with self.edits.recording():
                self.hooks.call(point)
