"""`labrig find`: suggest a learning rate, a batch size, or the settings that train faster.

Only the overrides go to standard output, so that `labrig train FILE $(labrig find lr FILE)` works.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial

from concern.errors import InputError, RunError, suggest
from concern.stdio import print_message, print_result
from experiment.config import ExperimentConfig
from experiment.distributed.launcher import process_count
from experiment.distributed.ranks import is_launched
from experiment.tuning.batch_size import BATCH_SIZE_PATH, find_size_limit
from experiment.tuning.learning_rate import range_test, rate_paths
from labrig import flags
from labrig.arguments import SUBCOMMANDS
from labrig.commands.find_speed import find_speed
from labrig.commands.shared import load_config, print_config_if_asked


def run(arguments: Namespace) -> int:
    """Run the finder that the first word names, and print its suggestion as `key=value` overrides."""
    finders: dict[str, Callable[[ExperimentConfig], str]] = {
        "lr": find_rate,
        "batch-size": find_batch_size,
        "speed": partial(find_speed, arguments),
    }
    first_word, *arguments.words = arguments.words or [""]
    subject = first_word.lower().replace("_", "-").replace("learning-rate", "lr")
    if subject not in finders:
        advice = suggest(subject, [*finders, *SUBCOMMANDS["find"]])
        raise InputError(f"say what to find first, as in `labrig find lr FILE`; {advice}")
    if is_launched():
        raise InputError("a finder runs in one process; leave out the launcher")
    if arguments.resume:
        raise InputError("a finder starts afresh; give the checkpoint as --weights")
    if arguments.json and subject != "speed":
        raise InputError(f"`find {subject}` prints only its overrides; leave out --json")
    with redirect_stdout(sys.stderr):  # The user's code may print as it is imported.
        config = load_config(arguments, flags.TRAIN)
    if not print_config_if_asked(config, arguments):
        print_result(finders[subject](config))
    return 0


def find_rate(config: ExperimentConfig) -> str:
    """Run a learning-rate range test, show its curve, and return the overrides for the suggested rate."""
    curve = range_test(config)
    rate = curve.suggest_rate()
    print_message(f"{curve.as_text(rate)}\n")
    if rate is None:
        raise RunError(
            "the loss fell by no more than its noise at any rate; try a larger batch, or `labrig search`"
        )
    return " ".join(f"{path}={rate:g}" for path in rate_paths(config))


def find_batch_size(config: ExperimentConfig) -> str:
    """Find the largest batch that fits on one device, and return the override for the suggested size.

    `batch_size` is the total over all GPUs. So if memory is the limit, the size for one device is multiplied
    by the number of GPUs that `labrig train` would use.
    """
    limit = find_size_limit(config)
    if limit.reason:
        print_message(f"\n{limit.size:,} fits, and {limit.reason}. A smaller batch usually trains better.")
        return f"{BATCH_SIZE_PATH}={limit.suggestion}"
    print_message(f"\n{limit.size:,} fits, and {limit.suggestion:,} leaves room for batches that need more.")
    processes = process_count(config.settings.device, None, None)
    if processes > 1:
        print_message(
            f"`batch_size` is the total, so it is multiplied by the {processes} GPUs that `train` uses."
        )
    return f"{BATCH_SIZE_PATH}={limit.suggestion * processes}"
