"""Loading some samples of a user's dataset in a dry run, to hash them and see which files they come from.

The dry run is in a forked process, so it leaves the dataset's caches, counters and random generators
unchanged, in memory and on disk.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image

from concern.code_origin import is_user_file
from concern.forked import CAN_FORK, run_in_fork
from concern.nested import leaves
from concern.seeding import generator, seed_globals
from data.drawing import draw_function
from data.fingerprints.columns import ColumnReader
from data.fingerprints.files import DataFiles
from data.fingerprints.keys import key_of, spread
from data.loading.contents import iterators_in
from data.loading.fetcher import EpochSetter

MAX_BYTES = 16 << 20  # No more samples are loaded once they add up to this, and there are MIN_SAMPLES.
MIN_SAMPLES = 4
REPEATED_SAMPLES = 48  # This many samples are loaded twice, to find the values that are random.
MAX_SECONDS = 5
SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/dev/")
CODE_SUFFIXES = (".py", ".pyc", ".so")


@dataclass
class Probe:
    """The result of a dry run that loaded some samples of a dataset, for its fingerprint.

    Attributes:
        keys: For each loaded index, a hash of those values of the sample that are not random.
        opened: For each loaded index, the files that Python opened to read.
        has_random_values: Whether some value of a sample differed between two loads.
        has_failed: Whether loading took too long, raised an error or would have written something. It may
            succeed in a later run, for example once the dataset's cache is filled.
    """

    keys: dict[int, int] = field(default_factory=dict)
    opened: dict[int, list[str]] = field(default_factory=dict)
    has_random_values: bool = False
    has_failed: bool = False


def probe_samples(dataset: Any, count: int) -> Probe:
    """Load and hash up to `count` samples of a map-style dataset, in a forked process.

    The result is empty if that is not possible.
    """
    if not CAN_FORK or iterators_in(dataset):  # Samples that come from an iterator have no fixed index.
        return Probe()
    probe = run_in_fork(partial(load_samples, dataset, count), MAX_SECONDS, isolated=True)
    return probe or Probe(has_failed=True)


def load_samples(dataset: Any, count: int) -> Probe:
    """Load and hash up to `count` samples, and record which files are opened for each.

    The first samples are loaded twice with different seeds, to find the random values and leave them out of
    the hashes. This must run in a throwaway process, since an audit hook cannot be removed.
    """
    opened: list[str] = []

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        """Note each file that is opened. Python calls this for every audit event."""
        if event == "open" and not isinstance(arguments[0], int):
            opened.append(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100

    EpochSetter(dataset, (0, "fingerprint")).set(0)
    sys.addaudithook(watch)
    draw, reader = draw_function(dataset), ColumnReader(DataFiles())

    def load(index: int, attempt: int) -> tuple[dict[str, int], int]:
        """Load a sample, and return the hash of each of its values by name, and its size in bytes.

        `attempt` varies the random seed.
        """
        seed_globals("fingerprint", attempt, index)
        sample = draw(index, generator("fingerprint", attempt, index))
        keys = {name: key_of(reader.plain(value, [])) for name, value in fields_of(sample).items()}
        return keys, sum(size_of(value) for _, value in leaves(sample))

    probe = Probe()
    samples: dict[int, dict[str, int]] = {}
    random_fields: set[str] = set()
    total_bytes = 0
    for index in indices_to_load(len(dataset), count):
        opened.clear()
        samples[index], size = load(index, attempt=0)
        probe.opened[index] = list(filter(is_data_file, opened))
        if len(samples) <= REPEATED_SAMPLES:
            random_fields |= {name for name, _ in samples[index].items() ^ load(index, attempt=1)[0].items()}
        total_bytes += size
        if total_bytes > MAX_BYTES and len(samples) >= MIN_SAMPLES:
            break
    probe.has_random_values = bool(random_fields)
    for index, keys in samples.items():
        probe.keys[index] = key_of(sorted(item for item in keys.items() if item[0] not in random_fields))
    return probe


def indices_to_load(size: int, count: int) -> list[int]:
    """Choose up to `count` indices in `range(size)` to load for a dataset's fingerprint.

    They alternate between 0, 1, 2… and shuffled, evenly spaced indices. The low indices are there since two
    datasets of different lengths may well begin alike. The shuffle covers the whole dataset even if loading
    stops early.
    """
    spaced = generator("fingerprint").permutation(spread(size, count)).tolist()
    return list(dict.fromkeys(chain.from_iterable(enumerate(spaced))))[:count]


def fields_of(sample: Any) -> dict[str, Any]:
    """Return a sample's values by name: a dict's keys, a tuple's positions, or "0" for anything else."""
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    return {
        str(place): value for place, value in enumerate(sample if isinstance(sample, tuple) else [sample])
    }


def size_of(value: Any) -> int:
    """Return about how many bytes one value of a sample has."""
    if isinstance(value, Image.Image):
        return 3 * value.width * value.height
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def is_data_file(path: str) -> bool:
    """Return whether a file exists, and is neither code nor a part of a library or of the system."""
    is_system_file = path.startswith(SYSTEM_FOLDERS) and not path.startswith("/dev/shm/")
    return (
        not (is_system_file or path.endswith(CODE_SUFFIXES)) and is_user_file(path) and Path(path).is_file()
    )
