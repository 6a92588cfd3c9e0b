"""Inferring all the files that a dataset reads, from the files that it opened to load a few samples."""

import os
from collections import defaultdict
from pathlib import Path

from data.fingerprints.files import common_folder, files_below


def files_like_opened(opened: dict[int, list[str]], samples: int, listed: list[str]) -> list[str]:
    """Estimate which files a dataset reads, given the files that it opened to load a few samples.

    The result has the opened files, and all files with the same suffix below their common folder. That folder
    is not searched if every sample opened the same files, or if it lies above the working folder.

    Args:
        opened: For each loaded sample's index, the files that were opened to load it.
        samples: The number of samples in the dataset.
        listed: The files that the dataset lists for its samples, which are not returned. If the opened files
            are named after those, as a label file is after its image, then files with other names are left
            out.
    """
    paths = set().union(*opened.values()) - set(listed)
    if len(opened) == samples:
        return sorted(paths)
    paths_by_suffix = defaultdict(set)
    for path in paths:
        paths_by_suffix[Path(path).suffix].add(path)
    listed_stems = set(map(stem_of, listed)) if paths else set()
    for suffix, examples in paths_by_suffix.items():
        is_shared_by_samples = all(examples <= set(sample_paths) for sample_paths in opened.values())
        folder = common_folder(examples)
        if is_shared_by_samples or Path.cwd().parent.is_relative_to(folder):
            continue
        similar = [path for path in files_below(folder) if os.path.splitext(path)[1] == suffix]  # noqa: PTH122
        if set(map(stem_of, examples)) <= listed_stems:
            similar = [path for path in similar if stem_of(path) in listed_stems]
        paths.update(similar)
    return sorted(paths - set(listed))


def stem_of(path: str) -> str:
    """Return a file's name up to its first dot."""
    return path.rpartition(os.sep)[2].partition(".")[0]
