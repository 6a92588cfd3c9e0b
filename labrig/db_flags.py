"""DB's flags that have nothing to do in labrig. They are accepted, so that its users' commands run."""

import argparse
import sys

from concern.errors import InputError

IDLE = {
    "--max-size": "images are sized by the experiment's processes",
    "--force-reload": "labels are read afresh each time",
    "--no-force-reload": "labels are read afresh each time",
    "--resize": "results are always in the original image's coordinates",
    "--eager --eager-show": "pictures are saved, not shown",
    "-d --distributed": "labrig runs in one process",
    "-g --num-gpus": "labrig runs in one process",
    "--local-rank": "labrig runs in one process",
}
TAKE_A_NUMBER = ("--max-size", "-g --num-gpus", "--local-rank")


def add_idle_flags(parser: argparse.ArgumentParser) -> None:
    for names in IDLE:
        kind: dict = {"type": int} if names in TAKE_A_NUMBER else {"action": "store_const", "const": True}
        parser.add_argument(*names.split(), dest=names, help=argparse.SUPPRESS, **kind)


def tell_idle_flags(arguments: argparse.Namespace) -> None:
    given = {names: value for names in IDLE if (value := getattr(arguments, names, None)) is not None}
    if given.get("-g --num-gpus", 1) > 1 or given.get("--local-rank", 0) > 0:
        raise InputError("labrig runs in one process; leave out --num_gpus and the launcher")
    for names in given:
        print(f"note: {names.split()[-1]} does nothing: {IDLE[names]}", file=sys.stderr)
