from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from concern.errors import InputError
from concern.files import make_folder, shown
from concern.streams import tell
from experiment.reporting.comparison import Comparison
from experiment.reporting.comparison_page import write_comparison
from experiment.reporting.runs import find_runs
from experiment.run.console import console


def run(arguments: Namespace) -> int:
    show([run for word in arguments.runs for run in find_runs(Path(word).expanduser())], arguments)
    return 0


def show(runs: Iterable[Path], arguments: Namespace, page: Path | None = None) -> None:
    """Print the table, and write the page to `page` and wherever --html asks."""
    with console("info"):
        comparison = Comparison(runs)
    if arguments.json:
        print(comparison.as_json())
    elif arguments.csv:
        print(comparison.as_csv())
    else:
        print(comparison.as_text())
    if page:
        write_comparison(comparison, page, page.parent.name)
    if arguments.html:
        file = Path(arguments.html).expanduser()
        make_folder(file.parent, "--html")
        try:
            write_comparison(comparison, file, file.stem)
        except OSError as error:
            raise InputError(f"--html: cannot write {shown(file)}: {error.strerror}") from None
        tell(f"wrote {shown(file)}")
