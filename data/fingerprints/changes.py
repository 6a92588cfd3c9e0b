"""Saying in words how a dataset has changed since an earlier fingerprint."""

import numpy as np

from data.fingerprints.files import common_folder
from data.fingerprints.fingerprint import Fingerprint

NAMED_FILES = 3


def describe_change(earlier: Fingerprint, present: Fingerprint) -> str | None:
    """Describe how a dataset has changed between two fingerprints, as in "changed file: dev.csv".

    Return None if the data is the same, or if either fingerprint is unknown.
    """
    if None in (earlier.digest, present.digest) or earlier.digest == present.digest:
        return None
    return "; ".join([*sample_changes(earlier, present), *file_changes(earlier, present)]) or (
        "its contents changed"
    )


def sample_changes(earlier: Fingerprint, present: Fingerprint) -> list[str]:
    """Return phrases that say how a dataset's length changed, and how many samples are new or changed.

    A phrase is left out if there is no such change, or if the fingerprints cannot show it.
    """
    phrases = []
    if earlier.samples != present.samples and None not in (earlier.samples, present.samples):
        phrases.append(f"it has {present.samples:,} samples and had {earlier.samples:,}")
    if earlier.rows is not None and present.rows is not None:
        new_count = np.count_nonzero(~np.isin(present.rows, earlier.rows))
        if new_count:
            verb = "is" if new_count == 1 else "are"
            phrases.append(f"{new_count:,} of {present.samples:,} samples {verb} new or changed")
    return phrases


def file_changes(earlier: Fingerprint, present: Fingerprint) -> list[str]:
    """Return up to three phrases, which name the data files that were changed, added and removed."""
    if earlier.file_limit != present.file_limit and (earlier.is_partial or present.is_partial):
        return []  # The hashes of large files differ if different amounts of them were read.
    before, after = relative_keys(earlier), relative_keys(present)
    hashes_before, hashes_after = set(before.values()), set(after.values())
    names_by_kind = {
        "changed": [name for name in after if name in before and after[name] != before[name]],
        "new": [name for name in after if name not in before],
        "missing": [name for name in before if name not in after],
    }
    if not before.keys() & after.keys():  # No path is in both, so the files are matched by their hashes.
        names_by_kind["new"] = [name for name in after if after[name] not in hashes_before]
        names_by_kind["missing"] = [name for name in before if before[name] not in hashes_after]
    phrases = []
    for kind, names in names_by_kind.items():
        if len(names) == 1:
            phrases.append(f"{kind} file: {names[0]}")
        elif names:
            more = ", …" if len(names) > NAMED_FILES else ""
            phrases.append(f"{len(names):,} {kind} files: {', '.join(sorted(names)[:NAMED_FILES])}{more}")
    return phrases


def relative_keys(fingerprint: Fingerprint) -> dict[str, int]:
    """Return the hash of each data file, by its path relative to the files' common folder.

    Those paths stay the same if the whole dataset is moved.
    """
    start = len(common_folder(fingerprint.files))
    return {path[start:]: key for path, key in fingerprint.files.items()}
