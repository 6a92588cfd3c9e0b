"""Finding the installed distributions that modules come from."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from concern.code_origin import is_labrig_file
from concern.config.modules import find_module, location_of


def library_versions(modules: Iterable[str]) -> dict[str, str]:
    """Return `{distribution's name: version}` for the distributions that provide these top-level modules."""
    return dict(sorted(filter(None, map(distribution_of, set(modules)))))


@cache
def distribution_of(module: str) -> tuple[str, str] | None:
    """Return the name and the version of the distribution that installed a top-level module, or None.

    The result is None for the standard library and for labrig. It is cached because a process goes on using
    the version that it imported, even if another is installed meanwhile.
    """
    location = None if module in sys.stdlib_module_names else location_of(find_module(module))
    if location is None or is_labrig_file(str(location)):
        return None
    with suppress(metadata.PackageNotFoundError):
        return module, metadata.version(module)
    return distribution_with_file(location)


def distribution_with_file(location: Path) -> tuple[str, str] | None:
    """Return the name and the version of the distribution that lists a module's file or folder, or None.

    This finds `pillow` for `PIL`, and is many times faster than `importlib.metadata.packages_distributions`.
    """
    entry = f"\n{location.name}{'/' if location.is_dir() else ','}"
    for distribution in metadata.distributions(path=[str(location.parent)]):
        if entry in f"\n{distribution.read_text('RECORD')}":
            return distribution.name, distribution.version
    return None
