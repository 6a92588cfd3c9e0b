"""`labrig sweep`: train every combination of some settings' values, and compare the runs."""

from argparse import Namespace

from concern.stdio import print_message
from experiment.tuning.sweep import Sweep, check_sweep, find_outdated_runs
from labrig.commands.compare import show_comparison
from labrig.commands.tuning import TuningCommand


def run(arguments: Namespace) -> int:
    """Train each unfinished combination of the swept values, and compare the runs. Return 1 if any failed."""
    command = TuningCommand(arguments, "sweep")
    points = check_sweep(command.overrides, command.load_config)
    if arguments.print_config_only or arguments.origins:
        for point in points:
            config_text = command.load_config(point.overrides).yaml(arguments.origins)
            print(f"--- # {point.label}\n{config_text}", end="")
        return 0
    find_outdated_runs(points, command.load_config)
    unfinished_count = sum(point.status != "finished" for point in points)
    runner = command.create_job_runner(command.load_config(points[0].overrides), unfinished_count)
    sweep = Sweep(points)
    runner.run(sweep)
    if runner.stop_signal:
        print_message(
            f"\nThe sweep stopped at point {sweep.points_reached}. The same command goes on from there."
        )
        return 128 + runner.stop_signal
    if runs := [point.run for point in points if point.run]:
        print_message("")
        show_comparison(runs, arguments)
    unfinished_labels = [point.label for point in points if point.status != "finished"]
    if stopped_labels := [label for label in unfinished_labels if label not in sweep.failed_labels]:
        print_message(
            f"\nStopped before the end: {'; '.join(stopped_labels)}. The same command goes on with them."
        )
    if sweep.failed_labels:
        labels = "; ".join(sweep.failed_labels)
        print_message(f"\nerror: these points failed: {labels}. The same command tries them again.")
        return 1
    return 0
