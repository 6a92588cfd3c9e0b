"""CSV and JSON files as people type them and as spreadsheets save them."""

import gzip
import logging
from pathlib import Path

import pytest

import labrig
from data.files import hub_loading
from data.text.rows import tokenize_rows
from experiment.config import ExperimentConfig
from tests.hub.test_datasets import datasets  # noqa: F401
from tests.support import variant

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("datasets")]

CLEAN = 'text,label\nNA,1.5\n"good, cheap",1200.25\n007,3\n'
ROWS = [("NA", 1.5), ("good, cheap", 1200.25), ("007", 3)]


def load(*contents, path="csv", **options):
    """Return the dataset that an experiment gets for files with these contents."""
    import datasets as library

    for number, content in enumerate(contents):
        Path(f"rows{number}.{path}").write_bytes(content if isinstance(content, bytes) else content.encode())
    load_dataset = hub_loading.adapt_loader(library.load_dataset)
    return load_dataset(path, **{"data_files": f"rows*.{path}", "split": "train"} | options)


def byte_tokens(text, **_):
    return {"input_ids": [list(cell.encode()) for cell in text]}


def tokenized(dataset, **keys):
    """Return the text and the label of each row, as the model gets them."""
    rows = tokenize_rows(dataset, byte_tokens, **keys)
    return [(bytes(row["input_ids"]).decode(), row["label"]) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufefftext;label\r\nNA;1,5\r\ngood, cheap;1.200,25\r\n;\r\n007;3\r\n;\r\n",
        'Text \tLABEL\t\nNA\t1.5\t\n"good, cheap"\t1200.25\t\n007\t3\t\n'.encode("utf-16"),
        "sep=|\nPrices|\n|\n# From: the shop\nlabel|text\n1.5|NA\n1200.25|good, cheap\n3|007",
        'text, label\nNA, 1.5\n"good, cheap", 1200.25\n007, 3\nTotal, 1204.75\n',
        "Prices\ntext;label\nNA;1.5\ngood, cheap;1200.25\n007;3\n",
        'text,label\n1,NA,1.5\n2,"good, cheap",1200.25\n3,007,3\n',
    ],
    ids=["clean", "semicolons", "unicode text", "titles", "totals", "typed title", "row numbers"],
)
@pytest.mark.parametrize("streaming", [False, True])
def test_a_table_gives_the_same_rows_however_it_was_saved(content, streaming):
    assert tokenized(load(content, streaming=streaming)) == ROWS


def test_a_plain_file_is_read_in_place_as_the_library_reads_it():
    import datasets as library

    content = ',text,price,sold\n0, two  spaces ,0.1234567890123456789,TRUE\n1,"a\r\nb",NA,false\n2,,3,true\n'
    rows = load(content).to_list()
    assert rows == library.load_dataset("csv", data_files="rows0.csv", split="train").to_list()
    assert list(load('Shop\ntext\n"A" grade', skiprows=1, quoting=3)["text"]) == ['"A" grade']
    assert not Path("cache/labrig").exists()


def test_a_single_column_keeps_its_semicolons():
    assert list(load("text\nfirst; second\nthird; fourth\n")["text"]) == ["first; second", "third; fourth"]


def test_the_files_of_a_dataset_may_be_saved_differently(caplog):
    caplog.set_level(logging.INFO, "labrig")
    assert tokenized(load("Shop;\ntext;label\nTRUE;2,5\n", CLEAN.replace("text", "Text"))) == [
        ("TRUE", 2.5),
        *ROWS,
    ]
    assert '`sep: ";"`, `skiprows: 1`, `decimal: ","` by default' in caplog.text


def test_a_long_file_is_judged_by_its_beginning_and_read_whole(monkeypatch):
    monkeypatch.setattr(hub_loading, "MAX_SMALL_BYTES", 1)
    monkeypatch.setattr(hub_loading, "INSPECTED_CHARACTERS", 40)
    rows = 'NA;1.5\n"a;\nlong text";2\n' * 5
    expected = [("NA", 1.5), ("a;\nlong text", 2)] * 5
    assert tokenized(load(f"text;label\n{rows}")) == expected
    assert tokenized(load(f"Shop;\ntext;label\n{rows}")) == expected
    with pytest.raises(labrig.InputError, match=r"rows0\.csv:17: the row has 3 cells"):
        load(f"text;label\n{rows}a;b;3\n")


@pytest.mark.parametrize(
    ("content", "path", "names", "rows"),
    [
        ("text,label\n007,None\n1e5,1\n", "csv", ["1", "None"], [("007", 1), ("1e5", 0)]),
        ("text,label\nTRUE,1.10\nfalse,1.1\n", "csv", ["1.1", "1.10"], [("TRUE", 1), ("false", 0)]),
        ("text,label\nnull, Fair \nNone,GOOD\n", "csv", ["fair", "good"], [("null", 0), ("None", 1)]),
        ('{"text": "2024-01-31", "label": true}', "json", ["false", "true"], [("2024-01-31", 1)]),
        ('{"text": 1.50, "label": 7}\n{"text": "x", "label": 7}', "json", ["7"], [("1.50", 0), ("x", 0)]),
        ('{"text": "é", "label": "2"}\r\n'.encode("utf-16"), "json", None, [("é", 2)]),
    ],
)
def test_texts_and_labels_that_look_like_other_values_stay_as_typed(content, path, names, rows):
    assert tokenized(load(content, path=path), label_names=names) == rows


@pytest.mark.parametrize(
    ("content", "message", "options", "row"),
    [
        ("text;label\na;1.250\n", "1.250 may have .* `decimal`", {"decimal": ","}, ("a", 1250)),
        ('text\tlabel\n"A" grade\t1\n', r"\.csv:2: .*`quoting: 3`", {"quoting": 3}, ('"A" grade', 1)),
        ("text,label\né,1\n".encode("cp1252"), "`encoding`", {"encoding": "cp1252"}, ("é", 1)),
        ("A,,B\ntext,by,label\na,me,1\n", "`skiprows`", {"skiprows": 1}, ("a", 1)),
    ],
)
def test_an_unclear_table_names_the_key_that_settles_it(content, message, options, row):
    with pytest.raises(labrig.InputError, match=message):
        tokenized(load(content))
    assert tokenized(load(content, **options)) == [row]


@pytest.mark.parametrize(
    ("contents", "path", "message"),
    [
        ([""], "csv", r"rows0\.csv has no rows"),
        (["text,label\n,\n"], "csv", "has only a header"),
        (["text,label\ngood, cheap,1\nbad,0\n"], "csv", r"rows0\.csv:2: the row has 3 cells"),
        (["label,text\n1,Hello\n0,Yours,\n"], "csv", r"rows0\.csv:3: .*in quotes"),
        (["text\nHello, you\nBye, all\n"], "csv", r"rows0\.csv:2: .*in quotes"),
        (["text,label\na,1\nb,about 2\n"], "csv", "row 2 .*'about 2'"),
        ([CLEAN, "a,b\n1,2\n"], "csv", r"rows1\.csv has the columns a, b"),
        ([""], "json", r"rows0\.json has no rows"),
        (['{"text": "a"}\n{"text": "b"\n{"text": "c"}\n'], "json", r"rows0\.json:2: not valid JSON"),
    ],
)
def test_a_malformed_file_is_refused_with_its_place(contents, path, message):
    with pytest.raises(labrig.InputError, match=message):
        tokenized(load(*contents, path=path))


def test_a_stream_with_a_bad_line_is_refused_before_it_is_read():
    with pytest.raises(labrig.InputError, match=r"rows1\.json:2: not valid JSON"):
        load('{"text": "a"}', '{"text": "b"}\n{"text": c}', path="json", streaming=True)


def test_what_the_library_reads_alone_names_the_key_that_it_needs():
    Path("rows.csv.gz").write_bytes(gzip.compress(b"text;label\na;None\n"))
    with pytest.raises(labrig.InputError, match="';' as `sep`"):
        tokenized(load(data_files="rows.csv.gz"))
    with pytest.raises(labrig.InputError, match="`keep_default_na: false`"):
        tokenized(load(data_files="rows.csv.gz", sep=";", keep_default_na=True), label_names=["None"])
    assert tokenized(load(data_files="rows.csv.gz", sep=";"), label_names=["None"]) == [("a", 0)]


@pytest.mark.parametrize("streaming", [False, True])
def test_what_the_library_reads_alone_keeps_its_texts(streaming):
    content = "NA,1.5\ngood,NA\n,3\n"
    Path("folder").mkdir()
    Path("folder/train.csv").write_text(f"text,label\n{content}")
    Path("rows.csv.gz").write_bytes(gzip.compress(f"text,label\n{content}".encode()))
    for dataset in (
        load(data_files="rows.csv.gz", streaming=streaming),
        load(path="folder", data_files=None, streaming=streaming),
        load(content, column_names=["text", "label"], streaming=streaming),
        load(content, header=None, streaming=streaming),
    ):
        assert [tuple(row.values()) for row in dataset] == [("NA", 1.5), ("good", None), (None, 3)]


def test_an_experiment_file_reads_its_table_in_this_way():
    Path("rows.csv").write_text("x;y\nNA;0,5\n")
    dataset = "{class: datasets.load_dataset, path: csv, data_files: rows.csv, split: train}"
    file = variant(f"train: {{data_loader: {{dataset: {dataset}}}}}")
    config = ExperimentConfig(file)
    rows = config.construction.build(config.settings.train.data_loader.dataset)
    assert rows.to_list() == [{"x": "NA", "y": 0.5}]
