"""Packed batches, on their own and in whole runs."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from concern.errors import InputError
from data.chat.datasets import Conversations, Preferences
from data.chat.packing import pack
from data.combined import JoinedDataset
from data.splitting import SplitDataset
from tests.data.chat.support import assistant, marked, mixed_rows, save, tokenizer_of, user


def batches_of(dataset, size):
    samples = [dataset[index] for index in range(len(dataset))]
    return [dataset.collate(samples[start : start + size]) for start in range(0, len(samples), size)]


def scored(batch):
    """For each target: all that its conversation has before it, the target, and the number of its answer."""
    ids, positions = batch["input_ids"].flatten().tolist(), batch["position_ids"].flatten().tolist()
    answers = batch.get("answers", batch["learnt"] * 0).tolist()
    for place, target, answer in zip(
        batch["learnt"].tolist(), batch["targets"].tolist(), answers, strict=True
    ):
        if target != -100:
            assert batch["labels"].flatten()[place + 1] == target == ids[place + 1]
            yield tuple(ids[place - positions[place] : place + 1]), target, answer


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60))
def test_no_row_overflows_and_no_two_would_fit_in_one(lengths):
    sums = np.sort(np.bincount(pack(np.array(lengths), 50), lengths))
    assert sums[0] > 0 and sums[-1] <= 50
    assert len(sums) == 1 or sums[0] + sums[1] > 50


def test_conversations_of_mixed_length_waste_less_than_a_hundredth():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 5000).astype(int).clip(2, 1024)
    assert lengths.sum() / ((pack(lengths, 1024).max() + 1) * 1024) > 0.99


def test_packed_batches_have_few_shapes_and_score_what_unpacked_ones_do():
    file = save(mixed_rows(60))
    packed = batches_of(Conversations(file, tokenizer_of(), row_length=256), 2)
    unpacked = batches_of(Conversations(file, tokenizer_of(), pack=False), 7)
    assert {batch["input_ids"].shape for batch in packed[:-1]} == {(2, 256)}
    assert {len(batch["learnt"]) % 64 for batch in packed[:-1]} == {0}
    targets = [Counter(each for batch in batches for each in scored(batch)) for batches in (packed, unpacked)]
    assert targets[0] == targets[1]
    assert targets[0].total() == sum(len(row["completion"]) + 1 for row in mixed_rows(60))


def test_padding_has_no_position_that_a_conversation_does_not():
    dataset = Conversations(save(mixed_rows(1)), tokenizer_of(), row_length=512)
    assert batches_of(dataset, 1)[0]["position_ids"].max() == len(dataset.corpus.ids) - 1


@pytest.mark.parametrize("packs", [True, False])
def test_the_answers_of_a_pair_have_neighbouring_numbers(packs):
    """Each chosen answer has two turns, which this template makes two sequences."""
    rows = [
        {"prompt": f"q{n}", "chosen": [assistant(f"+{n}"), user("u"), assistant("+")], "rejected": f"-{n}"}
        for n in range(11)
    ]
    tokenizer, pairs = tokenizer_of("gpt-oss"), []
    for batch in batches_of(Preferences(save(rows), tokenizer, row_length=400, pack=packs), 2):
        answers = [""] * 2 * len(batch["pairs"])
        for _, target, answer in scored(batch):
            answers[answer] += tokenizer.decode(target, skip_special_tokens=True)
        assert batch["pairs"].tolist() == [int(bool(chosen)) for chosen in answers[::2]]
        pairs += [pair for pair in zip(answers[::2], answers[1::2], strict=True) if any(pair)]
    assert sorted(pairs) == sorted((f"+{n}+", f"-{n}") for n in range(11))


def test_an_unpacked_batch_of_pairs_has_the_chosen_answers_first_and_a_mask():
    rows = [
        {"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in (("b", "cc"), "de")
    ]
    (batch,) = batches_of(Preferences(save(rows), tokenizer_of("none"), pack=False), 2)
    ids = [row[mask.bool()] for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    assert [tokenizer_of("none").decode(row[2:-1]) for row in ids] == ["b", "d", "cc", "e"]


def test_a_row_is_as_long_as_the_longest_conversation_needs():
    rows = [{"text": "x" * 1100}, {"text": "y"}]
    assert Conversations(save(rows), tokenizer_of()).row_length == 1152
    with pytest.raises(InputError, match="`row_length` is 1024, but a conversation or a pair needs 1102"):
        Conversations(save(rows), tokenizer_of(), max_length=2048, row_length=1024)


def test_joined_datasets_give_batches_with_the_longer_rows():
    parts = [Conversations(save(mixed_rows(1)), tokenizer_of(), row_length=length) for length in (64, 128)]
    (batch,) = batches_of(JoinedDataset(parts), 2)
    assert batch["input_ids"].shape == (2, 128) and torch.equal(*batch["labels"])


def test_two_spans_share_no_conversation_even_when_rows_are_added_or_repeated():
    def sides(rows):
        spans = (0, 0.75), (0.75, 1)
        return [set(marked(Conversations(save(rows), tokenizer_of(), span=span))) for span in spans]

    trained, held_out = sides(mixed_rows(40))
    assert len(trained | held_out) == 40 and 5 <= len(held_out) <= 15
    more_trained, more_held_out = sides(mixed_rows(60)[::-1] + mixed_rows(40))
    assert trained < more_trained and held_out < more_held_out and not more_trained & more_held_out
    with pytest.raises(InputError, match=r"packed samples cannot be split.*`span`"):
        SplitDataset(Conversations("train.jsonl", tokenizer_of()), "rest")
