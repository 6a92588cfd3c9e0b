"""`labrig new`: write a small working experiment to start from."""

import shlex
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from concern.errors import InputError
from concern.files import atomically, make_folder

TEMPLATE = Path(__file__).resolve().parent.parent / "template"
FILES = ("experiment.yaml", "parts.py")


def run(arguments: Namespace) -> int:
    """Copy the template's experiment.yaml and parts.py into a folder, without overwriting any file."""
    folder = Path(arguments.folder).expanduser()
    if existing_files := [str(folder / name) for name in FILES if (folder / name).exists()]:
        raise InputError(f"this would overwrite {' and '.join(existing_files)}; choose another folder")
    make_folder(folder, "another DIR")
    try:
        with ExitStack() as new_files:  # Neither file appears until both are written.
            for name in FILES:
                file = new_files.enter_context(atomically(folder / name))
                file.write((TEMPLATE / name).read_bytes())
                file.flush()
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    print(f"Wrote {folder / FILES[0]} and {folder / FILES[1]}")
    print(f"Next, try: labrig train {shlex.quote(str(folder / FILES[0]))}")
    return 0
