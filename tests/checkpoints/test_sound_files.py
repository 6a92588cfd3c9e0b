"""A sound file is never called damaged: one of another kind, or a checkpoint that a run replaces."""

import errno
import gzip
import os
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.numpy import save

from concern import state_dicts
from concern.errors import InputError, RunError
from concern.shards import place_like
from experiment.checkpoints import shard_reader
from experiment.checkpoints.file import newest_first, read_checkpoint
from experiment.checkpoints.folders import commit_folder, remove_checkpoint
from experiment.inference.exported import ExportedFile
from tests.checkpoints.test_reading import STORED_SHARDS
from tests.support import checkpoint

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
GRAPH = '<ir_version: 8, opset_import: ["" : 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("run/model/final", "")


WRITERS = {
    "ONNX": lambda file: file.write(onnx.parser.parse_model(GRAPH).SerializeToString()),
    "torch.export": lambda file: torch.export.save(
        torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), file
    ),
    "TorchScript": lambda file: torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(2)), file),
    "git lfs pull": lambda file: file.write(POINTER),
    "NumPy arrays": lambda file: np.savez(file, weight=np.ones(2)),
    "NumPy array;": lambda file: np.save(file, np.ones(2)),
    "compressed": lambda file: file.write(gzip.compress(b"weights")),
    "zip archive": write_zip,
    "a pickle": lambda file: pickle.dump({"weight": [1.0]}, file, protocol=2),
    "whole, but cannot be loaded": lambda file: file.write(save({"w": np.ones(2)}).replace(b"F64", b"X64")),
    "text file": lambda file: file.write(b'{"weight_map": {}}'),
    "an image": lambda file: Image.new("L", (4, 4)).save(file, "png"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, kind):
    with (tmp_path / "final").open("wb") as file:
        WRITERS[kind](file)
    with pytest.raises(InputError, match=f"final is .*{kind}") as caught:
        read_checkpoint(tmp_path / "final")
    skipped = []
    newest_first(tmp_path, skipped)
    assert skipped == [str(caught.value)]


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors"])
def test_a_pointer_to_an_export_is_called_so(tmp_path, name):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        ExportedFile(tmp_path / name)


@pytest.mark.parametrize(("name", "kind"), [("config.json", "Hugging Face"), ("adapter_config.json", "peft")])
def test_a_folder_from_the_hub_is_called_so(tmp_path, name, kind):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{kind}.*from_pretrained"):
        read_checkpoint(tmp_path)


def test_a_file_that_the_system_cannot_read_is_not_skipped_as_damaged(tmp_path, monkeypatch):
    def fail(archive):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    torch.save({"weight": torch.ones(2)}, tmp_path / "best")
    monkeypatch.setattr(zipfile.ZipFile, "testzip", fail)
    with pytest.raises(InputError, match=r"cannot read .*best: Input/output error") as caught:
        read_checkpoint(tmp_path / "best")
    assert not isinstance(caught.value, state_dicts.InvalidCheckpoint)


def before_calls(monkeypatch, module, name, action, times=1):
    """Let `action` happen in the middle of a read, just before a function's first calls."""
    function, remaining = getattr(module, name), iter(range(times))

    def interrupted(*arguments, **keywords):
        if next(remaining, None) is not None:
            action()
        return function(*arguments, **keywords)

    monkeypatch.setattr(module, name, interrupted)


def test_a_file_that_is_replaced_between_its_index_and_its_tensors_is_read_again(tmp_path, monkeypatch):
    torch.save({"old": torch.zeros(9000)}, tmp_path / "best")
    torch.save({"new": torch.ones(2)}, tmp_path / "next")
    before_calls(
        monkeypatch, torch.UntypedStorage, "from_file", lambda: (tmp_path / "next").replace(tmp_path / "best")
    )
    assert read_checkpoint(tmp_path / "best", lazily=True)["model"]["new"].tolist() == [1, 1]


def test_a_file_that_is_pruned_while_it_is_read(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(2)}, tmp_path / "old")
    before_calls(monkeypatch, state_dicts, "has_valid_checksums", (tmp_path / "old").unlink)
    with pytest.raises(InputError, match="old was removed while it was read"):
        read_checkpoint(tmp_path / "old")


def save_again(path):
    """Replace a sharded checkpoint as a run does, by one that is a step further."""
    staged = shutil.copytree(path, path.with_name("staged"))
    index = checkpoint(staged / "checkpoint")
    index["progress"]["step"] += 1
    name = f"shards_{index['progress']['step']:012}"
    (staged / index["shards"]).rename(staged / name)
    torch.save(index | {"shards": name}, staged / "checkpoint")
    commit_folder(staged, path)


@pytest.mark.parametrize("moment", ["read_metadata", "read_chunk"])
def test_shards_that_are_replaced_or_pruned_while_they_are_read(tmp_path, monkeypatch, moment):
    best = shutil.copytree(STORED_SHARDS, tmp_path / "best")
    old = read_checkpoint(best)
    before_calls(monkeypatch, shard_reader, moment, lambda: save_again(best))
    assert read_checkpoint(best)["progress"]["step"] == old["progress"]["step"] + 1
    with pytest.raises(RunError, match="was replaced"):
        place_like(None, old["model"]["head.bias"])
    before_calls(monkeypatch, shard_reader, moment, lambda: remove_checkpoint(best))
    with pytest.raises(InputError, match="best was removed while it was read"):
        read_checkpoint(best)


def test_shards_that_are_replaced_faster_than_they_can_be_read(tmp_path, monkeypatch):
    best = shutil.copytree(STORED_SHARDS, tmp_path / "best")
    before_calls(monkeypatch, shard_reader, "read_metadata", lambda: save_again(best), times=99)
    with pytest.raises(RunError, match="best was replaced each time"):
        read_checkpoint(best)
