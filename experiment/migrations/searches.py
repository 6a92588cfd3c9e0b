"""How earlier releases named the folders of searches."""

import re
from collections.abc import Mapping

# The digest in a folder's name left out these settings, including a `num_workers` of a user's class.
LEFT_OUT_OF_OLD_DIGEST = re.compile(r"(.*\.)?num_workers|train\.time_limit|(cmd|logger)\..*")


def settings_in_old_digest(settings: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the sorted (path, value) pairs that earlier releases hashed to name a search's folder.

    They are needed to find and continue a search that an earlier release started.
    """
    return sorted(
        (path, value) for path, value in settings.items() if not LEFT_OUT_OF_OLD_DIGEST.fullmatch(path)
    )
