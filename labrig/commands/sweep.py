from argparse import Namespace

from concern.streams import tell
from experiment.tuning.sweep import Sweep, plan
from labrig.commands.compare import show
from labrig.commands.tuning import Experiment


def run(arguments: Namespace) -> int:
    experiment = Experiment(arguments, "sweep")
    points = plan(experiment.overrides, experiment.load)
    sweep = Sweep(points)
    waiting = sum(point.status != "finished" for point in points)
    jobs = experiment.jobs(experiment.load(points[0].overrides), waiting)
    if arguments.print_config_only or arguments.origins:
        for point in points:
            print(f"--- # {point.label}\n{experiment.load(point.overrides).yaml(arguments.origins)}", end="")
        return 0
    jobs.run(sweep)
    if jobs.heard:
        tell(f"\nThe sweep stopped at point {sweep.number}. The same command goes on from there.")
        return 128 + jobs.heard
    if runs := [point.run for point in points if point.run]:
        tell("")
        show(runs, arguments)
    unfinished = [point.label for point in points if point.status != "finished"]
    if stopped := [label for label in unfinished if label not in sweep.failed]:
        tell(f"\nStopped before the end: {'; '.join(stopped)}. The same command goes on with them.")
    if sweep.failed:
        tell(f"\nerror: these points failed: {'; '.join(sweep.failed)}. The same command tries them again.")
    return 1 if sweep.failed else 0
