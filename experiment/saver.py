"""Which checkpoints a run keeps."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt

from concern.interval import Interval
from experiment.checkpoint import write_checkpoint
from experiment.monitor import Mode, Record

PERIODIC = re.compile(r"model_epoch_\d+_minibatch_(\d+)")


def inner_folder(text: str) -> str:
    path = PurePosixPath(text.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in text or "\0" in text:
        raise ValueError("it lies inside the run folder; to move the runs, set `logger.log_dir`")
    return str(path)


def periodic_name(epoch: int, step: int) -> str:
    return f"model_epoch_{epoch}_minibatch_{step}"


def periodic_checkpoints(folder: Path) -> dict[Path, int]:
    """Each with its step, the oldest first."""
    steps = {
        path: int(match[1]) for path in folder.glob("model_*") if (match := PERIODIC.fullmatch(path.name))
    }
    return dict(sorted(steps.items(), key=lambda item: item[1]))


@dataclass(kw_only=True)
class ModelSaver:
    """Keeps periodic checkpoints, `best` and `final`.

    Args:
        dir_path: Their folder, inside the run folder.
        save_interval: How often a periodic checkpoint is written.
        keep_last: How many periodic checkpoints stay; by default all.
        monitor: What `best` follows, as `metric` or `loader/metric`; by default the measurer's main metric.
        mode: Whether `max` or `min` is better; by default judged from the metric's name.
        best_only: Keep `best` alone. A stop still saves its place, until the run finishes.
        signal_path: Creating this file, in the run folder or the working directory, asks for a save.
    """

    dir_path: Annotated[str, AfterValidator(inner_folder)] = "model"
    save_interval: Interval = Interval(1000)
    keep_last: PositiveInt | None = None
    monitor: str | None = None
    mode: Mode | None = None
    best_only: bool = False
    signal_path: str | None = None

    def __post_init__(self) -> None:
        self.record = Record()

    @property
    def best_suffices(self) -> bool:
        """Whether `final` may be left out: with only NaN for scores there is no `best`."""
        return self.best_only and self.record.step is not None

    def requests(self, run: Path) -> list[Path]:
        places = {run / self.signal_path, Path.cwd() / self.signal_path} if self.signal_path else ()
        return [place for place in places if place.is_file()]

    def save(self, state: dict[str, Any], run: Path, names: list[str]) -> None:
        """Write the checkpoint under each name, and only then let older ones go."""
        folder = run / self.dir_path
        for name in names:
            write_checkpoint(state, folder / name)
        keep = 1 if self.best_only else self.keep_last
        # A damaged checkpoint from further on, which a resume skipped, must not push out this one.
        older = [
            path for path, step in periodic_checkpoints(folder).items() if step <= state["progress"]["step"]
        ]
        for path in older[:-keep] if keep else ():
            path.unlink()

    def tidy(self, run: Path) -> None:
        """At the end of a run."""
        if self.best_suffices:
            for path in periodic_checkpoints(run / self.dir_path):
                path.unlink()

    def state_dict(self) -> dict[str, Any]:
        return {"record": vars(self.record)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = Record(**state["record"])
