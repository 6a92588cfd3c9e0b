from argparse import Namespace
from collections import Counter
from typing import TYPE_CHECKING

from concern.extras import require
from concern.files import shown
from concern.streams import tell
from experiment.tuning.best import write_variant
from experiment.tuning.plan import plan_search
from labrig.commands.compare import show
from labrig.commands.shared import command_line, print_config
from labrig.commands.tuning import Experiment

if TYPE_CHECKING:
    from experiment.tuning.search import Search

STATES = {"COMPLETE": "finished", "PRUNED": "pruned", "FAIL": "failed"}


def run(arguments: Namespace) -> int:
    experiment = Experiment(arguments, "search")
    plan = plan_search(experiment.overrides, experiment.load)
    jobs = experiment.jobs(plan.first, int(min(arguments.trials, plan.space.size)))
    if print_config(plan.first, arguments):
        return 0
    require("optuna")
    from experiment.tuning.search import Search
    from experiment.tuning.storage import explaining_storage_errors

    for warning in plan.first.document.warnings:
        tell(f"warning: {warning}")
    with explaining_storage_errors():
        search = Search(plan, arguments.trials, arguments.storage, arguments.prune)
        if search.count < arguments.trials:
            tell(f"These values have only {search.count} combinations, and none is tried twice.")
        if search.study.trials():
            tell(f"Going on with the search in {shown(plan.folder)}, which has {tally(search)}.")
        else:
            tell(f"Starting a search in {shown(plan.folder)}.")
        jobs.run(search)
        if jobs.heard:
            tell("\nThe search stopped. The same command goes on from there.")
            return 128 + jobs.heard
        return conclude(search, arguments)


def tally(search: "Search") -> str:
    states = Counter(
        "with an error" if trial.number in search.errors else STATES.get(trial.state.name, "unfinished")
        for trial in search.trials()
    )
    return ", ".join(f"{count} {state}" for state, count in states.most_common())


def conclude(search: "Search", arguments: Namespace) -> int:
    from experiment.tuning.search import score_of

    plan, trials = search.plan, search.trials()
    page, best_file = plan.folder / "report.html", plan.folder / "best.yaml"
    runs = [run for trial in trials if (run := search.run_of(trial.number))]
    if runs:
        tell("")
        show(runs, arguments, page)
    tell(f"\nTrials: {tally(search)}.")
    for trial in trials:
        if failure := trial.user_attrs.get("failure"):
            tell(f"  trial {trial.number} failed: {failure}")
    if arguments.storage and len(runs) < len(trials):
        tell(f"The table has the {len(runs)} whose runs are in this machine's folder.")
    if any(not one.state.is_finished() and one.number not in search.errors for one in trials):
        tell(
            "The unfinished ones were stopped, or are training elsewhere. The same command goes on with them."
        )
    if best := search.best():
        write_variant(plan.config(best.params), best_file, f"Trial {best.number}, with {score_of(best)}.")
        tell(f"{'Best:':12}trial {best.number}, with {score_of(best)}: {search.label(best.params)}")
        processes = search.info(best.number).get("processes", 1)
        words = ["--num-gpus", str(processes)] if processes > 1 else []
        tell(f"{'Next, try:':12}{command_line('train', shown(best_file), *words)}")
    if runs:
        tell(f"{'Page:':12}{shown(page)}")
    if search.errors:
        numbers = ", ".join(map(str, sorted(search.errors)))
        tell(f"\nerror: these trials ended with an error: {numbers}. The same command tries them again.")
    elif not best and all(trial.state.is_finished() for trial in trials):
        tell("\nerror: no trial has a score; narrow the ranges")
        return 1
    return 1 if search.errors else 0
