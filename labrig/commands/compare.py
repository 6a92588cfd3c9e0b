"""`labrig compare`: show the scores of runs, together with the settings that differ."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from concern.errors import InputError
from concern.files import display_path, make_folder
from concern.stdio import print_message, print_result
from experiment.reporting.comparison import Comparison
from experiment.reporting.comparison_page import write_comparison
from experiment.reporting.runs import find_runs
from experiment.run.console import console


def run(arguments: Namespace) -> int:
    """Print a comparison of all runs under the paths that the command names."""
    folders = [folder for path in arguments.runs for folder in find_runs(Path(path).expanduser())]
    show_comparison(folders, arguments)
    return 0


def show_comparison(runs: Iterable[Path], arguments: Namespace, page: Path | None = None) -> None:
    """Print a comparison of these run folders: as a table, or as JSON or CSV with --json or --csv.

    The comparison is also written as HTML to the file `page`, if given, and to the file that --html names.
    """
    with console("info"):
        comparison = Comparison(runs)
    if arguments.json:
        print_result(comparison.as_json())
    elif arguments.csv:
        print_result(comparison.as_csv())
    else:
        print_result(comparison.as_text())
    if page:
        write_comparison(comparison, page, page.parent.name)
    if arguments.html:
        file = Path(arguments.html).expanduser()
        make_folder(file.parent, "--html")
        try:
            write_comparison(comparison, file, file.stem)
        except OSError as error:
            raise InputError(f"--html: cannot write {display_path(file)}: {error.strerror}") from None
        print_message(f"wrote {display_path(file)}")
