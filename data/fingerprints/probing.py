"""Loading some samples of a user's dataset in a forked process, to see their values and their files.

The fork keeps the dataset's caches, counters and random generators as they are, in memory and on disk.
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
    """What loading some samples showed.

    Attributes:
        keys: For each loaded index, the key of the sample's values that are not random.
        opened: For each loaded index, the files that Python opened to read.
        has_random_values: Whether some value of a sample differed between two loads.
        has_failed: Whether loading took too long, raised an error or would have written something. Another
            start may fare otherwise, such as once a cache is filled.
    """

    keys: dict[int, int] = field(default_factory=dict)
    opened: dict[int, list[str]] = field(default_factory=dict)
    has_random_values: bool = False
    has_failed: bool = False


def probe_samples(dataset: Any, count: int) -> Probe:
    """Load up to `count` samples of a map-style dataset. The result is empty if that is not possible."""
    if not CAN_FORK or iterators_in(dataset):  # Samples that come from an iterator have no fixed index.
        return Probe()
    probe = run_in_fork(partial(load_samples, dataset, count), MAX_SECONDS, isolated=True)
    return probe or Probe(has_failed=True)


def load_samples(dataset: Any, count: int) -> Probe:
    """In the forked process: load samples, and watch which files that opens."""
    opened: list[str] = []

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        """Note each file that is opened. Python calls this for every audit event."""
        if event == "open" and not isinstance(arguments[0], int):
            opened.append(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100

    EpochSetter(dataset, (0, "fingerprint")).set(0)
    sys.addaudithook(watch)
    draw, reader = draw_function(dataset), ColumnReader(DataFiles())

    def load(index: int, attempt: int) -> tuple[dict[str, int], int]:
        """Return the key of each value in a sample, and the sample's size in bytes."""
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
    """Return up to `count` indices below `size`, of which any first few lie all over the dataset.

    Half of them are the first indices, since two datasets of different lengths may well begin alike.
    """
    spaced = generator("fingerprint").permutation(spread(size, count)).tolist()
    return list(dict.fromkeys(chain.from_iterable(enumerate(spaced))))[:count]


def fields_of(sample: Any) -> dict[str, Any]:
    """Return the values of a sample that is a dict or a tuple by name, or else the whole sample."""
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
