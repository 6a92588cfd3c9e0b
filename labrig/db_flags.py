"""Flags of DB (the DBNet authors' project) that labrig accepts but ignores, so that DB's commands run."""

import argparse
import os

from concern.errors import InputError
from concern.stdio import print_message

REASONS_BY_IGNORED_FLAG = {
    "--max-size": "images are sized by the experiment's processes",
    "--force-reload": "labels are read afresh each time",
    "--no-force-reload": "labels are read afresh each time",
    "--resize": "results are always in the original image's coordinates",
    "--eager --eager-show": "pictures are saved, not shown",
    "-d --distributed": "labrig joins the group of processes that it finds",
    "--local-rank": "the launcher's LOCAL_RANK is used",
}
FLAGS_WITH_INT_VALUE = ("--max-size", "--local-rank")


def add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    """Make the parser accept the flags of DB (the DBNet authors' project) that labrig ignores.

    DB's command lines then run unchanged. The flags are hidden from `--help`.
    """
    for names in REASONS_BY_IGNORED_FLAG:
        if names in FLAGS_WITH_INT_VALUE:
            parser.add_argument(*names.split(), dest=names, help=argparse.SUPPRESS, type=int)
        else:
            parser.add_argument(
                *names.split(), dest=names, help=argparse.SUPPRESS, action="store_true", default=None
            )


def report_ignored_flags(arguments: argparse.Namespace) -> None:
    """Print a note for each given flag that labrig accepts only because DB (the DBNet project) has it.

    Only local rank 0 prints. Raise an InputError if --local-rank is above 0 but no launcher such as torchrun
    started this process, since the process would then run alone instead of joining a group.
    """
    used_flags = [names for names in REASONS_BY_IGNORED_FLAG if getattr(arguments, names, None) is not None]
    local_rank = getattr(arguments, "--local-rank", None) or 0
    if local_rank > 0 and "LOCAL_RANK" not in os.environ:
        raise InputError("--local-rank comes from a launcher; use --num-gpus, or start labrig with torchrun")
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    for names in used_flags:
        print_message(f"note: {names.split()[-1]} does nothing: {REASONS_BY_IGNORED_FLAG[names]}")
