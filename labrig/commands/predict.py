"""Torch is imported only by the branches that need it, since a task may run an ONNX file without."""

from argparse import Namespace

from concern.config.resolve import absolute
from concern.errors import InputError
from experiment.inference.request import Request
from experiment.inference.tasks import refuse_other_options, task_for
from experiment.run.console import console
from labrig.commands.request import read_request


def run(arguments: Namespace) -> int:
    request = read_request(arguments, takes_inputs=True)
    with console("info") as terminal:
        if arguments.data:
            return predict_data(request)
        terminal.take_backlog()
        for_loaders = {
            "--num-gpus": (arguments.num_gpus or 0) > 1,
            "--batch-size": arguments.batch_size is not None,
            "--num-workers": arguments.num_workers is not None,
        }
        if idle := [flag for flag, is_given in for_loaders.items() if is_given]:
            raise InputError(f"{idle[0]} goes with --data")
        task = task_for(request)
        refuse_other_options(task, "predict", arguments)
        if arguments.output and not task.writes_records:
            raise InputError(f"for {task.title}, --output goes with --data; see `labrig predict --help`")
        if task.reads_inputs:
            task.predict(request)
        else:
            from experiment.workflows.predict import predict_inputs

            predict_inputs(request)
    return 0


def predict_data(request: Request) -> int:
    from experiment.inference.trained import find_trained
    from experiment.workflows.predict import predict_loader
    from labrig.commands.shared import start_processes

    arguments = request.arguments
    if request.inputs:
        raise InputError(f"give either --data or inputs such as `{request.inputs[0]}`, not both")
    refuse_other_options(None, "predict", arguments)
    recipe, weights = find_trained(request)
    if (status := start_processes(recipe, arguments, device=arguments.device)) is not None:
        return status
    file = absolute(arguments.output or "predictions.jsonl")
    predict_loader(
        recipe, weights, arguments.data, file, arguments.device, arguments.batch_size, arguments.num_workers
    )
    return 0
