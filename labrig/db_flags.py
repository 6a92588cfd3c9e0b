"""DB's flags that have nothing to do in labrig. They are accepted, so that its users' commands run."""

import argparse
import os

from concern.errors import InputError
from concern.streams import tell

IDLE = {
    "--max-size": "images are sized by the experiment's processes",
    "--force-reload": "labels are read afresh each time",
    "--no-force-reload": "labels are read afresh each time",
    "--resize": "results are always in the original image's coordinates",
    "--eager --eager-show": "pictures are saved, not shown",
    "-d --distributed": "labrig joins the group of processes that it finds",
    "--local-rank": "the launcher's LOCAL_RANK is used",
}
TAKE_A_NUMBER = ("--max-size", "--local-rank")


def add_idle_flags(parser: argparse.ArgumentParser) -> None:
    for names in IDLE:
        kind: dict = {"type": int} if names in TAKE_A_NUMBER else {"action": "store_const", "const": True}
        parser.add_argument(*names.split(), dest=names, help=argparse.SUPPRESS, **kind)


def tell_idle_flags(arguments: argparse.Namespace) -> None:
    given = {names: value for names in IDLE if (value := getattr(arguments, names, None)) is not None}
    if given.get("--local-rank", 0) > 0 and "LOCAL_RANK" not in os.environ:
        raise InputError("--local-rank comes from a launcher; use --num-gpus, or start labrig with torchrun")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    for names in given:
        tell(f"note: {names.split()[-1]} does nothing: {IDLE[names]}")
