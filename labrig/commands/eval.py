import json
from argparse import Namespace

from concern.config.resolve import absolute
from concern.files import shown
from concern.tables import score_table
from experiment.distributed.ranks import current_rank
from experiment.run.metrics import as_json
from experiment.workflows.evaluate import evaluate
from labrig import flags
from labrig.commands.shared import load_recipe, print_config, start_processes


def run(arguments: Namespace) -> int:
    recipe = load_recipe(arguments, flags.EVAL)
    if print_config(recipe, arguments):
        return 0
    if (status := start_processes(recipe, arguments)) is not None:
        return status
    folder = absolute(arguments.result_dir)
    result = evaluate(recipe, arguments.data, folder, arguments.visualize, speed=arguments.speed)
    if current_rank().rank:
        return 0
    if arguments.json:
        print(json.dumps(as_json(result.scores)))
        return 0
    if result.breakdowns:
        title = getattr(recipe.setting("structure", "measurer").component, "breakdown_title", "in detail")
        for name, rows in result.breakdowns.items():
            if rows:
                print(f"{name}, {title}:\n{score_table(rows)}\n")
    print(f"{score_table(result.scores)}\n\nResults:  {shown(folder)}")
    if result.pictures:
        print(f"Pictures: {shown(result.pictures)}")
    return 0
