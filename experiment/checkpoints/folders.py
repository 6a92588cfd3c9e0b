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
    """Return the hidden path under which the checkpoint `path` is put together before it gets its name."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def commit_folder(staged: Path, path: Path) -> None:
    """Give the finished sharded checkpoint `staged` the name `path`, replacing any checkpoint there.

    No rename can replace a folder. So the new shards are moved in beside the old ones, then the index file
    that names them is replaced, and only then are the old shards removed.
    """
    if not path.is_dir():
        move_checkpoint(staged, path)
        return
    old_shard_folders = list(path.glob("shards_*"))
    for shard_folder in staged.glob("shards_*"):
        shard_folder.rename(path / shard_folder.name)
    sync_folder(path)
    (staged / INDEX).replace(path / INDEX)
    sync_folder(path)
    for folder in (*old_shard_folders, staged):
        shutil.rmtree(folder)


def move_checkpoint(source: Path, path: Path) -> None:
    """Rename the checkpoint `source` to `path`, replacing any checkpoint there.

    If either is a folder, one rename cannot do that, so the old checkpoint is first moved aside.
    """
    displaced = path.with_name(path.name + DISPLACED)
    if path.exists() and (source.is_dir() or path.is_dir()):
        remove_checkpoint(displaced)
        path.rename(displaced)
    source.replace(path)
    sync_folder(path.parent)
    remove_checkpoint(displaced)


def put_back_displaced(folder: Path) -> None:
    """Clean up after a kill during `move_checkpoint`, which may have moved an old checkpoint aside.

    The old checkpoint gets its name back, unless the new one has taken that name; then it is removed.
    """
    for displaced in folder.glob(f"*{DISPLACED}"):
        if displaced.with_suffix("").exists():
            remove_checkpoint(displaced)
        else:
            displaced.rename(displaced.with_suffix(""))


def copy_checkpoint(source: Path, path: Path) -> None:
    """Copy the checkpoint `source` to `path`, where it appears only when it is whole."""
    if source.is_dir():
        commit_folder(shutil.copytree(source, staging_place(path)), path)
        return
    with atomically(path) as copy, source.open("rb") as original:
        shutil.copyfileobj(original, copy)


def remove_checkpoint(path: Path) -> None:
    """Remove a checkpoint's file or folder, if there is one."""
    if not path.is_dir() or path.is_symlink():
        with suppress(FileNotFoundError):
            path.unlink()
    elif path.name.endswith(PARTIAL_SUFFIX):
        shutil.rmtree(path)
    else:  # The folder is renamed first, so that a kill cannot leave half of it under a checkpoint's name.
        remove_checkpoint(staging_place(path))
        shutil.rmtree(path.rename(staging_place(path)))
