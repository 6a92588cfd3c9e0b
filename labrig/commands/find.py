"""Standard output has the overrides alone, so that `labrig train FILE $(labrig find lr FILE)` works."""

from argparse import Namespace

from concern.errors import InputError, RunError, suggest
from concern.streams import tell
from experiment.distributed.launcher import process_count
from experiment.distributed.ranks import is_launched
from experiment.recipe import Recipe
from experiment.tuning.batch_size import PATH, find_limit
from experiment.tuning.learning_rate import range_test, rate_paths
from labrig import flags
from labrig.commands.shared import load_recipe, print_config


def run(arguments: Namespace) -> int:
    finders = {"lr": find_rate, "batch-size": find_batch_size}
    typed, *arguments.words = arguments.words or [""]
    what = typed.lower().replace("_", "-").replace("learning-rate", "lr")
    if what not in finders:
        raise InputError(f"say what to find, as in `labrig find lr FILE`; {suggest(what, finders)}")
    if is_launched():
        raise InputError("a finder runs in one process; leave out the launcher")
    if arguments.resume:
        raise InputError("a finder starts afresh; give the checkpoint as --weights")
    recipe = load_recipe(arguments, flags.TRAIN)
    if not print_config(recipe, arguments):
        print(finders[what](recipe))
    return 0


def find_rate(recipe: Recipe) -> str:
    curve = range_test(recipe)
    rate = curve.suggestion()
    tell(f"{curve.as_text(rate)}\n")
    if rate is None:
        raise RunError(
            "the loss fell by no more than its noise at any rate; try a larger batch, or `labrig search`"
        )
    return " ".join(f"{path}={rate:g}" for path in rate_paths(recipe))


def find_batch_size(recipe: Recipe) -> str:
    limit = find_limit(recipe)
    if limit.reason:
        tell(f"\n{limit.size:,} fits, and {limit.reason}. A smaller batch usually trains better.")
        return f"{PATH}={limit.suggestion}"
    tell(f"\n{limit.size:,} fits, and {limit.suggestion:,} leaves room for batches that need more.")
    processes = process_count(recipe.setting("device", default="auto"), None, None)
    if processes > 1:
        tell(f"`batch_size` is the total, so it is multiplied by the {processes} GPUs that `train` uses.")
    return f"{PATH}={limit.suggestion * processes}"
