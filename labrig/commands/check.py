"""`labrig check`: report an experiment's mistakes without training it."""

from argparse import Namespace

from concern.errors import InputError
from concern.stdio import print_result
from experiment.rehearsal.rehearse import rehearse
from experiment.workflows.check_data import DataCheck
from experiment.workflows.context import showing_messages
from labrig import flags
from labrig.commands.shared import load_config, print_config_if_asked


def run(arguments: Namespace) -> int:
    """Check the experiment's config for mistakes, and return the exit status.

    With --data, also read its data and report errors in it. With --rehearse, also train a few steps in a
    temporary folder, and test that a resume is exact.
    """
    config = load_config(arguments, flags.TRAIN)
    if print_config_if_asked(config, arguments):
        return 0
    config.document.require_secrets()
    with showing_messages(config):
        ending = "; now its data:" if arguments.data else ""
        print_result(f"{config.title} has no mistakes{ending}")
        if arguments.data:
            check = DataCheck(config)
            for line in check.lines():
                print_result(line)
            if check.failed:
                raise InputError("the data has errors, listed above")
        if arguments.rehearse:
            print_result("rehearsing, in a temporary folder:")
            for line in rehearse(config):
                print_result(f"  {line}")
    return 0
