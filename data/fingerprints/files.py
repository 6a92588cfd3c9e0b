"""Hashing a dataset's files, with a cache on disk so that unchanged files need not be read again."""

import hashlib
import logging
import os
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from concern.errors import InputError
from concern.files import atomically
from data.fingerprints.keys import key_of, row_keys

# Paths are strings in this file, since pathlib takes longer for each file than the `stat` call does.
# ruff: noqa: PTH109, PTH111, PTH116, PTH117, PTH118, PTH123

log = logging.getLogger("labrig")

READ_BUDGET = 2 << 30  # About this many bytes of one dataset's files are read at most.
SMALLEST_LIMIT = 4096  # The number of bytes to read per file is never set lower than this.
BLOCKS = 16  # A file that is not read whole is read in this many evenly spaced blocks.
CHUNK_BYTES = 1 << 20
FILES_PER_THREAD_JOB = 64
THREADS = 8
# Data below both of these sizes is read quickly enough without the cache.
FEW_FILES, FEW_BYTES = 256, 16 << 20
MANY_FILES, MANY_BYTES = 20_000, 512 << 20  # The log explains the wait if more than this must be read.
SPARE_CACHE_ENTRIES = 500_000
# A file that is written twice within one tick of the file system's clock keeps its timestamps. So a file's
# hash is cached only once the file has been unchanged for this long.
SETTLING_NANOSECONDS = 2 * 10**9


class DataFiles:
    """The files that a dataset uses. `find` collects them, and `read` then hashes them all together.

    Attributes:
        limit: The most bytes to read of one file. By default `read` chooses it, to stay within READ_BUDGET.
        stats: The `os.stat` result of each file that was found, by its absolute path.
        keys: The hash of each file that was read, by its absolute path.
    """

    def __init__(self, limit: int | None = None) -> None:
        """Start an empty collection of data files. At most `limit` bytes of each file will be hashed."""
        self.limit = limit
        self.stats: dict[str, os.stat_result] = {}
        self.keys: dict[str, int] = {}
        self.working_folder = os.getcwd()

    def find(self, name: str, folders: Iterable[str] = ()) -> str | None:
        """Look for the file `name` in `folders` and then in the working folder, and remember its `stat`.

        Return the file's absolute path, or None if there is no such file.
        """
        is_absolute = name.startswith(os.sep) or os.path.isabs(name)  # The first test is much quicker.
        for folder in (*folders, self.working_folder):
            path = name if is_absolute else f"{folder}{os.sep}{name}"
            if f"{os.sep}." in path:
                path = os.path.normpath(path)
            if path in self.stats:
                return path
            try:
                status = os.stat(path)
            except (OSError, ValueError):
                continue
            if stat.S_ISREG(status.st_mode):
                self.stats[path] = status
                return path
        return None

    def read(self, paths: Iterable[str]) -> None:
        """Hash these data files, and store the hashes in `self.keys`. The paths must come from `find`.

        Unless there is little to read, a cache on disk supplies the hashes of files that have not changed.
        """
        stats = {path: self.stats[path] for path in paths}
        if not stats:
            return
        sizes = np.array([status.st_size for status in stats.values()])
        self.limit = self.limit or limit_for(sizes)
        bytes_to_read = np.minimum(sizes, self.limit)
        if len(stats) < FEW_FILES and bytes_to_read.sum() < FEW_BYTES:
            self.keys.update({path: key_of_file(path, self.limit) for path in stats})
            return
        states = [(s.st_ino % (1 << 63), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats.values()]
        stat_hashes = row_keys(np.column_stack([np.array(states, np.int64), bytes_to_read]))
        # Some file systems have no inode numbers, so a file's id in the cache depends on its path too.
        path_hashes = [zlib.crc32(path.encode(errors="surrogatepass")) for path in stats]
        cache_ids = dict(zip(stats, (stat_hashes ^ np.array(path_hashes, np.uint64)).tolist(), strict=True))
        cache = KeyCache(common_folder(stats))
        unread = [path for path, cache_id in cache_ids.items() if cache_id not in cache.keys]
        if len(unread) > MANY_FILES or sum(min(stats[p].st_size, self.limit) for p in unread) > MANY_BYTES:
            log.info(f"reading {len(unread):,} data files for their fingerprint; later starts skip this")
        settled_before = time.time_ns() - SETTLING_NANOSECONDS
        new_hashes = dict(zip(unread, keys_of_files(unread, self.limit), strict=True))
        self.keys.update(
            {path: cache.keys.get(cache_id, 0) for path, cache_id in cache_ids.items()} | new_hashes
        )
        settled = [path for path in unread if stats[path].st_ctime_ns < settled_before]
        cache.add({cache_ids[path]: new_hashes[path] for path in settled}, room=len(stats))

    @property
    def is_partial(self) -> bool:
        """Whether some file was too large to be read whole."""
        return any(self.stats[path].st_size > (self.limit or 0) for path in self.keys)


class KeyCache:
    """A cache on disk of the hashes of one folder's files. Its index is a hash of a file's path and `stat`.

    It is kept in the user's cache folder, since data is often read-only. A cache that cannot be read or
    written only costs time.
    """

    def __init__(self, folder: str) -> None:
        """Load the cached hashes of the files below `folder`, or start empty if there are none."""
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.file = Path(root, "labrig", "files", f"{key_of(folder):016x}.npy")
        self.keys: dict[int, int] = {}
        with suppress(OSError, ValueError, EOFError, TypeError):
            entries, keys = np.load(self.file).tolist()
            self.keys = dict(zip(entries, keys, strict=True))

    def add(self, new_keys: dict[int, int], room: int) -> None:
        """Add file hashes to the cache, and save it to disk.

        `room` is the number of files in the dataset. If the cache has far more entries than that, the oldest
        are not saved.
        """
        if not new_keys:
            return
        self.keys |= new_keys
        table = np.array([list(self.keys), list(self.keys.values())], np.uint64)
        with suppress(OSError, InputError):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with atomically(self.file) as file:
                np.save(file, table[:, -(2 * room + SPARE_CACHE_ENTRIES) :])


def limit_for(sizes: np.ndarray) -> int:
    """Return the most bytes to hash per file, so that files of these sizes total about READ_BUDGET at most.

    Small files, such as label files, are thus read whole even in a dataset with terabytes of images.
    """
    limit = READ_BUDGET
    while limit > SMALLEST_LIMIT and np.minimum(sizes, limit).sum() > READ_BUDGET:
        limit //= 2
    return limit


def keys_of_files(paths: list[str], limit: int) -> list[int]:
    """Return the hash of each file's bytes, reading at most `limit` bytes per file.

    Several threads do the reading, which hides the latency of a network file system.
    """
    jobs = [paths[at : at + FILES_PER_THREAD_JOB] for at in range(0, len(paths), FILES_PER_THREAD_JOB)]
    hash_file = partial(key_of_file, limit=limit)
    with ThreadPoolExecutor(THREADS) as pool:
        return [key for keys in pool.map(lambda job: list(map(hash_file, job)), jobs) for key in keys]


def key_of_file(path: str, limit: int) -> int:
    """Return a 64-bit hash of a file's bytes, or 0 if the file cannot be read.

    If the file has more than `limit` bytes, only its size and `limit` bytes in evenly spaced blocks are
    hashed.
    """
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts, length = [0], size
            if size > limit:
                blocks = min(BLOCKS, max(limit // SMALLEST_LIMIT, 2))
                length = limit // blocks
                starts = [(size - length) * number // (blocks - 1) for number in range(blocks)]
                digest.update(str(size).encode())
            for start in starts:
                file.seek(start)
                left = length
                while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                    digest.update(chunk)
                    left -= len(chunk)
    except OSError:
        return 0
    return int.from_bytes(digest.digest()[:8], "little")


def common_folder(paths: Iterable[str]) -> str:
    """Return the deepest folder that holds all these files, with a separator at its end."""
    prefix = os.path.commonprefix(list(paths))  # noqa: RUF071 - `commonpath` is many times slower.
    return prefix[: prefix.rfind(os.sep) + 1]


def files_below(folder: str) -> Iterator[str]:
    """Yield the files at any depth in a folder, except hidden files, `__pycache__` and labrig's outputs.

    The outputs are run folders, and the files that a search or a sweep keeps two levels above its runs.
    """
    names_by_folder: dict[str, list[str]] = {}
    for parent, folders, names in os.walk(folder):
        if "run.json" in names and "config.yaml" in names:
            folders.clear()
            if (workspace := Path(parent).parent.parent) != Path(folder):
                names_by_folder.pop(str(workspace), None)
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        names_by_folder[parent] = names
    for parent, names in names_by_folder.items():
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))
