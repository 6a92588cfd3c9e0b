"""How earlier releases named the folders of searches."""

import re
from collections.abc import Mapping

# The digest in a folder's name left these out, even a `num_workers` that was an argument of a user's class.
LEFT_OUT_OF_OLD_DIGEST = re.compile(r"(.*\.)?num_workers|train\.time_limit|(cmd|logger)\..*")


def settings_in_old_digest(settings: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return, sorted, the (path, value) settings that earlier releases put in the digest of a search."""
    return sorted(
        (path, value) for path, value in settings.items() if not LEFT_OUT_OF_OLD_DIGEST.fullmatch(path)
    )
