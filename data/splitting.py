"""Holding out a part of a dataset, or one of several folds."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from concern.config.plan import Call, calls_in
from concern.config.slots import Objection
from concern.errors import InputError
from concern.roles import Dataset
from concern.seeding import generator
from data.combined import DatasetView
from data.sample_values import Key, number_samples_by_value

# A split is plain if it has none of these keys, and so holds out a random fraction.
NOT_PLAIN_KEYS = ("folds", "fold", "stratify_by", "group_by")
# These keys, shown with their defaults, decide where SplitDataset cuts.
CUT_DEFAULTS = dict.fromkeys(NOT_PLAIN_KEYS) | {"seed": 0, "held_out": 0.1}


class SplitDataset(DatasetView):
    """One side of a random split. Two splits that differ only in `part` share no sample.

    Args:
        dataset: The dataset to split.
        part: Which side this is: the held-out fraction or fold, or the rest.
        held_out: The fraction of the samples that is held out.
        seed: The split depends on this and the dataset, not on the run's seed.
        folds: Cut the dataset into this many equal parts, in place of giving `held_out`.
        fold: The one of the `folds` that is held out, counted from 0.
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
        """Choose the `indices` of this side's samples, or raise an InputError if a side would be empty."""
        super().__init__([dataset])
        size = len(dataset)
        if folds and folds > size:
            raise InputError(f"{size} samples are too few for {folds} folds")
        if not folds and not 0 < round(size * held_out) < size:
            raise InputError(f"holding out {held_out} of {size} samples leaves one side empty")
        rng = generator("split", seed)
        if stratify_by is None:
            classes = np.zeros(size, int)
        else:
            classes = number_samples_by_value(dataset, stratify_by, "stratify_by")
        if group_by is not None:
            groups = number_samples_by_value(dataset, group_by, "group_by")
            shares = np.full(folds, 1 / folds) if folds else np.array([held_out, 1 - held_out])
            is_held_out = assign_groups_to_parts(groups, classes, shares, rng) == (fold or 0)
        else:
            order = rng.permutation(size)
            order = order[np.argsort(classes[order], kind="stable")]
            positions = held_out_positions(size, held_out, folds, fold, is_stratified=stratify_by is not None)
            is_held_out = np.zeros(size, bool)
            is_held_out[order[positions]] = True
        self.indices = np.flatnonzero(is_held_out if part == "held_out" else ~is_held_out)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection unless `folds` and `fold` are given together, and that fold exists."""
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
        """Return the dataset that was split, and the index that this side's sample has in it."""
        return self.datasets[0], int(self.indices[index])


def held_out_positions(
    size: int, held_out: float, folds: int | None, fold: int | None, is_stratified: bool
) -> np.ndarray:
    """Return which positions in a shuffled order of `size` samples are held out.

    A stratified split has sorted that order by class, so evenly spaced positions give each class its share.
    A fold's positions are always evenly spaced.
    """
    if folds:
        return np.arange(fold or 0, size, folds)
    count = round(size * held_out)
    if is_stratified:
        return (2 * np.arange(count) + 1) * size // (2 * count)
    return np.arange(count)


def assign_groups_to_parts(
    groups: np.ndarray, classes: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the number of the part to which each sample goes, so that no group is divided.

    From the largest group down, each goes to the part that most lacks samples of its classes. Raise an
    InputError if a part stays empty.

    Args:
        groups: The number of each sample's group.
        classes: The number of each sample's class.
        shares: The share of the samples that each part should get.
        rng: The generator that orders groups of equal size.
    """
    samples_by_group = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    class_totals = np.bincount(classes)
    part_class_counts = np.zeros((len(shares), len(class_totals)))
    part_sizes = np.zeros(len(shares))
    parts = np.zeros(len(groups), int)
    shuffled_groups = rng.permutation(len(samples_by_group))
    for group in sorted(shuffled_groups, key=lambda group: -len(samples_by_group[group])):
        samples = samples_by_group[group]
        group_classes, counts = np.unique(classes[samples], return_counts=True)
        # A part's cost is how much its squared distance from the wanted shares would grow with this group.
        costs = (
            (2 * part_class_counts[:, group_classes] + counts) * counts / class_totals[group_classes]
        ).sum(1)
        costs += (2 * part_sizes + len(samples)) * len(samples) / len(groups)
        part = np.argmin(costs / shares)
        parts[samples] = part
        part_class_counts[part, group_classes] += counts
        part_sizes[part] += len(samples)
    if not part_sizes.all():
        raise InputError(
            f"`group_by` finds {len(samples_by_group)} groups, which leaves a part empty; "
            "hold out more at a time"
        )
    return parts


def split_objections(training_plan: Any, scoring_plan: Any) -> Iterator[Objection]:
    """Yield an objection for each held-out SplitDataset that is cut otherwise than training's `rest`.

    The held-out samples are apart from the training samples only if both sides are cut alike. Plain splits
    are let through, since a file may cut two different datasets differently on purpose.
    """
    training_cuts = [cut_settings(split) for split in splits_in(training_plan, "rest")]
    for split in splits_in(scoring_plan, "held_out"):
        held_out_cut = cut_settings(split)
        if not training_cuts or held_out_cut in training_cuts:
            continue
        if all(cut[key] is None for cut in [held_out_cut, *training_cuts] for key in NOT_PLAIN_KEYS):
            continue
        training_cut = training_cuts[0]
        key = next(key for key in held_out_cut if held_out_cut[key] != training_cut[key])
        yield Objection(
            split,
            f"`{key}` is {held_out_cut[key]} here but {training_cut[key]} for training, "
            "so the two sides overlap",
            "define one split as the `base` of the other, and change only that one",
        )


def cut_settings(split: Call) -> dict[str, Any]:
    """Return those arguments of a planned SplitDataset that decide where it cuts, with defaults filled in."""
    return {key: split.arguments.get(key, default) for key, default in CUT_DEFAULTS.items()}


def splits_in(plan: Any, part: str) -> list[Call]:
    """Return the calls of SplitDataset anywhere in a plan that take this `part`."""
    return [
        call
        for call in calls_in(plan)
        if call.component is SplitDataset and call.arguments.get("part") == part
    ]
