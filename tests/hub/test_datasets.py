import json
from itertools import islice

import pytest
import torch

import labrig
from data.loading.loader import DataLoader
from data.splitting import SplitDataset
from data.text.rows import tokenize_rows
from tests.data.support import assert_resumes, flat, read, split_of
from tests.hub.test_fine_tuning import save_gpt
from tests.support import AUTO, assert_same_run, only_mistake, resumed_at, train, write

pytestmark = pytest.mark.xdist_group("hub")

TEXTS = [" ".join(str((row + place) % 15) for place in range(2 + row % 7)) for row in range(24)]
EXPERIMENT = """
    package: [./parts.py]
    define:
      - name: tokenizer
        class: transformers.AutoTokenizer.from_pretrained
        pretrained_model_name_or_path: gpt
        pad_token: "15"
      - {name: raw, class: datasets.load_dataset, path: json, data_files: rows/*.jsonl, split: train}
      - {name: rows, class: tokenize_rows, dataset: ^raw, tokenizer: ^tokenizer, max_length: 6}
      - {name: pad, class: transformers.DataCollatorForLanguageModeling, tokenizer: ^tokenizer, mlm: false}
    structure:
      builder:
        model: {class: transformers.AutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path: gpt}
        call: keywords
    train:
      data_loader: {dataset: ^rows, collect_fn: ^pad, batch_size: 4}
      scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1}}
      epochs: 2
    validation:
      data_loaders: {dev: {dataset: ^rows, collect_fn: ^pad, batch_size: 12}}
      interval: 4
"""


@pytest.fixture
def datasets(project, monkeypatch):
    import datasets

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", project / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports each use of a loader
    return datasets


@pytest.fixture
def texts(datasets):
    save_gpt()
    for shard in range(3):
        lines = [json.dumps({"text": text, "source": "web"}) for text in [*TEXTS[shard::3], ""]]
        write(f"rows/{shard}.jsonl", "\n".join(lines))
    return write("texts.yaml", EXPERIMENT)


@pytest.mark.parametrize(
    "words",
    [
        ["train.data_loader={num_workers: 1, batch_sampler: {class: LengthBatches, max_tokens: 20}}"],
        ["raw.streaming=true", "train.data_loader={num_workers: 2, shuffle: true, shuffle_buffer: 4}"],
    ],
    ids=["indexed", "streaming"],
)
def test_raw_text_trains_from_the_file_and_resumes_exactly(texts, stopped_at, words, caplog):
    straight = train(*words, "tag=straight", file=texts)
    stopped_at(9, *words, file=texts)
    folder = train(*words, AUTO, file=texts).folder
    assert_same_run(straight.folder, folder)
    assert resumed_at(folder) == [9]
    assert "warning" not in (folder / "output.log").read_text().lower()

    model, total = straight.module, 0
    with torch.no_grad():
        sequences = [torch.tensor([[int(word) for word in text.split()[:6]]]) for text in TEXTS]
        for ids in sequences:
            total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
    expected = total / sum(ids.numel() - 1 for ids in sequences)
    assert straight.scores["dev"]["loss"] == pytest.approx(expected, rel=1e-5)


def test_mistakes_with_hub_data_are_told(texts):
    assert "remove `seed`" in only_mistake(texts, "pad.seed=1")
    for word, message in [
        ("rows.text=txet", "did you mean `text`"),
        ("raw.data_files=trian.jsonl", r"^override: raw.data_files: Unable to find .*trian.jsonl"),
        ("raw.split=null", "give load_dataset `split: train`"),
        ("train.data_loader.collect_fn=null", "such as transformers.DataCollatorWithPadding"),
    ]:
        with pytest.raises(labrig.InputError, match=message):
            train(word, file=texts)


def labels_of(datasets, lines, streaming=False, **arguments):
    file = write("labelled.csv", "\n".join(lines))
    rows = datasets.load_dataset("csv", data_files=str(file), split="train", streaming=streaming)
    rows = list(tokenize_rows(rows, one_token_each, **arguments))
    assert rows[0].keys() == {"input_ids", "label"}
    return [row["label"] for row in rows]


def one_token_each(text, **_):
    return {"input_ids": [[1] for _ in text]}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("lines", "arguments"),
    [
        (["text,label", "a,good", "b,bad"], {"label_names": ["bad", "fair", "good"]}),
        (["text,label", "a,5.0", "b,1.0"], {"label_names": ["1", "3", "5"]}),
        (["text,y,label", "a,2,0.5", "b,0,0.5"], {"label": "y"}),
    ],
)
def test_labels_become_whole_numbers_in_the_given_order(datasets, lines, arguments, streaming):
    assert repr(labels_of(datasets, lines, streaming, **arguments)) == "[2, 0]"


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        (["text,label", "a,good"], {}, "holds the text 'good'; list all labels as `label_names`"),
        (["text,label", "a,good", "b,god"], {"label_names": ["good"]}, "row 2 .* 'god', which is not among"),
        (["text,label", *["a,1"] * 1001, "b,"], {}, r"row 1002 \('b'\), the column `label` is empty"),
        (["text,label", "a,1", "b,"], {"streaming": True}, r"a row \('b'\), the column `label` is empty"),
        (["text,y", "a,good"], {"label_names": ["good"]}, "`label`: the dataset has no column `label`"),
        (["text,label", "a,good"], {"label_names": ["good", "good"]}, "a name twice"),
        (["text,y,label", "a,1,2"], {"label": "y", "keep": ["label"]}, "cannot give others"),
    ],
)
def test_mistakes_in_labels_are_told(datasets, lines, arguments, message):
    with pytest.raises(labrig.InputError, match=message):
        labels_of(datasets, lines, **arguments)


def test_a_dropped_column_of_labels_leads_to_its_key(texts):
    with pytest.raises(labrig.InputError, match="`label` of tokenize_rows"):
        train("pad={class: transformers.DataCollatorWithPadding, tokenizer: ^tokenizer}", file=texts)


def test_each_column_of_rows_becomes_a_tensor_unless_torchs_collation_is_asked_for(datasets):
    x = torch.randn(32, 2)
    table = datasets.Dataset.from_dict({"x": x.tolist(), "y": (x.sum(1) > 0).long().tolist()})
    table.save_to_disk("table")
    loader = DataLoader(
        dataset=table, batch_size=4, shuffle=False, collect_fn=torch.utils.data.default_collate
    )
    assert torch.equal(torch.stack(read(loader, 1)[0][0]["x"], 1), x[:4].double())
    loader = DataLoader(dataset=table, batch_size=4, shuffle=False)
    batch = read(loader, 1)[0][0]
    assert torch.equal(batch["x"], x[:4]) and batch["y"].dtype == torch.int64
    fold = SplitDataset(table, "held_out", folds=2, fold=1, stratify_by="y")
    loader = DataLoader(dataset=fold, batch_size=16, shuffle=False)
    assert torch.equal(read(loader, 1)[0][0]["x"], x[fold.indices])
    assert train("points={class: datasets.load_from_disk, dataset_path: table}").step == 12


def ids(rows):
    return [row["id"] for row in rows]


def stream(datasets, shards=3):
    return datasets.Dataset.from_dict({"id": range(18)}).to_iterable_dataset(shards)


def test_a_split_stream_has_the_batches_that_torchs_workers_give(datasets, caplog):
    def make():
        dataset = stream(datasets).shuffle(seed=0, buffer_size=4)
        return DataLoader(dataset=dataset, batch_size=3, num_workers=2, collect_fn=ids)

    epochs, dataset = assert_resumes(make, 12, caplog, at=[5, 6, 9]), make().dataset
    for number, batches in enumerate(epochs):
        dataset.set_epoch(number)
        assert batches == list(torch.utils.data.DataLoader(dataset, 3, num_workers=2, collate_fn=ids))
        assert sorted(flat(batches)) == list(range(18))


def test_a_stream_that_cannot_be_split_has_the_same_order_in_a_worker(datasets):
    for dataset in (stream(datasets, 1), stream(datasets).skip(2)):
        assert split_of(DataLoader(dataset=dataset, num_workers=2)) is None
        alone, in_worker = (
            read(DataLoader(dataset=dataset, batch_size=4, shuffle=True, num_workers=count), 9)[0]
            for count in (0, 2)
        )
        assert [one["id"].tolist() for one in alone] == [one["id"].tolist() for one in in_worker]


class Around(torch.utils.data.IterableDataset):
    """The rows that `choose` takes from a Hugging Face stream, given a worker's id and their number."""

    def __init__(self, rows, choose):
        self.rows, self.choose = rows, choose

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(self.choose(self.rows, *((info.id, info.num_workers) if info else (0, 1))))


def is_own_row(row, place):
    info = torch.utils.data.get_worker_info()
    return not info or place % info.num_workers == info.id


def strided(rows, part, parts):
    return islice(rows, part, None, parts)


DIVIDED_AGAIN = {
    "islice": lambda rows: Around(rows(), strided),
    "remainder": lambda rows: Around(
        rows(), lambda rows, *_: (x for i, x in enumerate(rows) if is_own_row(x, i))
    ),
    "filter": lambda rows: rows().filter(is_own_row, with_indices=True),
    "made in the worker": lambda rows: Around(None, lambda _, *part: strided(rows(), *part)),
}


@pytest.mark.parametrize(
    ("kind", "setting"), [*((kind, None) for kind in DIVIDED_AGAIN), ("islice", "by_worker")]
)
def test_a_stream_whose_rows_the_user_divides_among_workers_too_gives_each_row_once(datasets, kind, setting):
    dataset = DIVIDED_AGAIN[kind](lambda: stream(datasets))
    loader = DataLoader(dataset=dataset, batch_size=3, num_workers=2, collect_fn=ids, split_stream=setting)
    batches, checkpoints = read(loader, 6)
    assert batches[:2] == [[0, 2, 4], [1, 3, 5]] and sorted(flat(batches)) == list(range(18))
    assert read(loader, 6, checkpoints[1])[0] == batches[2:]


def test_a_limit_holds_for_the_whole_stream_and_not_for_each_worker(datasets):
    def epoch(choose):
        loader = DataLoader(
            dataset=Around(stream(datasets), choose), batch_size=2, num_workers=2, collect_fn=ids
        )
        batches, checkpoints = read(loader, 2)
        assert checkpoints[-1][1].epoch == 1
        return flat(batches)

    assert epoch(lambda rows, part, parts: islice(rows, 4)) == [0, 1, 2, 3]
    assert epoch(lambda rows, part, parts: islice(rows, 4 // parts)) == [0, 1, 6, 7]
