import json
from argparse import Namespace

from concern.config.resolve import absolute
from concern.files import shown
from concern.tables import score_table
from experiment.distributed.ranks import current_rank
from experiment.run.metrics import as_json
from experiment.workflows.evaluate import evaluate
from labrig import flags
from labrig.commands.shared import load_config, print_config, start_processes


def run(arguments: Namespace) -> int:
    config = load_config(arguments, flags.EVAL)
    if print_config(config, arguments):
        return 0
    if (status := start_processes(config, arguments)) is not None:
        return status
    folder = absolute(arguments.result_dir)
    result = evaluate(config, arguments.data, folder, arguments.visualize, speed=arguments.speed)
    if current_rank().rank:
        return 0
    if arguments.json:
        print(json.dumps(as_json(result.scores)))
        return 0
    if result.breakdowns:
        measurer = config.settings.structure.measurer
        title = getattr(measurer and measurer.component, "breakdown_title", "in detail")
        for name, rows in result.breakdowns.items():
            if rows:
                print(f"{name}, {title}:\n{score_table(rows)}\n")
    print(f"{score_table(result.scores)}\n\nResults:  {shown(folder)}")
    if result.pictures:
        print(f"Pictures: {shown(result.pictures)}")
    return 0
