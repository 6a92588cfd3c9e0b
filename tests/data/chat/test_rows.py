"""Reading chat data as it is saved, refusing bad rows, and counting those that are cut or left out."""

import csv
import json
from pathlib import Path

import datasets
import pytest

from concern.errors import InputError
from data.chat import preparing, template
from data.chat.datasets import Conversations, Preferences
from tests.data.chat.support import (
    assistant,
    calling,
    learnt_parts,
    marked,
    save,
    seen,
    tokenizer_of,
    user,
)

PAIRS = [("Say 007", "007"), ('None, "or"\nwhat?', "NA"), ("Größe", "1.10"), ("When?", "2024-01-02")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHATS = [{"messages": [user(prompt), assistant(completion)]} for prompt, completion in PAIRS]
GOOD = {"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"}


def read(source, family="mistral", **arguments):
    return marked(Conversations(source, tokenizer_of(family), **arguments))


def as_table(rows, name, encoding="utf-8", **options):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(rows)
    return name


def as_text(text, name="train.jsonl", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def as_parquet(rows, name="train.parquet"):
    Path(name).parent.mkdir(exist_ok=True)
    datasets.Dataset.from_list(rows).to_parquet(name)
    return name


def as_saved_dataset(rows):
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("saved")
    return "saved"


SOURCES = {
    "prompts": lambda: save(ROWS),
    "messages": lambda: save(CHATS),
    "both": lambda: save([*ROWS[:2], *CHATS[2:]]),
    "sharegpt": lambda: save(
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS
    ),
    "parts": lambda: save(
        {"messages": [user([{"type": "text", "text": q}]), assistant(a)]} for q, a in PAIRS
    ),
    "messages as a text": lambda: save({"messages": json.dumps(row["messages"])} for row in CHATS),
    "list": lambda: as_text(json.dumps(CHATS, indent=2), "train.json"),
    "joined on windows": lambda: as_text("".join(f"\ufeff{json.dumps(row)}\r\n\r\n" for row in ROWS)),
    "utf-16": lambda: as_text("\n".join(map(json.dumps, ROWS)), encoding="utf-16"),
    "csv": lambda: as_table([("prompt", "completion"), *PAIRS], "train.csv"),
    "excel": lambda: as_table([("Prompt", "Completion "), *PAIRS], "train.csv", "utf-8-sig", delimiter=";"),
    "csv of messages": lambda: as_table(
        [["messages"], *([json.dumps(c["messages"])] for c in CHATS)], "m.csv"
    ),
    "parquet": lambda: as_parquet(CHATS),
    "hub layout": lambda: as_parquet(CHATS, "set/train.parquet").partition("/")[0],
    "saved dataset": lambda: as_saved_dataset(CHATS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "generator": lambda: iter(ROWS),
    "stream": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", SOURCES)
def test_each_way_to_save_the_rows_gives_the_same_tokens_and_fingerprint(form, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    dataset = Conversations(SOURCES[form](), tokenizer_of("mistral"))
    assert marked(dataset) == [f"<s>[INST] {question}[/INST]⟦ {answer}</s>⟧" for question, answer in PAIRS]
    without_template = Conversations(save(ROWS, "plain.jsonl"), tokenizer_of("none"))
    assert dataset.data_fingerprint().tolist() == without_template.data_fingerprint().tolist()


def test_a_call_in_parquet_does_not_get_the_arguments_of_other_calls_and_one_in_json_keeps_its_null():
    rows = [{"messages": [user("Q"), calling(arguments)]} for arguments in ({"a": 1}, {"b": "x"})]
    assert read(as_parquet(rows), "llama") == read(save(rows), "llama")
    assert '{"a": null}' in seen({"messages": [user("Q"), calling({"a": None})]}, "llama")[0]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"instruction": "Q", "output": "A"}, "the row has `instruction`, `output`, but it needs `messages`"),
        ({"prompt": "Q", "completion": None}, "the row has `prompt`, but it needs"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "for `Preferences`"),
        ({"completion": "A"}, "`prompt` is missing"),
        ({"prompt": "Q", "completion": 1.5}, "`completion` holds 1.5, which is no text"),
        ({"prompt": "Q", "completion": "A", "label": False}, "marks a bad completion"),
        ({"prompt": "Q", "completion": "\ud83d"}, "half of a character"),
        ({"messages": ["Q", "A"]}, "not valid JSON"),
        ({"messages": 3}, "`messages` must be a list"),
        ({"messages": [{"content": "Q"}]}, "the `role` of message 1 of `messages` is missing"),
        ({"messages": [user("Q"), {"role": "asistant", "content": "A"}]}, "did you mean `assistant`"),
        ({"messages": [user("Q"), assistant(None)]}, "the `content` of message 2 of `messages` is missing"),
        ({"messages": [user([{"type": "image"}]), assistant("A")]}, "only text can be learnt"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, "must be 0 or 1"),
        ({"messages": [user("Q"), calling("{'a': 1}")]}, "the `arguments` of look"),
        ("Q", "must be a JSON object"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(row, problem):
    with pytest.raises(InputError, match=f"train.jsonl has a bad row:\n  train.jsonl:3: .*{problem}"):
        read(as_text(f"{json.dumps(GOOD)}\n\n{json.dumps(row)}\n{json.dumps(GOOD)}"))


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "Q", "chosen": "A"}, "it needs `chosen` and `rejected`"),
        ({"chosen": "Yes", "rejected": "No"}, "has no `prompt`"),
        ({"chosen": [assistant("A")], "rejected": [assistant("B")]}, "must start with the same prompt"),
        ({"chosen": [user("P"), assistant("A")], "rejected": [user("Q"), assistant("B")]}, "the same prompt"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(row, problem):
    with pytest.raises(InputError, match=f"train.jsonl:2: .*{problem}"):
        Preferences(save([GOOD, row]), tokenizer_of())


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (lambda: save([{}, GOOD, {}]), r"2 bad rows:\n  train.jsonl:1: .*\n  train.jsonl:3: "),
        (
            lambda: as_text(f'{json.dumps(GOOD)}\n{{"text": "cut\n{json.dumps(GOOD)}'),
            "jsonl:2: not valid JSON",
        ),
        (lambda: as_text(json.dumps([GOOD, {}]), "a.json"), "a.json, row 2: "),
        (
            lambda: as_table([["messages"], ['[{"role":\n"user", "content": ""}]'], ["3"]], "a.csv"),
            "a.csv:4: ",
        ),
        (lambda: as_table([["messages"], [CHATS[0]["messages"]]], "a.csv"), "a.csv:2: .*`json.dumps`"),
        (lambda: as_parquet([{"text": "A"}, {"text": None}]), "train.parquet, row 2: "),
        (lambda: as_text("no table", "a.parquet"), "cannot read a.parquet as Parquet"),
        (lambda: as_text(""), "train.jsonl has nothing to learn: it has no rows"),
        (lambda: as_text("A", "a.xlsx"), "is no .jsonl"),
        (lambda: "absent.jsonl", "there is no file .*absent.jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(source, problem):
    with pytest.raises(InputError, match=problem):
        read(source())


def test_rows_that_are_cut_or_have_nothing_to_learn_are_counted_also_from_the_cache(caplog):
    rows = [
        {"prompt": "Q", "completion": "Abcdef"},  # This fits exactly.
        {"prompt": "Q", "completion": "Abcdefg"},
        {"messages": [user("Q"), assistant("A"), user("A long question"), assistant("B")]},
        {"prompt": "A long question", "completion": "A"},
        {"messages": [user("Q")]},
        {"prompt": "Q", "completion": " "},
        {"prompt": "", "completion": "A"},
    ]
    for _ in range(2):
        caplog.clear()
        # An answer that is cut gets no end token, which would teach the model to stop in mid-sentence.
        assert learnt_parts(read(save(rows), max_length=12)) == [[" Abcdef</s>"], [" Abcdefg"], [" A</s>"]]
        assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
            "2 of 7 rows are cut to `max_length`, 12 tokens; the first is train.jsonl:2",
            "1 of 7 rows is left out, with nothing to learn within `max_length`, 12 tokens; "
            "the first is train.jsonl:4",
            "3 of 7 rows are left out, with no answer to learn or a blank prompt; the first is train.jsonl:5",
        ]
    with pytest.raises(InputError, match=r"has nothing to learn: 4 of 7 rows are left out.*`max_length`"):
        read(save(rows), max_length=4)


def test_a_pair_whose_answers_do_not_differ_within_the_limit_is_left_out(caplog):
    rows = [GOOD, GOOD | {"rejected": "A"}, GOOD | {"chosen": "x" * 20 + "a", "rejected": "x" * 20 + "b"}]
    assert len(Preferences(save(rows), tokenizer_of("mistral"), max_length=12, pack=False)) == 1
    assert "with the same answer as chosen and as rejected; the first is train.jsonl:2" in caplog.text
    assert "nothing to learn within `max_length`, 12 tokens; the first is train.jsonl:3" in caplog.text


def test_a_long_text_is_divided_so_that_each_token_is_learnt_once():
    assert seen({"text": "bcdefghij"}, "llama", max_length=5) == ["<s>⟦bcde⟧", "e⟦fghi⟧", "i⟦j</s>⟧"]


def test_the_turns_beyond_the_limit_are_not_rendered(monkeypatch, caplog):
    renderings = []
    render = template.render
    monkeypatch.setattr(template, "render", lambda *a, **k: renderings.append(1) or render(*a, **k))
    seen({"messages": [user("Q"), assistant("A")] * 1000}, "mistral", max_length=32)
    assert len(renderings) < 30 and "1 of 1 rows is cut" in caplog.text


def test_preparing_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(preparing, "PROGRESS_SECONDS", 0)
    read(save(ROWS))
    assert "preparing train.jsonl: 3 of 4 rows" in caplog.text
