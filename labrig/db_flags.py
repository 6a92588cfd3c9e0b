"""DB's flags that have nothing to do in labrig. They are accepted, so that its users' commands run."""

import argparse
import os

from concern.errors import InputError
from concern.stdio import print_message

REASONS_BY_IDLE_FLAG = {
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
    """Make the parser accept DB's flags that do nothing in labrig, without showing them in its help."""
    for names in REASONS_BY_IDLE_FLAG:
        if names in TAKE_A_NUMBER:
            parser.add_argument(*names.split(), dest=names, help=argparse.SUPPRESS, type=int)
        else:
            parser.add_argument(
                *names.split(), dest=names, help=argparse.SUPPRESS, action="store_true", default=None
            )


def report_idle_flags(arguments: argparse.Namespace) -> None:
    """Print a note for each of DB's flags that was given and does nothing, in one process of each machine.

    Raise an InputError for a --local-rank above 0 that no launcher gave, since that process would run alone.
    """
    used_flags = [names for names in REASONS_BY_IDLE_FLAG if getattr(arguments, names, None) is not None]
    local_rank = getattr(arguments, "--local-rank", None) or 0
    if local_rank > 0 and "LOCAL_RANK" not in os.environ:
        raise InputError("--local-rank comes from a launcher; use --num-gpus, or start labrig with torchrun")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    for names in used_flags:
        print_message(f"note: {names.split()[-1]} does nothing: {REASONS_BY_IDLE_FLAG[names]}")
