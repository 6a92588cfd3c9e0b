import json
import logging
import shutil

import pytest

from concern.errors import InputError
from data.fingerprints.overlap import count_overlap
from data.fingerprints.reading import Fingerprinter
from data.row_origin import skipped_rows
from data.text.rows import tokenize_rows
from experiment.config import ExperimentConfig
from tests.data.support import read
from tests.hub.test_datasets import datasets  # noqa: F401 - It is a fixture.
from tests.support import variant, write

# ruff: noqa: F811

pytestmark = pytest.mark.xdist_group("hub")


class Words:
    model_max_length = 3

    def __call__(self, text, truncation, max_length=None, **_):
        limit = (max_length or self.model_max_length) if truncation else None
        return {"input_ids": [[len(word) for word in row.split()][:limit] for row in text]}


def load(datasets, file, streaming=False):
    return datasets.load_dataset("json", data_files=str(file), split="train", streaming=streaming)


def write_rows(name, texts, label=0):
    return write(name, "\n".join(json.dumps({"text": text, "label": label}) for text in texts))


@pytest.mark.parametrize("streaming", [False, True])
def test_dropped_and_cut_rows_are_counted_and_keep_their_places(datasets, caplog, streaming):
    caplog.set_level(logging.INFO, "labrig")
    file = write_rows("rows.jsonl", ["a b c", " ", "a b c d", "a", ""])
    for _ in range(2):  # The second time, the library has the result in its cache.
        caplog.clear()
        rows = tokenize_rows(load(datasets, file, streaming), Words())
        assert [row.keys() for row in rows] == [{"input_ids", "label"}] * 3
        assert "dropped 2 of 5 rows" in caplog.text and "cut 1 of 5 rows" in caplog.text
        assert [place for place, _ in skipped_rows(rows)] == [1, 4]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_digest_follows_the_rows_and_not_their_place_or_tokens(datasets, streaming):
    def digest(file, **options):
        return Fingerprinter()(tokenize_rows(load(datasets, file, streaming), Words(), **options)).digest

    first = digest(write_rows("rows.jsonl", ["a b", "", "c d"]))
    assert first and digest(shutil.copy("rows.jsonl", "copy.jsonl"), max_length=1) == first
    assert digest(write_rows("other.jsonl", ["a b", "", "c d"], label=1)) != first


def test_rows_are_recognised_in_another_table(datasets):
    table = datasets.Dataset.from_dict({"ids": [[row] * (row % 4 + 1) for row in range(30)], "y": [0] * 30})
    first, second = (Fingerprinter()(table.select(rows)) for rows in (range(20), [29, 3, 25, 19]))
    assert count_overlap(first, second).record() == {"count": 2, "exact": True}


@pytest.mark.parametrize("streaming", [False, True])
def test_the_end_token_is_added_once_and_only_to_a_whole_text(datasets, streaming):
    class MaskedWords(Words):
        eos_token_id = 4

        def __call__(self, text, **options):
            tokens = super().__call__(text, **options)
            return tokens | {"attention_mask": [[1] * len(ids) for ids in tokens["input_ids"]]}

    table = load(datasets, write_rows("rows.jsonl", ["a bb", "", "a stop", "a a a a"]), streaming)
    rows = list(tokenize_rows(table, MaskedWords(), add_end_token=True))
    assert [row["input_ids"] for row in rows] == [[1, 2, 4], [1, 4], [1, 1, 1]]
    assert [row["attention_mask"] for row in rows] == [[1, 1, 1], [1, 1], [1, 1, 1]]
    with pytest.raises(InputError, match="give the tokenizer an `eos_token`"):
        tokenize_rows(table, Words(), add_end_token=True)


CUT = """
    define:
      - {name: table, class: datasets.load_dataset, path: json, data_files: "*.jsonl", split: train}
      - {name: raw, base: table, streaming: true}
      - {name: mixed, class: datasets.IterableDataset.shuffle, self: ^raw, seed: 1, buffer_size: 8}
      - {name: rest, class: datasets.IterableDataset.skip, self: ^mixed, n: 10}
      - {name: held, class: datasets.IterableDataset.take, self: ^mixed, n: 10}
    train: {data_loader: {dataset: ^rest, batch_size: 10}}
    validation: {data_loaders: {dev: {dataset: ^held}}}
"""


@pytest.mark.parametrize("overrides", [[], ["train.data_loader={num_workers: 1, shuffle: true}"]])
def test_a_stream_that_is_shuffled_before_its_cut_never_trains_on_the_other_part(datasets, overrides):
    for shard in range(2):
        write_rows(f"{shard}.jsonl", [f"{shard} {row}" for row in range(20)])
    loaders = ExperimentConfig(variant(CUT), overrides).build().loaders()
    held = {row["text"] for row in loaders["validation.dev"].dataset}
    trained = {text for batch in read(loaders["train"], 9)[0] for text in batch["text"]}
    assert len(trained) == 30 and not trained & held
    with pytest.raises(InputError, match="shuffled differently before their `skip` and `take`"):
        ExperimentConfig(variant(CUT), ["held.self=^raw"]).build()
