from argparse import Namespace

from concern.files import shown
from labrig import flags
from labrig.commands.shared import load_recipe, print_config


def run(arguments: Namespace) -> int:
    recipe = load_recipe(arguments, flags.TRAIN)
    if not print_config(recipe, arguments):
        with recipe.reporting():
            print(f"{shown(recipe.path)} has no mistakes")
    return 0
