"""Prepared chat data is kept, and is prepared again whenever anything that decides it has changed."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import datasets
import numpy as np
import pytest

from data.chat.datasets import Conversations, Preferences
from data.chat.preparing import Preparer
from tests.data.chat.support import FAMILIES, marked, new_tokenizer, save, tokenizer_of

ROW = {"prompt": "Q", "completion": "A", "chosen": "B", "rejected": "C"}


@pytest.fixture
def preparations(monkeypatch):
    """Returns how often any process has prepared data so far."""
    record, prepare = Path("preparations"), Preparer.prepare
    record.touch()

    def recording(self, rows):
        with record.open("a") as file:
            file.write(".")
        return prepare(self, rows)

    monkeypatch.setattr(Preparer, "prepare", recording)
    return lambda: len(record.read_text())


def build(source="train.jsonl"):
    return marked(Conversations(source, tokenizer_of()))


def in_processes(work, count):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_the_same_rows_are_prepared_once_whatever_their_name_and_packing(preparations):
    first = build(save([ROW]))
    tokenizer = new_tokenizer()
    tokenizer("an earlier use", truncation=True, max_length=3)
    assert marked(Conversations(save([ROW], "copy.jsonl"), tokenizer, pack=False)) == first
    assert preparations() == 1


def test_every_change_that_matters_is_prepared_anew(preparations):
    tokenizer = new_tokenizer()
    changes = [
        lambda: {},
        lambda: {"max_length": 100},
        lambda: {"template": False},
        lambda: {"template_args": {"enable_thinking": False}},
        lambda: {"encoding": "cp1252"},
        lambda: {"source": datasets.Dataset.from_list([ROW])},
        lambda: {"source": datasets.Dataset.from_list([ROW | {"prompt": "P"}])},
        lambda: setattr(tokenizer, "chat_template", FAMILIES["phi"][1]),
        lambda: setattr(tokenizer, "eos_token", "<|user|>"),
        lambda: setattr(tokenizer, "split_special_tokens", True),
        lambda: tokenizer.add_tokens(["new"]) and None,
    ]
    for count, change in enumerate(changes, 1):
        Conversations(**{"source": save([ROW]), "tokenizer": tokenizer} | (change() or {}))
        assert preparations() == count
    assert len(marked(Preferences("train.jsonl", tokenizer))) == 2


def test_an_edit_that_keeps_the_size_and_the_time_of_the_file_is_seen():
    build(save([ROW]))
    status = Path("train.jsonl").stat()
    os.utime(save([ROW | {"completion": "Z"}]), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "⟦Z" in build()[0]


def test_rows_that_are_edited_while_they_are_prepared_are_not_kept_for_the_earlier_file(monkeypatch):
    prepare = Preparer.prepare
    with monkeypatch.context() as patch:
        patch.setattr(Preparer, "prepare", lambda *both: save([ROW | {"completion": "Z"}]) and prepare(*both))
        assert "⟦Z" in build(save([ROW]))[0]
    assert "⟦A" in build(save([ROW]))[0]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "pickle"])
def test_a_damaged_file_is_replaced(damage, preparations):
    first = build(save([ROW]))
    (file,) = Path("cache").rglob("*.npz")
    content = file.read_bytes()
    if damage == "pickle":
        with np.load(file) as stored:
            arrays = dict(stored)
        np.savez(file, **arrays | {"ids": arrays["ids"].astype(object)})
    else:
        flipped = content[:200] + bytes([content[200] ^ 1]) + content[201:]
        file.write_bytes({"empty": b"", "cut": content[:-40], "flipped": flipped}[damage])
    assert (build(), build(), preparations()) == (first, first, 2)


def test_a_kill_while_writing_leaves_nothing_in_the_way():
    def killed():
        np.savez = lambda file, **_: (file.write(b"PK"), file.flush(), os.kill(os.getpid(), signal.SIGKILL))
        build()

    save([ROW])
    assert in_processes(killed, 1) == [-signal.SIGKILL]
    assert "⟦A" in build()[0]
    assert [file.name for file in Path("cache").glob("*/*/*")] == ["corpus.npz"]


def test_one_of_two_processes_prepares_while_the_other_waits(preparations, monkeypatch):
    prepare = Preparer.prepare
    monkeypatch.setattr(Preparer, "prepare", lambda *both: time.sleep(0.3) or prepare(*both))
    save([ROW])
    assert in_processes(build, 2) == [0, 0]
    assert preparations() == 1


def test_a_cache_that_cannot_be_written_costs_only_time(caplog):
    Path("cache").touch()
    assert "⟦A" in build(save([ROW]))[0]
    assert "will be prepared again next time" in caplog.text
