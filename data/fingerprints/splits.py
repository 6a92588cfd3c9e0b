"""Keeping a SplitDataset's held-out samples out of training, within a run and after its data has changed.

A split has two sides: the held-out samples, and the rest, which are normally trained on.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from concern.errors import InputError
from data.fingerprints.fingerprint import Fingerprint
from data.fingerprints.keys import Keys
from data.fingerprints.reading import Fingerprinter
from data.splitting import Sides, SplitDataset, earlier_members

log = logging.getLogger("labrig")


@dataclass(frozen=True)
class SplitRecord:
    """A run's record of which samples a SplitDataset held out.

    Args:
        settings: The split's settings as text, by which it is found again.
        whole: The fingerprint of the dataset that was split.
        sides: Two boolean masks over that dataset: the held-out samples, and the rest.
    """

    settings: str
    whole: Fingerprint
    sides: Sides


def record_split(split: SplitDataset, fingerprint: Fingerprinter) -> SplitRecord:
    """Return a record of which samples `split` holds out, so that later commands can hold out the same."""
    return SplitRecord(repr(split.settings), fingerprint(split.datasets[0]), split.sides)


@contextmanager
def keeping_members(records: Sequence[SplitRecord]) -> Iterator[None]:
    """Make each SplitDataset that is built in the block hold out the same samples as in a run's `records`."""
    token = earlier_members.set(partial(sides_as_recorded, records, {}))
    try:
        yield
    finally:
        earlier_members.reset(token)


def sides_as_recorded(
    records: Sequence[SplitRecord],
    fingerprinters: dict[int | None, Fingerprinter],
    split: SplitDataset,
    groups: np.ndarray | None,
) -> Sides:
    """Return masks of the held-out and the other samples, which reproduce an earlier run's split.

    Samples are recognised by their hashes, so the dataset may have been reordered or edited since. If none of
    the run's `records` matches `split`, its new random masks are returned. Raise an InputError if the
    dataset's length has changed and its samples cannot be recognised.

    Args:
        fingerprinters: A cache of Fingerprinters, by the most bytes that they read of a file.
        groups: The group of each sample, if the split has `group_by`.
    """
    candidates = []
    for record in records:
        if record.settings == repr(split.settings):
            limit = record.whole.file_limit
            candidates.append(
                (record, fingerprinters.setdefault(limit, Fingerprinter(None, limit))(split.datasets[0]))
            )
    if not candidates:
        return split.sides
    record, present = max(candidates, key=lambda pair: likeness(pair[0].whole, pair[1]))
    earlier = record.whole
    if not are_comparable(earlier, present):
        same_length = [record for record, _ in candidates if record.whole.samples == present.samples]
        if not same_length:
            raise InputError(
                f"the dataset that is split has changed from {earlier.samples} to {present.samples} samples, "
                "and they cannot be told apart, so the held-out part would have samples that were trained "
                "on; restore the data, or give the dataset a `data_fingerprint` that lists its samples"
            )
        # Assume that the order is unchanged. An edited label must not move a sample across the split.
        return same_length[0].sides if len(same_length) == 1 else split.sides
    assert earlier.inputs is not None and present.inputs is not None
    if np.array_equal(earlier.inputs, present.inputs):
        return record.sides
    if not np.isin(present.inputs, earlier.inputs).any():  # This is another dataset altogether.
        return split.sides
    return sides_after_change(record, present.inputs, groups, is_logged=split.part == "held_out")


def sides_after_change(
    record: SplitRecord, inputs: Keys, groups: np.ndarray | None, is_logged: bool
) -> Sides:
    """Return masks of the held-out and the other samples, for a split whose dataset has changed.

    Only samples that `record` held out are held out, and new samples join the other side. `inputs` has the
    hash of each present sample, and `groups` its `group_by` group, if any. A new sample of a held-out group
    is in neither mask.
    """
    earlier_inputs = record.whole.inputs
    assert earlier_inputs is not None
    was_in_rest = np.isin(inputs, earlier_inputs[record.sides.rest])
    held_out = np.isin(inputs, earlier_inputs[record.sides.held_out]) & ~was_in_rest
    if not held_out.any():
        raise InputError("the dataset that is split has changed, and none of its held-out samples is left")
    rest = ~held_out if groups is None else ~np.isin(groups, groups[held_out])
    if is_logged:
        log.info(
            f"the dataset that is split has changed, so the split keeps its members: {held_out.sum():,} of "
            f"the run's {record.sides.held_out.sum():,} held-out samples are still there, "
            "and no other is held out"
        )
    return Sides(held_out, rest)


def are_comparable(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether two fingerprints have per-sample hashes of the same kind for all their samples."""
    return first.has_all_inputs and second.has_all_inputs and first.input_kinds == second.input_kinds


def likeness(first: Fingerprint, second: Fingerprint) -> float:
    """Return the fraction of the larger dataset's samples that are in both datasets, or 0 if unknown."""
    if first.inputs is None or second.inputs is None or not are_comparable(first, second):
        return 0
    shared = min(np.isin(first.inputs, second.inputs).sum(), np.isin(second.inputs, first.inputs).sum())
    return shared / max(len(first.inputs), len(second.inputs))


def require_separate_sides(
    trained: SplitDataset, scored: SplitDataset, loader_name: str, fingerprint: Fingerprinter
) -> None:
    """Raise an InputError if a training split and a validation or test split of the same data overlap.

    That happens if they have different seeds, for example. A sample that occurs twice in the data may be in
    both. `loader_name` names the loader of `scored`, for the message.
    """
    if trained.part == scored.part or scored.datasets[0] is trained:
        return
    first, second = fingerprint(trained.datasets[0]), fingerprint(scored.datasets[0])
    if first is second or (
        first.digest and first.digest == second.digest and not are_comparable(first, second)
    ):
        shared_count = len(np.intersect1d(trained.indices, scored.indices))
    elif likeness(first, second) > 0.5 and second.digest != fingerprint(trained).digest:
        assert first.inputs is not None and second.inputs is not None
        # Count how much more often each sample occurs in the two splits together than in the data.
        hashes, numbers = np.unique(np.concatenate([first.inputs, second.inputs]), return_inverse=True)
        in_first, in_second = np.split(numbers, [len(first.inputs)])
        count = partial(np.bincount, minlength=len(hashes))
        on_sides = count(in_first[trained.indices]) + count(in_second[scored.indices])
        shared_count = (on_sides - np.maximum(count(in_first), count(in_second))).clip(min=0).sum()
    else:
        return
    if not shared_count:
        return
    cause = "the two datasets that are split do not have the same samples in the same order"
    for key, value in scored.settings.items():
        if value != trained.settings[key]:
            cause = f"`{key}` is {value} there but {trained.settings[key]} for training"
            break
    raise InputError(
        f"{shared_count:,} of the {len(scored):,} samples of {loader_name} would be trained on, "
        f"since {cause}; define one split as the `base` of the other, and change only its `part`"
    )
