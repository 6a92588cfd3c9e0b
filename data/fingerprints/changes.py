"""Saying in words how a dataset has changed since an earlier fingerprint."""

import numpy as np

from data.fingerprints.files import common_folder
from data.fingerprints.fingerprint import Fingerprint

NAMED_FILES = 3


def describe_change(earlier: Fingerprint, present: Fingerprint) -> str | None:
    """Return what differs, such as "2 of 100 samples changed; changed file: dev.csv".

    Return None if the data is the same, or if either fingerprint is unknown.
    """
    if None in (earlier.digest, present.digest) or earlier.digest == present.digest:
        return None
    return "; ".join([*sample_changes(earlier, present), *file_changes(earlier, present)]) or (
        "its contents changed"
    )


def sample_changes(earlier: Fingerprint, present: Fingerprint) -> list[str]:
    """Return a phrase about the samples that were added, removed or changed, or none if that is unknown."""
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
    """Return a phrase each for the files that were changed, added and removed."""
    if earlier.file_limit != present.file_limit and (earlier.is_partial or present.is_partial):
        return []  # The keys of large files differ if different amounts of them were read.
    before, after = relative_keys(earlier), relative_keys(present)
    keys_before, keys_after = set(before.values()), set(after.values())
    names_by_kind = {
        "changed": [name for name in after if name in before and after[name] != before[name]],
        "new": [name for name in after if name not in before],
        "missing": [name for name in before if name not in after],
    }
    if not before.keys() & after.keys():  # The common folder has changed, so only the contents tell.
        names_by_kind["new"] = [name for name in after if after[name] not in keys_before]
        names_by_kind["missing"] = [name for name in before if before[name] not in keys_after]
    phrases = []
    for kind, names in names_by_kind.items():
        if len(names) == 1:
            phrases.append(f"{kind} file: {names[0]}")
        elif names:
            more = ", …" if len(names) > NAMED_FILES else ""
            phrases.append(f"{len(names):,} {kind} files: {', '.join(sorted(names)[:NAMED_FILES])}{more}")
    return phrases


def relative_keys(fingerprint: Fingerprint) -> dict[str, int]:
    """Return the key of each file by its path below the folder of all the files, which survives a move."""
    start = len(common_folder(fingerprint.files))
    return {path[start:]: key for path, key in fingerprint.files.items()}
