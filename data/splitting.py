"""Holding out a part of a dataset, or one of several folds."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt

from concern.config.markers import Objection
from concern.config.plan import Call, calls_in
from concern.errors import InputError
from concern.roles import Dataset
from concern.seeding import generator
from data.combined import DatasetView, innermost_datasets
from data.dataset_interface import packed_rows_of
from data.sample_values import Key, encode_sample_values

# Without any of these keys, a split simply holds out a random fraction of the samples.
FOLD_AND_GROUPING_KEYS = ("folds", "fold", "stratify_by", "group_by")
# These arguments of SplitDataset, shown with their defaults, decide which samples are held out.
SPLIT_DEFAULTS = dict.fromkeys(FOLD_AND_GROUPING_KEYS) | {"seed": 0, "held_out": 0.1}


class Sides(NamedTuple):
    """Two boolean masks over a dataset that is split: the held-out samples, and the rest."""

    held_out: np.ndarray
    rest: np.ndarray


# While the datasets of an existing run are built, this is a function that returns the sides which a split had
# in that run. It takes the split and the group of each sample, if there are groups.
earlier_members: ContextVar[Callable[[Any, np.ndarray | None], Sides] | None] = ContextVar(
    "earlier_members", default=None
)


class SplitDataset(DatasetView):
    """One side of a random split. Two splits that differ only in `part` share no sample.

    Args:
        dataset: The dataset to split.
        part: Which side this is: the held-out fraction or fold, or the rest.
        held_out: The fraction of the samples that is held out.
        seed: The split depends on this and the dataset, not on the run's seed.
        folds: Cut the dataset into this many equal parts, instead of giving `held_out`.
        fold: The one of the `folds` that is held out, counted from 0.
        stratify_by: A key of the samples, such as `label`, whose values keep their proportions in each part.
        group_by: A key of the samples, such as `patient`. Samples with the same value stay in one part.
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
        """Choose which samples belong to this `part`. Raise an InputError if a part would be empty."""
        super().__init__([dataset])
        if any(map(packed_rows_of, innermost_datasets(dataset))):
            raise InputError(
                "packed samples cannot be split, since a conversation might get into both parts; give the "
                "dataset itself a `span`, such as [0, 0.9] and [0.9, 1], or set its `pack: false`"
            )
        size = len(dataset)
        if folds and folds > size:
            raise InputError(f"{size} samples are too few for {folds} folds")
        if not folds and not 0 < round(size * held_out) < size:
            raise InputError(f"holding out {held_out} of {size} samples leaves one side empty")
        rng = generator("split", seed)
        if stratify_by is None:
            classes = np.zeros(size, int)
        else:
            classes = encode_sample_values(dataset, stratify_by, "stratify_by")
        groups = None if group_by is None else encode_sample_values(dataset, group_by, "group_by")
        if groups is not None:
            fractions = np.full(folds, 1 / folds) if folds else np.array([held_out, 1 - held_out])
            is_held_out = assign_groups_to_parts(groups, classes, fractions, rng) == (fold or 0)
        else:
            order = rng.permutation(size)
            order = order[np.argsort(classes[order], kind="stable")]
            positions = held_out_positions(size, held_out, folds, fold, is_stratified=stratify_by is not None)
            is_held_out = np.zeros(size, bool)
            is_held_out[order[positions]] = True
        self.part = part
        self.settings = {
            "folds": folds,
            "fold": fold,
            "stratify_by": stratify_by,
            "group_by": group_by,
            "seed": seed,
            "held_out": held_out,
        }
        self.sides = Sides(is_held_out, ~is_held_out)
        if keep_members := earlier_members.get():
            self.sides = keep_members(self, groups)
        self.indices = np.flatnonzero(self.sides.held_out if part == "held_out" else self.sides.rest)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error if only one of `folds` and `fold` is given, or `fold` is out of range."""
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
        """Return the dataset that was split, and the index there of this part's sample number `index`."""
        return self.datasets[0], int(self.indices[index])


def held_out_positions(
    size: int, held_out: float, folds: int | None, fold: int | None, is_stratified: bool
) -> np.ndarray:
    """Return the positions to hold out from a shuffled list of `size` samples.

    With `folds`, those are every `folds`-th position, starting at `fold`. Otherwise they are the fraction
    `held_out` of the list: its first positions, or evenly spaced ones if `is_stratified`. For a stratified
    split the caller has sorted the list by class, so even spacing preserves the class proportions.
    """
    if folds:
        return np.arange(fold or 0, size, folds)
    count = round(size * held_out)
    if is_stratified:
        # These are the midpoints of `count` equal intervals.
        return (2 * np.arange(count) + 1) * size // (2 * count)
    return np.arange(count)


def assign_groups_to_parts(
    groups: np.ndarray, classes: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Split samples into parts (folds, or held-out and rest) without dividing any group.

    Return the index of each sample's part. The groups are assigned greedily, largest first, each to the part
    that most needs samples of the group's classes. Raise an InputError if a part stays empty.

    Args:
        groups: The group id of each sample.
        classes: The class id of each sample.
        fractions: The fraction of the samples that each part should get.
        rng: The random generator that orders groups of equal size.
    """
    samples_by_group = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    class_totals = np.bincount(classes)
    part_class_counts = np.zeros((len(fractions), len(class_totals)))
    part_sizes = np.zeros(len(fractions))
    parts = np.zeros(len(groups), int)
    shuffled_groups = rng.permutation(len(samples_by_group))
    for group in sorted(shuffled_groups, key=lambda group: -len(samples_by_group[group])):
        samples = samples_by_group[group]
        group_classes, counts = np.unique(classes[samples], return_counts=True)
        # A part's cost is how much this group would add to the part's squared class counts and squared size,
        # each relative to its total. Dividing by `fractions` makes it cheaper to add to a larger part.
        costs = (
            (2 * part_class_counts[:, group_classes] + counts) * counts / class_totals[group_classes]
        ).sum(1)
        costs += (2 * part_sizes + len(samples)) * len(samples) / len(groups)
        part = np.argmin(costs / fractions)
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
    """Yield a config error for each validation or test split that would overlap the training split.

    The `held_out` part of a SplitDataset is disjoint from the `rest` only if both are made with the same
    seed, folds and so on. Splits without folds, stratification or groups are not reported, since an
    experiment may split two different datasets differently on purpose.

    Args:
        training_plan: The constructor calls that will build the training data.
        scoring_plan: The constructor calls that will build the validation or test data.
    """
    all_training_settings = [split_settings(split) for split in splits_in(training_plan, "rest")]
    for split in splits_in(scoring_plan, "held_out"):
        held_out_settings = split_settings(split)
        if not all_training_settings or held_out_settings in all_training_settings:
            continue
        all_settings = [held_out_settings, *all_training_settings]
        if all(settings[key] is None for settings in all_settings for key in FOLD_AND_GROUPING_KEYS):
            continue
        training_settings = all_training_settings[0]
        key = next(key for key in held_out_settings if held_out_settings[key] != training_settings[key])
        yield Objection(
            split,
            f"`{key}` is {held_out_settings[key]} here but {training_settings[key]} for training, "
            "so the two sides overlap",
            "define one split as the `base` of the other, and change only that one",
        )


def split_settings(split: Call) -> dict[str, Any]:
    """Return the arguments of a SplitDataset call that decide what is held out, with defaults filled in."""
    return {key: split.arguments.get(key, default) for key, default in SPLIT_DEFAULTS.items()}


def splits_in(plan: Any, part: str) -> list[Call]:
    """Return the SplitDataset calls with this `part` ("rest" or "held_out") in a tree of planned calls."""
    return [
        call
        for call in calls_in(plan)
        if call.component is SplitDataset and call.arguments.get("part") == part
    ]
