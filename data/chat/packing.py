"""Packing sequences into rows of one length, and joining rows into a batch."""

from bisect import bisect_left, insort
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.loading.end_tokens import NO_TARGET

LEARNT_SIZES = 8  # The number of learnt tokens in a packed batch is padded to one of this many sizes.
MIN_PAIRS = 8  # A packed batch's `pairs` is padded to a power of two that is at least this.


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the row of each item, such that no row holds more than `capacity` and there are few rows.

    This is best-fit decreasing. Items of one length are taken in a fixed random order, so that the neighbours
    in a sorted file do not share a row.
    """
    shuffled = np.random.default_rng(0).permutation(len(lengths))
    order = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # These are the sorted keys of `rows_by_room`: how much room is left in a row.
    rows = np.empty(len(lengths), np.int64)
    row_count = 0
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room = row_count, capacity
            row_count += 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[place]
        rows[item] = row
        if room - length not in rows_by_room:
            insort(rooms, room - length)
        rows_by_room.setdefault(room - length, []).append(row)
    return rows


def collate_sequences(samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Join samples of `Conversations` or `Preferences` into a batch, which docs/chat-data.md describes.

    The host lists the learnt positions, so that a step need not read anything back from the device.
    """
    row_length = max(sample["row_length"] for sample in samples)
    has_pairs = "answers" in samples[0]
    sequences, pair_count = [], 0
    for row, sample in enumerate(samples):
        answers = sample["answers"] if has_pairs else [0] * len(sample["sequences"])
        for tokens, answer in zip(sample["sequences"], answers, strict=True):
            sequences.append((row, tokens, 2 * pair_count + answer))
        pair_count += answers[-1] // 2 + 1
    if not row_length:  # Each sequence has a row of its own, and the chosen answers come first, as in TRL.
        sequences.sort(key=lambda sequence: sequence[2] % 2)
        sequences = [(row, tokens, answer) for row, (_, tokens, answer) in enumerate(sequences)]

    longest = max(len(tokens.ids) for _, tokens, _ in sequences)
    shape = sequences[-1][0] + 1, row_length or longest
    ids, labels = np.full(shape, samples[0]["pad_id"], np.int64), np.full(shape, NO_TARGET, np.int64)
    positions = np.tile(np.arange(shape[1], dtype=np.int64), (shape[0], 1))
    answer_at, ends = np.zeros(shape, np.int64), np.zeros(shape[0], np.int64)
    for row, tokens, answer in sequences:
        place = row, slice(ends[row], ends[row] + len(tokens.ids))
        ends[row] += len(tokens.ids)
        ids[place], answer_at[place], positions[place] = tokens.ids, answer, np.arange(len(tokens.ids))
        labels[place] = np.where(tokens.is_learnt, tokens.ids, NO_TARGET)

    learnt = np.flatnonzero(labels != NO_TARGET)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    lists = {"learnt": learnt - 1, "targets": labels.ravel()[learnt], "answers": answer_at.ravel()[learnt]}
    pairs = np.ones(pair_count, np.int64)
    if row_length:
        # The padding's positions wrap around, since the model may have none beyond the longest sequence's.
        for row, end in enumerate(ends):
            positions[row, end:] = np.arange(row_length - end) % longest
        size = round_up(len(learnt), round_up(ids.size, LEARNT_SIZES) // LEARNT_SIZES)
        lists = {
            key: padded(values, size, NO_TARGET if key == "targets" else 0) for key, values in lists.items()
        }
        pairs = padded(pairs, max(MIN_PAIRS, 1 << (pair_count - 1).bit_length()), 0)
    else:
        batch["attention_mask"] = (positions < ends[:, None]).astype(np.int64)
    batch |= lists
    if has_pairs:
        batch["pairs"] = pairs
    else:
        del batch["answers"]
    return {key: torch.from_numpy(values) for key, values in batch.items()}


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def padded(values: np.ndarray, size: int, filler: int) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])
