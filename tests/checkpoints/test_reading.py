"""Telling what a file holds, and telling a damaged file from one that another torch has written."""

import argparse
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from concern.errors import InputError
from concern.shards import place_like
from concern.state_dicts import HoldsObjects, InvalidCheckpoint
from experiment.checkpoints.file import read_checkpoint
from experiment.checkpoints.shard_metadata import metadata_checksum
from tests.support import ROOT, checkpoint, same

WEIGHTS = {"weight": torch.arange(4.0)}
OTHER_WEIGHTS = {"weight": torch.ones(4)}
SETTINGS = argparse.Namespace(rate=0.1)  # torch's safe loader refuses a file with this in it.
STORED_SHARDS = ROOT / "tests/stored/format_2/workspace/sharded/version_0/model/best"


@pytest.mark.parametrize(("save", "name"), [(save_file, "weights.bin"), (torch.save, "weights.safetensors")])
def test_a_files_content_says_how_it_is_read_and_its_name_does_not(tmp_path, save, name):
    save(WEIGHTS, tmp_path / name)
    assert same(read_checkpoint(tmp_path / name, lazily=True)["model"], WEIGHTS)


@pytest.mark.parametrize("number", [1, 7])
def test_another_programs_key_format_does_not_make_a_file_labrigs(tmp_path, number):
    torch.save({"format": number, "model": WEIGHTS, "progress": 0.5, "config": {}}, tmp_path / "theirs.pt")
    content = read_checkpoint(tmp_path / "theirs.pt")
    assert content["foreign"] and "progress" not in content and same(content["model"], WEIGHTS)


@pytest.mark.parametrize("settings", [None, SETTINGS], ids=["plain", "among objects"])
def test_weights_under_two_of_the_usual_keys_are_taken_only_if_they_agree(tmp_path, settings):
    path = tmp_path / "theirs.pt"
    torch.save({"state_dict": WEIGHTS, "net": {"weight": torch.arange(4.0)}, "settings": settings}, path)
    assert same(read_checkpoint(path)["model"], WEIGHTS)
    torch.save({"state_dict": WEIGHTS, "net": OTHER_WEIGHTS, "settings": settings}, path)
    with pytest.raises(InputError, match="different weights under `state_dict` and `net`"):
        read_checkpoint(path)


def test_objects_in_a_plain_pickle_are_told_from_damage(tmp_path):
    path = tmp_path / "theirs.pt"
    torch.save({"model": WEIGHTS, "settings": SETTINGS}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(HoldsObjects):
        read_checkpoint(path)
    path.write_text("<html>Not found</html>")
    with pytest.raises(InvalidCheckpoint, match="damaged or not a checkpoint"):
        read_checkpoint(path)


def test_a_kind_of_tensor_from_a_later_torch_is_not_called_damage(tmp_path):
    torch.save({"model": WEIGHTS, "settings": SETTINGS}, tmp_path / "today.pt")
    with (
        zipfile.ZipFile(tmp_path / "today.pt") as source,
        zipfile.ZipFile(tmp_path / "later.pt", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"FloatStorage", b"LaterStorage"))
    with pytest.raises(InputError, match=r"not known.*LaterStorage") as caught:
        read_checkpoint(tmp_path / "later.pt")
    assert not isinstance(caught.value, InvalidCheckpoint)


@pytest.fixture
def sharded(tmp_path):
    """A copy of a sharded checkpoint, which has no checksum of its metadata."""
    return shutil.copytree(STORED_SHARDS, tmp_path / "best")


def replace_in_metadata(folder, old_bytes, new_bytes):
    (file,) = folder.glob("shards_*/.metadata")
    assert old_bytes in file.read_bytes() and len(old_bytes) == len(new_bytes)
    file.write_bytes(file.read_bytes().replace(old_bytes, new_bytes))


def record_checksum(folder):
    """Make the checkpoint one of today's layout, as if its present metadata had been written with it."""
    index = checkpoint(folder / "checkpoint")
    checksum = metadata_checksum(folder / index["shards"])
    torch.save(index | {"layout": 3, "metadata_checksum": checksum}, folder / "checkpoint")


def weights_in(folder):
    return {name: place_like(None, value) for name, value in read_checkpoint(folder)["model"].items()}


def test_shards_are_read_as_torch_reads_them(sharded):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(next(sharded.glob("shards_*")), sharded.with_name("whole.pt"))
    expected = checkpoint(sharded.with_name("whole.pt"))
    weights = weights_in(sharded)
    assert len(expected) > 10
    assert all(
        torch.equal(weights[name], expected[f"model.{name}"]) for name in ("body.0.weight", "head.bias")
    )


def test_shards_open_whatever_private_names_the_writing_and_the_reading_torch_have(sharded, monkeypatch):
    import torch.distributed.checkpoint as dcp

    expected = weights_in(sharded)
    monkeypatch.delattr(dcp.filesystem, "_StorageInfo")
    monkeypatch.delattr(dcp.metadata, "_MEM_FORMAT_ENCODING")
    assert same(weights_in(sharded), expected)
    for name in (b"_StorageInfo", b"_MEM_FORMAT_ENCODING", b"_get_layout"):
        replace_in_metadata(sharded, name, b"X" + name[1:])
    assert same(weights_in(sharded), expected)


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "has_checksum"),
    [
        (b"relative_path", b"shard_file_id", False),
        (b"float32", b"float31", False),
        (b"relative_path", b"shard_file_id", True),
        (pickle.PROTO, b"{", True),
    ],
)
def test_metadata_of_a_changed_torch_is_not_called_damage(sharded, old_bytes, new_bytes, has_checksum):
    replace_in_metadata(sharded, old_bytes, new_bytes)
    if has_checksum:
        record_checksum(sharded)
    with pytest.raises(InputError, match="does not know the way in which torch wrote") as caught:
        read_checkpoint(sharded)
    assert not isinstance(caught.value, InvalidCheckpoint) and "damaged" not in str(caught.value)


def test_metadata_that_changed_after_it_was_written_is_damage(sharded):
    record_checksum(sharded)
    replace_in_metadata(sharded, b"float32", b"float16")
    with pytest.raises(InvalidCheckpoint, match="best is not whole"):
        read_checkpoint(sharded)


def test_metadata_cannot_run_code_nor_name_a_file_outside_its_folder(sharded, monkeypatch):
    class Exploit:
        def __reduce__(self):
            return Path.touch, (Path("exploited"),)

    monkeypatch.chdir(sharded.parent)
    replace_in_metadata(sharded, b"__1_0.distcp", b"../1_0distcp")
    with pytest.raises(InputError, match="outside its folder"):
        read_checkpoint(sharded)
    next(sharded.glob("shards_*/.metadata")).write_bytes(pickle.dumps(Exploit()))
    with pytest.raises(InvalidCheckpoint, match="best is not whole"):
        read_checkpoint(sharded)
    assert not Path("exploited").exists()
