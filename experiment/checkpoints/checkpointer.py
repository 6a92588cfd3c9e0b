"""What a checkpoint holds, when it is safe to take one, and which of them are kept."""

import copy
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn

from concern import __version__
from concern.meters import PhaseTimer, RunningMeans
from concern.roles import Stateful
from concern.shards import UnreadTensor, is_sharded, local, placed_like, shard_of
from concern.tensors import bytes_in, map_tensors, map_values
from experiment.checkpoints.file import (
    FORMAT,
    Snapshots,
    periodic_checkpoints,
    periodic_name,
)
from experiment.checkpoints.folders import remove_checkpoint
from experiment.checkpoints.frozen import FrozenWeights
from experiment.checkpoints.loading import load_model
from experiment.checkpoints.settings import ModelSaver
from experiment.checkpoints.values import as_given, storable
from experiment.distributed.parallelism import Parallelism
from experiment.model.buffers import ChangedBuffers, set_buffers
from experiment.optim.averaging import WeightAverage
from experiment.run.directions import Mode
from experiment.run.folder import RunFolder
from experiment.run.progress import Progress
from experiment.run.scores import Scores

log = logging.getLogger("labrig")

BACKGROUND_BYTES = 1 << 20  # a smaller checkpoint is written faster than it is handed to a thread
# Until a save has been timed, assume that a slow disk must take best, periodic and final at once.
GUESSED_SECONDS_PER_BYTE = 3 / 50e6


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """Everything that a resume needs. A new field goes into `state_dict` and `load_state_dict`."""

    config_text: str
    progress: Progress
    length: dict[str, int | None]
    model: nn.Module
    buffers: ChangedBuffers
    frozen: FrozenWeights
    modes: Stateful
    average: WeightAverage
    optimizers: Stateful
    batches: Stateful
    updater: Stateful
    components: dict[str, Stateful]
    parallelism: Parallelism

    def state_dict(self) -> dict[str, Any] | None:
        """Every process must call this. Only one that writes gets a checkpoint."""
        own = {
            "updater": self.updater.state_dict(),
            "buffers": self.buffers.state_dict(),
            "components": {
                name: storable(component.state_dict(), f"{name}.state_dict()")
                for name, component in self.components.items()
            },
        }
        left_out = self.frozen.unchanged()
        shared = {
            "format": FORMAT,
            "labrig": __version__,
            "config": self.config_text,
            "progress": self.progress.state_dict(),
            "scores": self.progress.scores,
            "length": self.length,
            "threads": torch.get_num_threads(),
            "optimizers": storable(self.optimizers.state_dict(), "the optimizers' state"),
            "stream": storable(self.batches.state_dict(), "the dataset's state_dict()"),
            "model": self.model_state(left_out),
            "left_out": left_out,
            "modes": self.modes.state_dict(),
        }
        if self.average.values:
            shared["trained_model"], shared["average"] = shared["model"], self.average.state_dict()
            with self.average.applied():
                shared["model"] = copy.deepcopy(self.model_state(left_out))
        return self.parallelism.gather_state(shared, own)

    def model_state(self, left_out: dict[str, Any]) -> dict[str, Any]:
        state = storable(self.model.state_dict(), "the model's state_dict()")
        for name in left_out:
            del state[name]
        return state

    def load_state_dict(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Restores all but the progress, which is needed sooner: see `Progress.from_checkpoint`."""
        state = self.parallelism.scatter_state(for_processes(checkpoint, self.parallelism.group.size))
        load_model(self.model, checkpoint, path)
        self.average.load_state_dict(state.get("average", {}))
        if "trained_model" in state:
            load_model(self.model, checkpoint | {"model": state["trained_model"]}, path)
        set_buffers(self.model, state.get("buffers", {}))  # this process's own
        self.optimizers.load_state_dict(as_given(state["optimizers"]))
        if "modes" in state:
            self.modes.load_state_dict(state["modes"])
        self.batches.load_state_dict(as_given(state["stream"]))
        self.updater.load_state_dict(state["updater"])
        saved = state["components"] | map_values(self.read_shards, state.get("sharded_components", {}))
        for name in sorted(self.components.keys() | saved.keys()):
            if name not in saved:
                log.info(f"{name} has no state in the checkpoint, and starts afresh")
            elif name not in self.components:
                log.info(f"{name} is no longer in the experiment; its state is left behind")
            else:
                self.components[name].load_state_dict(as_given(saved[name]))

    def read_shards(self, value: Any) -> Any:
        """What a component kept in shards is cut as the model's parameters now are."""
        like: Any = next(filter(is_sharded, self.model.parameters()), None)
        if like is not None and isinstance(value, UnreadTensor) and value.shape:
            return shard_of(value, like.device_mesh, like.placements)
        return placed_like(None, value)


def for_processes(checkpoint: dict[str, Any], count: int) -> dict[str, Any]:
    """Fit a checkpoint to another number of processes.

    All take the state of the main process, which also takes over the values that the others had yet to log.
    """
    saved = [checkpoint, *checkpoint.get("other_processes", ())]
    if len(saved) == count:
        return checkpoint
    unlogged = RunningMeans()
    for process in saved:
        unlogged.merge(process["updater"]["tally"])
    updater = checkpoint["updater"]
    other = {"updater": updater | {"tally": RunningMeans().state_dict()}}
    return checkpoint | {
        "updater": updater | {"tally": unlogged.state_dict()},
        "other_processes": [other] * (count - 1),
    }


class UnsafeToSave:
    """A `with` block around work that changes the state bit by bit."""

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
        self.state, self.progress, self.group = state, state.progress, state.parallelism.group
        self.settings = settings
        self.run, self.folder = run, run.path / settings.dir_path
        self.timer = timer
        self.write_file, self.after_write = write_file, after_write
        self.unsafe_to_save = UnsafeToSave()
        self.is_new_best = False
        self.saved_step = self.progress.step
        self.snapshots = Snapshots()
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None
        # This also makes a state that no checkpoint can hold fail now, and not hours into the run.
        self.last_save_seconds = GUESSED_SECONDS_PER_BYTE * bytes_in(map_tensors(state.state_dict(), local))

    def update_best(self, scores: Scores, metric: str, declared_modes: dict[str, Mode]) -> None:
        """If these scores are the best so far, the next save writes `best` too."""
        settings, step = self.settings, self.progress.step
        settings.best.declared_modes = declared_modes
        self.is_new_best = settings.best.update(scores, step, metric, settings.mode, "`best`")

    def save_if_due(self, periodic: bool) -> None:
        """Called after each step. Saves a periodic checkpoint, a new best, or one that a file asks for."""
        if self.writing and self.writing.done():
            self.wait()
        if self.settings.signal_path and (requests := self.group.run_on_main(self.save_requests)):
            self.save(self.periodic_name(), wait=True)
            if self.group.is_main:
                for request in requests:
                    request.unlink(missing_ok=True)
                log.info(f"saved {self.periodic_name()}, as asked")
        elif periodic:
            self.save(self.periodic_name())
        elif self.is_new_best:
            self.save()

    def save_final(self) -> None:
        self.save(None if self.settings.best_suffices else "final", wait=True)

    def save_before_exit(self) -> None:
        """For a run that ends early: keep its place, if that is safe and not done yet."""
        if self.unsafe_to_save.is_active:
            return
        if self.progress.step > self.saved_step:
            self.save(self.periodic_name(), wait=True)
            log.info(f"saved {self.periodic_name()}")
        else:
            self.save(wait=True)

    def save(self, name: str | None = None, wait: bool = False) -> None:
        """Save under this name if one is given, and as `best` if a new best score is waiting."""
        self.timer.lap("other")
        names = [name] if name else []
        if self.is_new_best:
            names, self.is_new_best = ["best", *names], False
        with self.unsafe_to_save:  # a save that fails is not tried again on the way out
            if names:
                self.saved_step = self.progress.step
                if checkpoint := self.state.state_dict():
                    self.start_writing(checkpoint | {"metrics_bytes": self.run.metrics_size()}, names)
            if wait:
                self.wait()
        self.timer.lap("checkpoints")

    def start_writing(self, checkpoint: dict[str, Any], names: list[str]) -> None:
        self.wait()  # the snapshot reuses the memory of the last one
        started = perf_counter()
        snapshot = self.snapshots.take(checkpoint)
        if self.snapshots.size < BACKGROUND_BYTES:
            self.write(snapshot, names, started)
        else:
            self.writing = self.thread.submit(self.write, snapshot, names, started)

    def write(self, checkpoint: dict[str, Any], names: list[str], started: float) -> None:
        if self.group.is_main:
            self.run.sync_metrics()  # a power cut must not lose the rows that the checkpoint counts
        for name in names:
            self.write_file(checkpoint, self.folder / name)
        if self.group.is_main:
            self.prune(checkpoint["progress"]["step"])
            self.after_write(checkpoint)
        self.last_save_seconds = perf_counter() - started

    def prune(self, step: int) -> None:
        keep = 1 if self.settings.best_only else self.settings.keep_last
        if keep is None:
            return
        # A damaged checkpoint from further on, which a resume skipped, must not push out this one.
        older = [path for path, its_step in periodic_checkpoints(self.folder).items() if its_step <= step]
        for path in older[:-keep]:
            remove_checkpoint(path)

    def prune_finished_run(self) -> None:
        if self.settings.best_suffices and self.group.is_main:
            for path in periodic_checkpoints(self.folder):
                remove_checkpoint(path)

    def wait(self) -> None:
        """Wait for the write that is under way, and raise its error if it failed."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def seconds_to_save(self) -> float:
        """How long `save_before_exit` would take. It has to wait for a write that is under way."""
        return 2 * self.last_save_seconds if self.writing else self.last_save_seconds

    def save_requests(self) -> list[Path]:
        files = {folder / str(self.settings.signal_path) for folder in (self.run.path, Path.cwd())}
        return [file for file in files if file.is_file()]

    def periodic_name(self) -> str:
        return periodic_name(self.progress.epoch, self.progress.step)

    def close(self) -> None:
        self.thread.shutdown()
