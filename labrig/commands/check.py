from argparse import Namespace

from concern.errors import InputError
from experiment.rehearsal.rehearse import rehearse
from experiment.workflows.check_data import DataCheck
from experiment.workflows.context import showing_messages
from labrig import flags
from labrig.commands.shared import load_recipe, print_config


def run(arguments: Namespace) -> int:
    recipe = load_recipe(arguments, flags.TRAIN)
    if print_config(recipe, arguments):
        return 0
    with showing_messages(recipe):
        ending = "; now its data:" if arguments.data else ""
        print(f"{recipe.title} has no mistakes{ending}")
        if arguments.data:
            check = DataCheck(recipe)
            for line in check.lines():
                print(line, flush=True)
            if check.failed:
                raise InputError("the data has errors, listed above")
        if arguments.rehearse:
            print("rehearsing, in a temporary folder:", flush=True)
            for line in rehearse(recipe):
                print(f"  {line}", flush=True)
    return 0
