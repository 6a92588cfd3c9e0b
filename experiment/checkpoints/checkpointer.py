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
from experiment.checkpoints.loading import model_part
from experiment.checkpoints.settings import ModelSaver
from experiment.checkpoints.snapshots import Snapshots
from experiment.checkpoints.state import TrainingState, with_scored_model
from experiment.checkpoints.weights_only import without_training_state
from experiment.model.weights import require_restorable
from experiment.run.directions import Mode
from experiment.run.folder import RunFolder
from experiment.run.scores import Scores

log = logging.getLogger("labrig")

BACKGROUND_BYTES = 1 << 20  # For a smaller checkpoint, a background thread costs more than it saves.
# Until a save has been timed, assume three files (best, periodic and final) written to a 50 MB/s disk.
ASSUMED_SECONDS_PER_BYTE = 3 / 50e6
# These entries of a checkpoint change when another model is scored at the same step.
RESCORED_KEYS = ("model", "buffers", "left_out", "scores", "progress", "components", "other_processes")


class UnsafeToSave:
    """A context manager that marks the run's state as inconsistent, so `save_before_exit` saves nothing.

    It surrounds work that changes the state in several stages, such as a training step.
    """

    is_active = False

    def __enter__(self) -> None:
        self.is_active = True

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> None:
        # After an error the state is half changed, so it stays unsafe and nothing more is saved.
        self.is_active = error_type is not None


class Checkpointer:
    """Saves a TrainingState. Files are written in the background, one at a time and in order.

    Args:
        write_file: Writes a checkpoint to a path. Only rank 0 calls it, unless the model is sharded.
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
        """Prepare to save checkpoints of `state` into the run folder, from a background thread.

        `write_file` writes a checkpoint to a path, and `after_write` is called once it is on disk.
        """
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
        self.best_weights: dict[str, Any] | None = None  # They are set if a hook has changed the model since.
        self.last_snapshot: dict[str, Any] = {}
        self.saved_step = self.progress.step
        self.snapshots = Snapshots()
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        # Collecting the state here also reports a value that cannot be saved before training starts.
        self.last_save_seconds = ASSUMED_SECONDS_PER_BYTE * bytes_in(
            map_tensors(state.state_dict(), local_shard)
        )
        require_restorable(state.model)

    def update_best(self, scores: Scores, metric: str | None, declared_modes: dict[str, Mode]) -> None:
        """Compare a validation's scores with the best so far. If better, the next save writes `best` too.

        Args:
            metric: The name of the score that selects `best`, or None if the run keeps no `best`.
            declared_modes: For each monitored metric, whether `max` or `min` is better, unless `mode` is set.
        """
        if metric is None:
            return
        settings, step = self.settings, self.progress.step
        settings.best.declared_modes = declared_modes
        self.is_new_best = settings.best.update(scores, step, metric, settings.mode, "`best`")

    def snapshot_of_new_best(self) -> dict[str, Any] | None:
        """Return a copy of the model's entries in a checkpoint, if this process has a new `best` to write."""
        checkpoint = self.state.state_dict() if self.is_new_best else None
        return Snapshots().take(model_part(checkpoint)) if checkpoint else None

    def save_if_due(self, periodic: bool) -> None:
        """After a step, save if `periodic` is true, if the best score is new, or if the user asks for it.

        The user asks by creating the file that `signal_path` names. That file is deleted after the save.
        """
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

    def save_final_again(self) -> None:
        """Replace the model and the scores in `final`, and write `best` too if they are the best.

        The state of training stays as `save_final` wrote it, so that a longer run goes on from there.
        """
        if self.settings.best_suffices:
            self.save(wait=True)
            return
        names = ["best", "final"] if self.is_new_best else ["final"]
        self.is_new_best = False
        if checkpoint := self.state.state_dict():
            entries = {key: checkpoint[key] for key in RESCORED_KEYS if key in checkpoint}
            entries = Snapshots().take(entries | {"metrics_bytes": self.run.metrics_size()})
            self.write(dict.fromkeys(names, with_scored_model(self.last_snapshot, entries)), perf_counter())

    def save_before_exit(self) -> None:
        """Save a run that ends early, so that it can be resumed, and wait for the write.

        Nothing is saved if the state is half changed. A step that is saved already gets no second periodic
        checkpoint.
        """
        if self.unsafe_to_save.is_active:
            return
        if self.progress.step > self.saved_step:
            self.save(self.periodic_name(), wait=True)
            log.info(f"saved {self.periodic_name()}")
        else:
            self.save(wait=True)

    def save(self, name: str | None = None, wait: bool = False) -> None:
        """Save a checkpoint under `name` if one is given, and as `best` if the best score is not yet saved.

        With `wait`, return only when every checkpoint so far is on disk.
        """
        self.timer.lap("other")
        names = []
        if self.is_new_best:
            names.append("best")
            self.is_new_best = False
        if name:
            names.append(name)
        with self.unsafe_to_save:  # `save_before_exit` then does not retry a save that failed.
            if names:
                if name or not self.settings.weights_only:  # No run can go on from the weights alone.
                    self.saved_step = self.progress.step
                if checkpoint := self.state.state_dict():
                    self.start_writing(checkpoint | {"metrics_bytes": self.run.metrics_size()}, names)
            if wait:
                self.wait()
        self.timer.lap("checkpoints")

    def start_writing(self, checkpoint: dict[str, Any], names: list[str]) -> None:
        """Copy the checkpoint to the CPU, and write the copy under each of `names`.

        A large checkpoint is written in the background, and a small one before this returns.
        """
        self.wait()  # The new snapshot reuses the previous snapshot's memory, so that write must end first.
        started = perf_counter()
        snapshot = self.last_snapshot = self.snapshots.take(checkpoint)
        checkpoints = dict.fromkeys(names, snapshot)
        if self.best_weights:
            checkpoints["best"], self.best_weights = with_scored_model(snapshot, self.best_weights), None
        if self.snapshots.size < BACKGROUND_BYTES:
            self.write(checkpoints, started)
        else:
            self.writing = self.thread.submit(self.write, checkpoints, started)

    def write(self, checkpoints: dict[str, dict[str, Any]], started: float) -> None:
        """Write the checkpoints of one step, each under its name, and remove the old periodic checkpoints.

        `started` is the `perf_counter` time at which the save began. Its duration is kept for
        `seconds_to_save`.
        """
        if self.group.is_main:
            self.run.sync_metrics()  # A power cut must not lose the rows logged before the checkpoint.
        for name, checkpoint in checkpoints.items():
            is_reduced = self.settings.weights_only and name in ("best", "final")
            self.write_file(
                without_training_state(checkpoint) if is_reduced else checkpoint, self.folder / name
            )
        if self.group.is_main:
            self.prune(checkpoint["progress"]["step"])
            self.after_write(checkpoint)
        self.last_save_seconds = perf_counter() - started

    def prune(self, saved_step: int) -> None:
        """Remove old periodic checkpoints, keeping the newest `keep_last`, or just one with `best_only`.

        `saved_step` is the step of the checkpoint that was just saved.
        """
        keep_count = 1 if self.settings.best_only else self.settings.keep_last
        if keep_count is None:
            return
        # Checkpoints after `saved_step` are damaged ones that a resume skipped. Counting them among the
        # newest could remove the checkpoint that was just saved.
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
