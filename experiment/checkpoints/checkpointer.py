"""When a checkpoint is taken, when that is safe, and which checkpoints are kept."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

from concern.meters import PhaseTimer
from concern.shards import local_shard
from concern.tensors import bytes_in, map_tensors
from experiment.checkpoints.file import periodic_checkpoints, periodic_name
from experiment.checkpoints.folders import remove_checkpoint
from experiment.checkpoints.settings import ModelSaver
from experiment.checkpoints.snapshots import Snapshots
from experiment.checkpoints.state import TrainingState
from experiment.run.directions import Mode
from experiment.run.folder import RunFolder
from experiment.run.scores import Scores

log = logging.getLogger("labrig")

BACKGROUND_BYTES = 1 << 20  # A smaller checkpoint is written faster than it is handed to a thread.
# Until a save has been timed, assume that a slow disk must take best, periodic and final at once.
ASSUMED_SECONDS_PER_BYTE = 3 / 50e6


class UnsafeToSave:
    """A `with` block around work that changes the run's state bit by bit, during which no save is made."""

    is_active = False

    def __enter__(self) -> None:
        self.is_active = True

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        # After an error the state is half changed, so it stays unsafe and nothing more is saved.
        self.is_active = error_type is not None


class Checkpointer:
    """Saves a TrainingState. Files are written in the background, one at a time and in order.

    Args:
        write_file: Writes one checkpoint, in each process that has one to write.
        after_write: Called with each checkpoint once it is on disk, in the thread that wrote it.
    """

    def __init__(
        self,
        state: TrainingState,
        settings: ModelSaver,
        run: RunFolder,
        timer: PhaseTimer,
        write_file: Callable[[dict[str, Any], Path], None],
        after_write: Callable[[dict[str, Any]], None],
    ) -> None:
        self.state = state
        self.progress = state.progress
        self.group = state.parallelism.group
        self.settings = settings
        self.run = run
        self.folder = run.path / settings.dir_path
        self.timer = timer
        self.write_file = write_file
        self.after_write = after_write
        self.unsafe_to_save = UnsafeToSave()
        self.is_new_best = False
        self.saved_step = self.progress.step
        self.snapshots = Snapshots()
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        # Collecting the state here also makes one that no checkpoint can hold fail before the first step.
        self.last_save_seconds = ASSUMED_SECONDS_PER_BYTE * bytes_in(
            map_tensors(state.state_dict(), local_shard)
        )

    def update_best(self, scores: Scores, metric: str, declared_modes: dict[str, Mode]) -> None:
        """Take in a validation's scores. If they are the best so far, the next save writes `best` too."""
        settings, step = self.settings, self.progress.step
        settings.best.declared_modes = declared_modes
        self.is_new_best = settings.best.update(scores, step, metric, settings.mode, "`best`")

    def save_if_due(self, periodic: bool) -> None:
        """After a step, save if `periodic` is set, if there is a new best score, or if a file asks for it."""
        if self.writing and self.writing.done():
            self.wait()
        if self.settings.signal_path and (signal_files := self.group.run_on_main(self.find_signal_files)):
            self.save(self.periodic_name(), wait=True)
            if self.group.is_main:
                for file in signal_files:
                    file.unlink(missing_ok=True)
                log.info(f"saved {self.periodic_name()}, as asked")
        elif periodic:
            self.save(self.periodic_name())
        elif self.is_new_best:
            self.save()

    def save_final(self) -> None:
        """Save the finished run as `final`, unless `best_only` keeps just `best`, and wait for the write."""
        self.save(None if self.settings.best_suffices else "final", wait=True)

    def save_before_exit(self) -> None:
        """Save a run that ends early, unless its state is half changed or this step is saved already."""
        if self.unsafe_to_save.is_active:
            return
        if self.progress.step > self.saved_step:
            self.save(self.periodic_name(), wait=True)
            log.info(f"saved {self.periodic_name()}")
        else:
            self.save(wait=True)

    def save(self, name: str | None = None, wait: bool = False) -> None:
        """Save under `name` if one is given, and as `best` if a new best score is waiting.

        With `wait`, return only when every checkpoint so far is on disk.
        """
        self.timer.lap("other")
        names = []
        if self.is_new_best:
            names.append("best")
            self.is_new_best = False
        if name:
            names.append(name)
        with self.unsafe_to_save:  # A save that fails is then not tried again on the way out.
            if names:
                self.saved_step = self.progress.step
                if checkpoint := self.state.state_dict():
                    self.start_writing(checkpoint | {"metrics_bytes": self.run.metrics_size()}, names)
            if wait:
                self.wait()
        self.timer.lap("checkpoints")

    def start_writing(self, checkpoint: dict[str, Any], names: list[str]) -> None:
        """Copy the checkpoint, and write the copy under each name: in the background, unless it is small."""
        self.wait()  # The new snapshot reuses the memory of the one that may still be being written.
        started = perf_counter()
        snapshot = self.snapshots.take(checkpoint)
        if self.snapshots.size < BACKGROUND_BYTES:
            self.write(snapshot, names, started)
        else:
            self.writing = self.thread.submit(self.write, snapshot, names, started)

    def write(self, checkpoint: dict[str, Any], names: list[str], started: float) -> None:
        """Write the checkpoint under each name, prune older ones, and note the time since `started`."""
        if self.group.is_main:
            self.run.sync_metrics()  # A power cut must not lose the rows that the checkpoint counts.
        for name in names:
            self.write_file(checkpoint, self.folder / name)
        if self.group.is_main:
            self.prune(checkpoint["progress"]["step"])
            self.after_write(checkpoint)
        self.last_save_seconds = perf_counter() - started

    def prune(self, saved_step: int) -> None:
        """Remove the periodic checkpoints up to `saved_step`, except the newest that the settings keep."""
        keep_count = 1 if self.settings.best_only else self.settings.keep_last
        if keep_count is None:
            return
        # A damaged checkpoint from further on, which a resume skipped, must not push out the one just saved.
        paths = [path for path, step in periodic_checkpoints(self.folder).items() if step <= saved_step]
        for path in paths[:-keep_count]:
            remove_checkpoint(path)

    def prune_finished_run(self) -> None:
        """With `best_only`, remove the periodic checkpoints, which only an unfinished run needs."""
        if self.settings.best_suffices and self.group.is_main:
            for path in periodic_checkpoints(self.folder):
                remove_checkpoint(path)

    def wait(self) -> None:
        """Wait for the write that is under way, and raise its error if it failed."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def seconds_to_save(self) -> float:
        """Return how long `save_before_exit` would take, including its wait for a write that is under way."""
        return 2 * self.last_save_seconds if self.writing else self.last_save_seconds

    def find_signal_files(self) -> list[Path]:
        """Return the files named `signal_path` in the run folder and the working directory, if any exist."""
        files = {folder / str(self.settings.signal_path) for folder in (self.run.path, Path.cwd())}
        return [file for file in files if file.is_file()]

    def periodic_name(self) -> str:
        """Return the name that a periodic checkpoint of the current step gets."""
        return periodic_name(self.progress.epoch, self.progress.step)

    def close(self) -> None:
        self.thread.shutdown()
