"""Replacing, copying and removing checkpoints, each of which is a file or, if it is sharded, a folder.

A kill at any moment leaves a whole checkpoint under each name, or one that `put_back_displaced` restores.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from concern.files import PARTIAL_SUFFIX, atomically, sync_folder
from experiment.run.folder import INDEX

DISPLACED = ".displaced"


def staging_place(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def commit_folder(staged: Path, path: Path) -> None:
    """No rename replaces a folder. So the new shards join the old ones, and then the index is replaced."""
    if not path.is_dir():
        move_checkpoint(staged, path)
        return
    old = [one for one in path.iterdir() if one.name.startswith("shards_")]
    for shards in staged.glob("shards_*"):
        shards.rename(path / shards.name)
    sync_folder(path)
    (staged / INDEX).replace(path / INDEX)
    sync_folder(path)
    for unused in (*old, staged):
        shutil.rmtree(unused)


def move_checkpoint(source: Path, path: Path) -> None:
    """It replaces whatever has that name."""
    displaced = path.with_name(path.name + DISPLACED)
    if path.exists() and (source.is_dir() or path.is_dir()):
        remove_checkpoint(displaced)
        path.rename(displaced)
    source.replace(path)
    sync_folder(path.parent)
    remove_checkpoint(displaced)


def put_back_displaced(folder: Path) -> None:
    """After a kill between the two renames of `move_checkpoint`."""
    for displaced in folder.glob(f"*{DISPLACED}"):
        if displaced.with_suffix("").exists():
            remove_checkpoint(displaced)
        else:
            displaced.rename(displaced.with_suffix(""))


def copy_checkpoint(source: Path, path: Path) -> None:
    if source.is_dir():
        commit_folder(shutil.copytree(source, staging_place(path)), path)
        return
    with atomically(path) as copy, source.open("rb") as original:
        shutil.copyfileobj(original, copy)


def remove_checkpoint(path: Path) -> None:
    if not path.is_dir() or path.is_symlink():
        with suppress(FileNotFoundError):
            path.unlink()
    elif path.name.endswith(PARTIAL_SUFFIX):
        shutil.rmtree(path)
    else:  # half of a folder must not keep a checkpoint's name
        remove_checkpoint(staging_place(path))
        shutil.rmtree(path.rename(staging_place(path)))
