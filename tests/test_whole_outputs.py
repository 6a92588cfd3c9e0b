"""Files and folders are replaced whole or not at all."""

import errno
import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from concern import files
from concern.errors import InputError, WriteError
from concern.files import FILE_LIST, atomically, replacing_folder, write_text


@contextmanager
def full_disk(size):
    """Let no file grow beyond `size` bytes in the block."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {name: (folder / name).read_text() for name in files.files_in(folder) if FILE_LIST not in name}


def write_folder(path, **texts):
    with replacing_folder(path) as folder:
        for name, text in texts.items():
            (folder / name).write_text(text)


@pytest.fixture(params=["exchange", "two renames"])
def any_system(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(files, "exchange", lambda *paths: False)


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
        from concern.files import atomically, replacing_folder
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
    assert contents(tmp_path) == {}


def test_a_full_disk_keeps_the_old_folder(tmp_path):
    write_folder(tmp_path / "out", a="old")
    refusal = pytest.raises(WriteError, match=r"could not write \S*out: File too large")
    with refusal, full_disk(100), replacing_folder(tmp_path / "out") as folder:
        save_file({"weight": np.zeros(1000)}, folder / "model.safetensors")
    assert contents(tmp_path) == {"out/a": "old"}
