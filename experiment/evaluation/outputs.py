"""The results of a pass over a loader, and the files that it writes."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.file_names import UniqueNames, safe_name
from concern.files import reporting_write_errors, write_text
from concern.imaging.pictures import PictureFolder
from experiment.run.scores import Scores


@dataclass
class BatchResult:
    """The outcome of scoring one batch. The main process collects these from all processes."""

    samples: list[int] | range
    raw: Any = None  # the measurer's raw result
    losses: dict[str, Any] = field(default_factory=dict)
    loss_count: float = 0  # the number of items that the losses are a mean over
    pictures: dict[str, Any] = field(default_factory=dict)
    files: list[tuple[str, str]] = field(default_factory=list)  # the name and text of each result file
    seconds: float = 0  # in the model and the representer


@dataclass
class Outputs:
    """Where an evaluation writes its files, and what it reports in addition to the scores.

    If there are several loaders, each has a subfolder in each folder. A folder that is None gets no files.

    Args:
        pictures: The folder for the visualizer's pictures.
        max_pictures: The maximum number of pictures for each loader, or None for all.
        results: The folder for the representer's result files.
        worst: The folder for the pictures of the worst samples.
        picture_folders: The evaluation fills this with each loader's saved pictures.
        detailed: Whether to fill `breakdowns` with the measurer's `breakdown` of each loader.
        seconds: The evaluation fills this with `(seconds, samples)` for each loader. The seconds are those
            spent in the model and the representer.
    """

    pictures: Path | None = None
    max_pictures: int | None = None
    results: Path | None = None
    worst: Path | None = None
    picture_folders: dict[str, PictureFolder] = field(default_factory=dict)
    detailed: bool = False
    breakdowns: dict[str, Scores] = field(default_factory=dict)
    seconds: dict[str, tuple[float, int]] = field(default_factory=dict)

    def count_time(self, name: str, result: BatchResult) -> None:
        """Add a batch's seconds and samples to the totals of the loader with this name."""
        if result.seconds:
            seconds, samples = self.seconds.get(name, (0, 0))
            self.seconds[name] = (seconds + result.seconds, samples + len(result.samples))


def worst_samples(errors_by_batch: Iterable[Any], indices_by_batch: list[Any], count: int) -> list[int]:
    """Return the indices of the `count` samples with the largest errors, the worst first.

    NaN is the worst error, and a sample whose error is 0 is left out.
    """
    ranking = []
    for errors, indices in zip(errors_by_batch, indices_by_batch, strict=True):
        if len(errors) != len(indices):
            raise InputError(
                f"the measurer's sample_errors gave {len(errors)} numbers for {len(indices)} samples"
            )
        for error, index in zip(map(float, errors), indices, strict=True):
            if error:
                ranking.append((-math.inf if math.isnan(error) else -error, index))
    return [index for _, index in heapq.nsmallest(count, ranking)]


def prepare_worst_folder(folder: Path) -> PictureFolder:
    """Return the folder for the worst samples' pictures, after removing those of an earlier pass."""
    with reporting_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file in [*folder.glob("worst_*.png"), *folder.glob("worst_*.txt")]:
            file.unlink(missing_ok=True)
    return PictureFolder(folder)


def write_results(files: list[tuple[str, str]], folder: Path, names: UniqueNames) -> None:
    """Write each `(name, text)` into the folder, under a safe name that no earlier file of the pass has."""
    with reporting_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, text in files:
        stem, dot, suffix = name.rpartition(".")
        unique_name = names(stem, dot + safe_name(suffix)) if dot else names(name, "")
        write_text(folder / unique_name, text, sync=False)
