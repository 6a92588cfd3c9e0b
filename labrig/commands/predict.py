from argparse import Namespace

from experiment.inference.tasks import task_for
from experiment.run.console import console
from labrig.commands.request import read_request


def run(arguments: Namespace) -> int:
    request = read_request(arguments, takes_inputs=True)
    with console("info"):
        task_for(request).predict(request)
    return 0
