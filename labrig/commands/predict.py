"""Torch is imported only by the branches that need it, since a task may run an ONNX file without."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
        with explaining_words(request):
            predict_inputs(request)
    return 0


def predict_inputs(request: Request) -> None:
    arguments, task = request.arguments, task_for(request)
    refuse_other_options(task, "predict", arguments)
    if arguments.output and not task.writes_records:
        raise InputError(f"for {task.title}, --output goes with --data; see `labrig predict --help`")
    if task.reads_inputs:
        task.predict(request)
    else:
        from experiment.workflows import predict

        predict.predict_inputs(request)


@contextmanager
def explaining_words(request: Request) -> Iterator[None]:
    """An error may come of an input that was taken for an override or an experiment."""
    try:
        yield
    except InputError as error:
        arguments, option = request.arguments, None
        first = 0 if arguments.config else 1
        if (taken := arguments.words[first:]) and not request.inputs:
            with suppress(InputError):
                alone = Namespace(**vars(arguments) | {"words": arguments.words[:first]})
                option = task_for(read_request(alone, takes_inputs=True)).input_option
        if not option or getattr(arguments, option.key):
            raise
        raise InputError(
            f"{error}\n`{taken[0]}` was taken for an override or an experiment; "
            f"if it is an input, give it with {option.name}"
        ) from None


def predict_data(request: Request) -> int:
    from experiment.inference.trained import find_trained
    from experiment.workflows.predict import predict_loader
    from labrig.commands.shared import start_processes

    arguments = request.arguments
    if request.inputs:
        raise InputError(f"give either --data or inputs such as `{request.inputs[0]}`, not both")
    refuse_other_options(None, "predict", arguments)
    config, weights = find_trained(request)
    if (status := start_processes(config, arguments, device=arguments.device)) is not None:
        return status
    file = absolute(arguments.output or "predictions.jsonl")
    onnx = task_for(request).open_export(config, weights)
    predict_loader(
        config,
        weights,
        arguments.data,
        file,
        arguments.device,
        arguments.batch_size,
        arguments.num_workers,
        onnx,
    )
    return 0
