from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch

from concern.seeding import generator
from data.loading.loader import DataLoader
from data.loading.sample_generators import mix_seeds, sample_generators
from data.loading.sampler import Position, Share
from data.text.tokenized import TokenWindows
from data.text.windows import TextWindows


def test_seeds_that_are_mixed_together_give_numpys_states():
    seeds = [
        0,
        1,
        2**32 - 1,
        2**32,
        2**64 - 1,
        *generator(0).integers(2**64, size=500, dtype=np.uint64).tolist(),
    ]
    expected = [np.random.SeedSequence(seed).generate_state(4, np.uint64) for seed in seeds]
    assert np.array_equal(mix_seeds(np.array(seeds, "<u8").tobytes()), expected)
    for key, rng in zip([5, -1, 10**12], sample_generators((3, "train", 2), [5, -1, 10**12]), strict=True):
        assert rng.bit_generator.state == generator(3, "train", 2, key).bit_generator.state


def batches(dataset, share=Share(), **options):
    loader = DataLoader(dataset=dataset, batch_size=3, drop_last=False, **options)
    with closing(loader.feed(7, True)) as feed:
        return [
            [
                (key, value.dtype, value.is_contiguous(), value.tolist())
                for key, value in batch.content.items()
            ]
            for batch in islice(feed.all_epochs(Position(), share), 12)
        ]


def tokenize(text, **options):
    return {"input_ids": [ord(character) + 70_000 for character in text]}


@pytest.mark.parametrize("size", [3, 41, 42, 43])
@pytest.mark.parametrize("kind", ["anywhere", "in a row", "tokens"])
def test_whole_batches_of_windows_equal_the_collated_samples(tmp_path, size, kind):
    file = tmp_path / "text.txt"
    file.write_text("".join(chr(65 + number) for number in range(size)))
    dataset = (
        TokenWindows(file, tokenize, 5)
        if kind == "tokens"
        else TextWindows(file, 4, anywhere=kind == "anywhere")
    )
    for options in ({}, {"weights": [1] * len(dataset)}, {"share": Share(1, 2)}):
        assert batches(dataset, **options) == batches(
            dataset, collect_fn=torch.utils.data.default_collate, **options
        )


def test_a_batch_is_drawn_whole_unless_a_subclass_may_change_its_samples(tmp_path, monkeypatch):
    class Marked(TextWindows):
        def window_at(self, start):
            return {"marked": start}

    file = tmp_path / "text.txt"
    file.write_text("some text " * 9)
    assert batches(Marked(file, 4, anywhere=True))[0][0][0] == "marked"
    expected = batches(TextWindows(file, 4, anywhere=True))
    monkeypatch.delattr(TextWindows, "window_at")
    assert batches(TextWindows(file, 4, anywhere=True), num_workers=1) == expected
