"""Files and folders are replaced whole or not at all."""

import errno
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import save_file

from concern import folders
from concern.errors import InputError, WriteError
from concern.files import atomically, write_text
from concern.folders import FILE_LIST, replacing_folder
from concern.imaging.pictures import PictureFolder
from experiment.inference.record_files import writing_records
from experiment.migrations.exports import is_from_unlisted_export
from labrig.cli import run


@contextmanager
def full_disk(size):
    """Let no file grow beyond `size` bytes in the block."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # An import would leave a truncated .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {name: (folder / name).read_text() for name in folders.files_in(folder) if FILE_LIST not in name}


def write_folder(path, **texts):
    with replacing_folder(path) as folder:
        for name, text in texts.items():
            (folder / name).write_text(text)


@pytest.fixture(params=["exchange", "two renames"])
def any_system(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(folders, "exchange", lambda *paths: False)


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    path = tmp_path / "out"
    with atomically(path) as slow:
        slow.write(b"slow " * 5000)
        write_text(path, "quick")
        assert path.read_text() == "quick"
        slow.write(b"end")
    assert contents(tmp_path) == {"out": "slow " * 5000 + "end"}


@pytest.mark.parametrize("size", [200, 200_000])
def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path, size):
    write_text(tmp_path / "out", "old")
    with pytest.raises(WriteError, match=r"could not write \S*out: File too large") as caught, full_disk(100):
        write_text(tmp_path / "out", "x" * size)
    assert contents(tmp_path) == {"out": "old"}
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.errno) == (str(caught.value), errno.EFBIG)


@pytest.mark.parametrize("writing", [atomically, replacing_folder])
def test_an_error_of_other_code_is_not_called_a_failed_write(tmp_path, writing):
    with pytest.raises(FileNotFoundError), writing(tmp_path / "out"):
        (tmp_path / "missing").read_text()
    assert not list(tmp_path.iterdir())


def test_a_private_file_with_the_longest_name_stays_private(tmp_path):
    path = tmp_path / ("n" * 255)
    path.touch(0o600)
    write_text(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_kill_keeps_the_old_outputs_and_the_next_write_tidies_up(tmp_path):
    write_text(tmp_path / "file", "old")
    write_folder(tmp_path / "folder", a="old")
    script = """if True:
        import os, pathlib
        from concern.files import atomically
        from concern.folders import replacing_folder
        with atomically(pathlib.Path("file")) as file, replacing_folder(pathlib.Path("folder")) as folder:
            file.write(b"x" * 100_000)
            (folder / "half").write_text("x")
            os.kill(os.getpid(), 9)
    """
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode
        == -signal.SIGKILL
    )
    assert ((tmp_path / "file").read_text(), contents(tmp_path / "folder")) == ("old", {"a": "old"})
    write_text(tmp_path / "file", "new")
    write_folder(tmp_path / "folder", b="new")
    assert contents(tmp_path) == {"file": "new", "folder/b": "new"}


def test_two_writers_of_one_folder_do_not_mix(tmp_path, any_system):
    with replacing_folder(tmp_path / "out") as slow:
        (slow / "a").write_text("slow")
        write_folder(tmp_path / "out", a="quick", b="quick")
    assert contents(tmp_path) == {"out/a": "slow"}
    assert os.listdir(tmp_path) == ["out"]  # noqa: PTH208


def test_a_linked_folder_stays_linked(tmp_path, any_system):
    write_folder(tmp_path / "real", a="old")
    (tmp_path / "link").symlink_to("real")
    write_folder(tmp_path / "link", b="new")
    assert contents(tmp_path / "real") == {"b": "new"}


def test_a_folder_with_a_file_of_the_user_is_not_replaced(tmp_path):
    path = tmp_path / "out"
    write_folder(path, a="old")
    with pytest.raises(InputError, match="such as `notes`"), replacing_folder(path):
        (path / "notes").write_text("written meanwhile")
    with pytest.raises(InputError, match="such as `notes`"), replacing_folder(path):
        pytest.fail("the refusal should come before the work")
    assert contents(tmp_path) == {"out/a": "old", "out/notes": "written meanwhile"}
    with replacing_folder(path, is_output=lambda file: file.name == "notes"):
        pass
    assert contents(tmp_path) == {"out.replaced-1/a": "old", "out.replaced-1/notes": "written meanwhile"}


def test_a_model_card_that_the_user_added_to_an_export_is_kept(tmp_path):
    path = tmp_path / "out"
    write_folder(path, **{"config.json": "{}", "model.safetensors": "weights"})
    (path / "README.md").write_text("my card")
    with (
        pytest.raises(InputError, match=r"such as `README\.md`"),
        replacing_folder(path, is_output=is_from_unlisted_export),
    ):
        pass
    assert (path / "README.md").read_text() == "my card"
    (path / FILE_LIST).unlink()  # Earlier releases wrote no list, and peft wrote a card.
    with replacing_folder(path, is_output=is_from_unlisted_export):
        pass
    assert contents(path) == {}
    assert (tmp_path / "out.replaced-1/README.md").read_text() == "my card"


def test_any_edited_file_of_an_output_is_kept(tmp_path, caplog):
    path = tmp_path / "out"
    write_folder(path, settings="first", weights="first")
    write_folder(path, settings="second", weights="second")
    (path / "settings").write_text("edited")
    write_folder(path, settings="second", weights="third")
    assert "such as `settings`" in caplog.text
    (path / FILE_LIST).write_text('["settings", "weights"]')  # This list has no checksums.
    write_folder(path, settings="second", weights="third")
    assert contents(tmp_path) == {
        "out/settings": "second",
        "out/weights": "third",
        "out.replaced-1/settings": "edited",
        "out.replaced-1/weights": "second",
    }


def test_an_export_keeps_a_saved_model_and_an_edited_card_under_another_name(tmp_path, caplog):
    def export():
        with replacing_folder(path, "--output", is_from_unlisted_export) as folder:
            (folder / "README.md").write_text("peft's card")

    path, saved_model = tmp_path / "out", {"config.json": "{}", "model.safetensors": "my weights"}
    path.mkdir()
    for name, text in saved_model.items():
        (path / name).write_text(text)
    export()
    export()  # An untouched export is not kept.
    (path / "README.md").write_text("my card")
    export()
    assert contents(tmp_path) == {
        "out/README.md": "peft's card",
        **{f"out.replaced-1/{name}": text for name, text in saved_model.items()},
        "out.replaced-2/README.md": "my card",
    }
    assert "out.replaced-2" in caplog.text


def test_a_full_disk_keeps_the_old_folder(tmp_path):
    write_folder(tmp_path / "out", a="old")
    refusal = pytest.raises(WriteError, match=r"could not write \S*out: File too large")
    with refusal, full_disk(100), replacing_folder(tmp_path / "out") as folder:
        save_file({"weight": np.zeros(1000)}, folder / "model.safetensors")
    assert contents(tmp_path) == {"out/a": "old"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(tmp_path / "pipe", "text")
        assert reader.read() == "text"


def test_predictions_keep_their_own_arrays(tmp_path, any_system):
    file = tmp_path / "p.jsonl"

    def values():
        records = map(json.loads, file.read_text().splitlines())
        return [(record["n"], np.load(tmp_path / record["x"]["npy"])[0]) for record in records]

    with writing_records(file) as slow:
        slow({"n": 1, "x": np.full(5000, 1)})
        with writing_records(file) as quick:
            for _ in range(3):
                quick({"n": 2, "x": np.full(5000, 2)})
        assert values() == [(2, 2)] * 3
    with pytest.raises(WriteError, match="File too large"), full_disk(1000), writing_records(file) as write:
        write({"n": 3, "x": np.full(5000, 3)})
    assert values() == [(1, 1)]
    assert folders.files_in(tmp_path) == ["p.jsonl", "p_arrays/0_x.npy"]
    with writing_records(file) as write:
        write({"n": 4})
    assert list(tmp_path.iterdir()) == [file]


def test_a_full_disk_leaves_no_half_picture(tmp_path):
    with pytest.raises(WriteError, match="File too large"), full_disk(20):
        PictureFolder(tmp_path).add({"picture": np.zeros((9, 9, 3), np.uint8)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["new .", "schema -o schema.json"])
def test_a_command_on_a_full_disk_leaves_nothing(tmp_path, monkeypatch, words):
    from labrig.commands.new import FILES, TEMPLATE

    monkeypatch.chdir(tmp_path)
    room = max((TEMPLATE / name).stat().st_size for name in FILES) - 1
    with pytest.raises(InputError, match="File too large"), full_disk(room):
        run(words.split(), None)
    assert not list(tmp_path.iterdir())


def test_a_result_that_is_redirected_to_a_full_disk_gets_a_message(tmp_path, monkeypatch):
    with Path(tmp_path, "out").open("w") as file:
        monkeypatch.setattr(sys, "stdout", file)
        refusal = pytest.raises(WriteError, match="standard output: File too large")
        with refusal, full_disk(5), writing_records(None) as write:
            write({"output": 1})
