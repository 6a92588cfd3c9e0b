"""Making sets of strings list their members in the same order in every command.

Python draws that order anew for each process. Words or classes that the user's code numbers from a set would
otherwise have other numbers in each process of a run, in its resume, in its `eval` and in its export.
"""

import os
import sys
from pathlib import Path

# A sweep or a search starts these commands for its runs.
COMMANDS_WITH_USER_CODE = ("train", "eval", "predict", "export", "check", "find")


def restart_with_hash_seed(command: str) -> None:
    """Replace this process by the same one with `PYTHONHASHSEED=0`, if `command` runs the user's code.

    Python reads that variable only when it starts. A value that the user has set is kept. Windows cannot
    replace a process.
    """
    if command not in COMMANDS_WITH_USER_CODE or os.environ.get("PYTHONHASHSEED") or os.name != "posix":
        return
    if is_main_program():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})


def is_main_program() -> bool:
    """Return whether Python was started for this command, and not for a notebook or debugger that runs it."""
    # These are Python's own options, and then the script or `-m MODULE`.
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if words[-2:] == ["-m", "labrig"]:
        return True
    is_script = words[-1:] == sys.argv[:1] and Path(sys.argv[0]).is_file()
    return is_script and all(option.startswith("-") for option in words[:-1])
