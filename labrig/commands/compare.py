from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from experiment.reporting.comparison import Comparison
from experiment.reporting.runs import find_runs
from experiment.run.console import console


def run(arguments: Namespace) -> int:
    show([run for word in arguments.runs for run in find_runs(Path(word).expanduser())], arguments)
    return 0


def show(runs: Iterable[Path], arguments: Namespace) -> None:
    with console("info"):
        comparison = Comparison(runs)
    if arguments.json:
        print(comparison.as_json())
    elif arguments.csv:
        print(comparison.as_csv())
    else:
        print(comparison.as_text())
