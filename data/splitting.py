"""Holding out a part of a dataset, or one of several folds."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from concern.config.plan import Call, calls_in
from concern.config.slots import Objection
from concern.errors import InputError, suggest
from concern.roles import Dataset
from concern.seeding import generator
from data.combined import DatasetView

Key = int | str
PLAIN_SPLIT = dict.fromkeys(["folds", "fold", "stratify_by", "group_by"])
DEFAULTS = PLAIN_SPLIT | {"seed": 0, "held_out": 0.1}


class SplitDataset(DatasetView):
    """One side of a random split. Two that differ only in `part` share no sample.

    Args:
        dataset: What is split.
        part: The held-out fraction or fold, or the rest.
        held_out: That fraction.
        seed: The split depends on this and the dataset, not on the run's seed.
        folds: In place of `held_out`: cut the dataset into this many equal parts.
        fold: The one that is held out, from 0.
        stratify_by: Give each part its share of each value of this key of a sample, such as `label`.
        group_by: Keep the samples with the same value of this key in one part, such as those of a patient.
    """

    alternatives = ("held_out", "folds")

    def __init__(
        self,
        dataset: Dataset,
        part: Literal["rest", "held_out"],
        held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        seed: int = 0,
        folds: Annotated[int, Field(ge=2)] | None = None,
        fold: NonNegativeInt | None = None,
        stratify_by: Key | None = None,
        group_by: Key | None = None,
    ) -> None:
        super().__init__([dataset])
        size = len(dataset)
        if folds and folds > size:
            raise InputError(f"{size} samples are too few for {folds} folds")
        if not folds and not 0 < round(size * held_out) < size:
            raise InputError(f"holding out {held_out} of {size} samples leaves one side empty")
        rng = generator("split", seed)
        classes = (
            np.zeros(size, int) if stratify_by is None else codes_of(dataset, stratify_by, "stratify_by")
        )
        if group_by is not None:
            shares = np.full(folds, 1 / folds) if folds else np.array([held_out, 1 - held_out])
            parts = parts_by_group(codes_of(dataset, group_by, "group_by"), classes, shares, rng)
            is_held_out = parts == (fold or 0)
        else:
            order = rng.permutation(size)
            order = order[np.argsort(classes[order], kind="stable")]
            is_held_out = np.zeros(size, bool)
            is_held_out[order[held_out_places(size, held_out, folds, fold, stratify_by is not None)]] = True
        self.indices = np.flatnonzero(is_held_out if part == "held_out" else ~is_held_out)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        folds, fold = arguments.get("folds"), arguments.get("fold")
        if folds is not None and fold is None:
            yield Objection("folds", "`folds` needs the one to hold out", "add `fold: 0`")
        elif folds is None and fold is not None:
            yield Objection("fold", "`fold` needs their number", "add `folds: 5`")
        elif folds is not None and fold >= folds:
            yield Objection("fold", f"there is no fold {fold} of {folds}", f"count from 0 to {folds - 1}")

    def __len__(self) -> int:
        return len(self.indices)

    def locate(self, index: int) -> tuple[Any, int]:
        return self.datasets[0], int(self.indices[index])


def held_out_places(
    size: int, held_out: float, folds: int | None, fold: int | None, is_sorted: bool
) -> np.ndarray:
    """In the shuffled order. If that is sorted by class, evenly spaced places give each class its share."""
    if folds:
        return np.arange(fold or 0, size, folds)
    count = round(size * held_out)
    return (2 * np.arange(count) + 1) * size // (2 * count) if is_sorted else np.arange(count)


def parts_by_group(
    groups: np.ndarray, classes: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each sample's part. From the largest down, a group goes to the part that most lacks its like."""
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    totals = np.bincount(classes)
    held, sizes = np.zeros((len(shares), len(totals))), np.zeros(len(shares))
    parts = np.zeros(len(groups), int)
    for group in sorted(rng.permutation(len(members)), key=lambda one: -len(members[one])):
        samples = members[group]
        kinds, counts = np.unique(classes[samples], return_counts=True)
        # How much the squared distance from the wanted shares would grow.
        growth = ((2 * held[:, kinds] + counts) * counts / totals[kinds]).sum(1)
        growth += (2 * sizes + len(samples)) * len(samples) / len(groups)
        parts[samples] = part = np.argmin(growth / shares)
        held[part, kinds] += counts
        sizes[part] += len(samples)
    if not sizes.all():
        raise InputError(
            f"`group_by` finds {len(members)} groups, which leaves a part empty; hold out more at a time"
        )
    return parts


def codes_of(dataset: Any, key: Key, argument: str) -> np.ndarray:
    """A number for each sample, in the order of their values."""
    values = [as_plain(one, argument, key) for one in values_of(dataset, key, argument)]
    try:
        numbers = {value: number for number, value in enumerate(sorted(set(values)))}
    except TypeError:
        raise InputError(
            f"`{argument}`: the values of `{key}` mix numbers and text; make them one kind"
        ) from None
    return np.array([numbers[value] for value in values])


def values_of(dataset: Any, key: Key, argument: str) -> list[Any]:
    """From a column or a list of the dataset's if there is one, since reading each sample may be slow."""
    if isinstance(dataset, DatasetView):
        inner = {id(one): values_of(one, key, argument) for one in dataset.datasets}
        return [inner[id(one)][place] for one, place in map(dataset.locate, range(len(dataset)))]
    if isinstance(key, str):
        if key in (getattr(dataset, "column_names", None) or ()):
            return list(dataset.with_format(None)[key])
        for name in (key, f"{key}s"):
            listed = getattr(dataset, name, None)
            is_list = isinstance(listed, list | tuple) or getattr(listed, "ndim", 0) > 0
            if listed is not None and is_list and len(listed) == len(dataset):
                return list(listed)
    return [value_in(dataset[index], key, index, argument) for index in range(len(dataset))]


def value_in(sample: Any, key: Key, index: int, argument: str) -> Any:
    try:
        return sample[key]
    except (LookupError, TypeError):
        if isinstance(sample, Mapping):
            fix = suggest(str(key), map(str, sample))
        else:
            fix = "give a position in its tuple, from 0, or the name of a list in the dataset"
        raise InputError(f"`{argument}`: sample {index} has no `{key}`; {fix}") from None


def as_plain(value: Any, argument: str, key: Key) -> Any:
    if hasattr(value, "reshape") and len(value.reshape(-1)) == 1:
        value = value.item()
    if not isinstance(value, str | bytes | int | float) or value != value:
        found = "NaN" if isinstance(value, float) else type(value).__name__
        raise InputError(f"`{argument}`: `{key}` must be one number or text in each sample, not {found}")
    return value


def leaking_folds(training: Any, scored: Any) -> Iterator[Objection]:
    """A held-out fold is apart from the training data only if both sides are cut alike. Takes their plans."""

    def cut(split: Call) -> dict[str, Any]:
        return {key: split.arguments.get(key, default) for key, default in DEFAULTS.items()}

    rests = [cut(split) for split in splits_in(training, "rest")]
    for split in splits_in(scored, "held_out"):
        own = cut(split)
        # Files may differ in two plain splits on purpose, as for two datasets.
        is_plain = all(one.items() >= PLAIN_SPLIT.items() for one in [own, *rests])
        if rests and own not in rests and not is_plain:
            key = next(key for key in own if own[key] != rests[0][key])
            yield Objection(
                split,
                f"`{key}` is {own[key]} here but {rests[0][key]} for training, so the two sides overlap",
                "define one split as the `base` of the other, and change only that one",
            )


def splits_in(plan: Any, part: str) -> list[Call]:
    return [
        one for one in calls_in(plan) if one.component is SplitDataset and one.arguments.get("part") == part
    ]
