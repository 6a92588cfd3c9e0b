"""`labrig report`: write report.html for runs, whether or not they have finished."""

from argparse import Namespace
from pathlib import Path

from concern.errors import InputError
from concern.files import display_path
from concern.stdio import print_result
from experiment.reporting.page import write_report
from experiment.reporting.runs import find_runs
from experiment.run.console import console


def run(arguments: Namespace) -> int:
    """Write the report of each run under the path that the command names, and print each file's path."""
    runs = find_runs(Path(arguments.run).expanduser())
    if arguments.output and len(runs) > 1:
        raise InputError(
            f"--output takes one page, but there are {len(runs)} runs; name one, "
            f"such as {display_path(runs[-1])}"
        )
    for folder in runs:
        file = Path(arguments.output).expanduser() if arguments.output else folder / "report.html"
        try:
            with console("info"):
                print_result(display_path(write_report(folder, file)))
        except OSError as error:
            raise InputError(
                f"cannot write {file}: {error.strerror}; choose another file with --output"
            ) from None
    return 0
