"""Replacing, copying and removing checkpoints, each of which is a file or, if it is sharded, a folder.

If the process is killed at any moment, each name still has a complete checkpoint, or `put_back_displaced`
can restore it.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from concern.files import PARTIAL_SUFFIX, atomically, reporting_write_errors, sync_folder
from concern.folders import files_in
from experiment.run.folder import INDEX

DISPLACED = ".displaced"


def staging_place(path: Path) -> Path:
    """Return the hidden temporary path at which a checkpoint is written before it is renamed to `path`."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def commit_folder(staged: Path, path: Path) -> None:
    """Move the finished sharded checkpoint `staged` to `path`, replacing any checkpoint there.

    A rename cannot replace a folder atomically. So the new shards are moved in next to the old ones, then the
    index file, which names the shards, is replaced, and only then are the old shards removed.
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
        # On NFS, a file that a reader has open keeps its folder. The next save then removes that folder.
        shutil.rmtree(folder, ignore_errors=True)


def move_checkpoint(source: Path, path: Path) -> None:
    """Rename the checkpoint `source` to `path`, replacing any checkpoint there.

    If either is a folder, a single rename cannot do that, so the old checkpoint is first renamed to
    `<name>.displaced`.
    """
    displaced = path.with_name(path.name + DISPLACED)
    if path.exists() and (source.is_dir() or path.is_dir()):
        remove_checkpoint(displaced)
        path.rename(displaced)
    source.replace(path)
    sync_folder(path.parent)
    remove_checkpoint(displaced)


def put_back_displaced(folder: Path) -> None:
    """Recover the checkpoints in `folder` after a process was killed during `move_checkpoint`.

    An old checkpoint that was left as `<name>.displaced` gets its name back. If the new checkpoint already
    has that name, the old one is removed instead.
    """
    for displaced in folder.glob(f"*{DISPLACED}"):
        if displaced.with_suffix("").exists():
            remove_checkpoint(displaced)
        else:
            displaced.rename(displaced.with_suffix(""))


def copy_checkpoint(source: Path, path: Path) -> None:
    """Copy the checkpoint `source` to `path`, so that an incomplete copy never appears at `path`."""
    if source.is_dir():
        staged = staging_place(path)
        with reporting_write_errors(path):
            try:
                for name in files_in(source):
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source / name, staged / name)
                commit_folder(staged, path)
            finally:
                remove_checkpoint(staged)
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
