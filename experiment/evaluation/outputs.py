"""The results of a pass over a loader, and the files that it writes."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import UniqueNames, safe_name
from concern.imaging.pictures import PictureFolder
from experiment.run.scores import Scores


@dataclass
class BatchResult:
    """What one batch gave. The main process collects these from all."""

    samples: list[int] | range
    raw: Any = None
    losses: dict[str, Any] = field(default_factory=dict)
    loss_count: float = 0
    pictures: dict[str, Any] = field(default_factory=dict)
    files: list[tuple[str, str]] = field(default_factory=list)
    seconds: float = 0  # in the model and the representer


@dataclass
class Outputs:
    """Where one pass leaves its files: in a folder for each loader, if there are several."""

    pictures: Path | None = None
    max_pictures: int | None = None
    results: Path | None = None
    worst: Path | None = None
    picture_folders: dict[str, PictureFolder] = field(default_factory=dict)
    detailed: bool = False  # ask the measurer for its `breakdown` too
    breakdowns: dict[str, Scores] = field(default_factory=dict)
    seconds: dict[str, tuple[float, int]] = field(default_factory=dict)  # by loader: seconds and samples

    def count_time(self, name: str, result: BatchResult) -> None:
        if result.seconds:
            seconds, samples = self.seconds.get(name, (0, 0))
            self.seconds[name] = (seconds + result.seconds, samples + len(result.samples))


def worst_samples(errors: Iterable[Any], samples: list[Any], count: int) -> list[int]:
    """The indices of the `count` samples with the largest errors. NaN is the worst, and 0 is no error."""
    found = []
    for amounts, indices in zip(errors, samples, strict=True):
        if len(amounts) != len(indices):
            raise InputError(
                f"the measurer's sample_errors gave {len(amounts)} numbers for {len(indices)} samples"
            )
        found += [
            (-math.inf if math.isnan(one) else -one, index)
            for one, index in zip(map(float, amounts), indices, strict=True)
            if one
        ]
    return [index for _, index in heapq.nsmallest(count, found)]


def worst_pictures(folder: Path) -> PictureFolder:
    """A folder for the worst samples, cleared of an earlier pass's pictures."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in [*folder.glob("worst_*.png"), *folder.glob("worst_*.txt")]:
        file.unlink()
    return PictureFolder(folder)


def write_results(files: list[tuple[str, str]], folder: Path, names: UniqueNames) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files:
        stem, dot, suffix = name.rpartition(".")
        unique = names(stem, dot + safe_name(suffix)) if dot else names(name, "")
        (folder / unique).write_text(text, encoding="utf-8")
