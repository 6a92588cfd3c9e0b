from argparse import Namespace

from concern.errors import InputError
from concern.files import shown
from experiment.data_check import DataCheck
from labrig import flags
from labrig.commands.shared import load_recipe, print_config


def run(arguments: Namespace) -> int:
    recipe = load_recipe(arguments, flags.TRAIN)
    if print_config(recipe, arguments):
        return 0
    with recipe.reporting():
        ending = "; now its data:" if arguments.data else ""
        print(f"{shown(recipe.path)} has no mistakes{ending}")
        if arguments.data:
            check = DataCheck(recipe)
            for line in check.lines():
                print(line, flush=True)
            if check.failed:
                raise InputError("the data has errors, listed above")
    return 0
