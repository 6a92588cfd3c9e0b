"""`labrig eval`: score a checkpoint."""

import json
from argparse import Namespace

from concern.config.resolve import absolute_path
from concern.files import display_path
from concern.tables import score_table
from experiment.config import ExperimentConfig
from experiment.distributed.ranks import current_rank
from experiment.run.metrics import as_json
from experiment.workflows.evaluate import evaluate
from experiment.workflows.result import Result
from labrig import flags
from labrig.commands.shared import load_config, print_config_if_asked, start_processes


def run(arguments: Namespace) -> int:
    """Score a checkpoint, write the result files, and print the scores on rank 0."""
    config = load_config(arguments, flags.EVAL)
    if print_config_if_asked(config, arguments):
        return 0
    if (status := start_processes(config, arguments)) is not None:
        return status
    folder = absolute_path(arguments.result_dir)
    result = evaluate(config, arguments.data, folder, arguments.visualize, speed=arguments.speed)
    if current_rank().rank != 0:
        return 0
    if arguments.json:
        print(json.dumps(as_json(result.scores)))
        return 0
    print_breakdowns(config, result)
    print(f"{score_table(result.scores)}\n\nResults:  {display_path(folder)}")
    if result.pictures:
        print(f"Pictures: {display_path(result.pictures)}")
    return 0


def print_breakdowns(config: ExperimentConfig, result: Result) -> None:
    """Print each loader's detailed scores, such as those by class, if the experiment's measurer gives any."""
    measurer = config.settings.structure.measurer
    if measurer is None:
        return
    title = getattr(measurer.component, "breakdown_title", "in detail")
    for loader, rows in result.breakdowns.items():
        if rows:
            print(f"{loader}, {title}:\n{score_table(rows)}\n")
