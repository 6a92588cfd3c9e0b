from argparse import Namespace
from pathlib import Path

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.files import make_folder, shown
from experiment.inference.pretrained import write_pretrained
from experiment.inference.request import EXPORTED, Request
from experiment.inference.tasks import refuse_other_options, task_for
from experiment.inference.trained import Trained, find_trained
from experiment.run.console import console
from experiment.workflows.context import locating_errors
from experiment.workflows.export import export_model
from labrig.commands.request import read_request


def run(arguments: Namespace) -> int:
    request = read_request(arguments, takes_inputs=False)
    with console("info"):
        takes_keywords = "call: keywords" in request.config_text  # as the models of transformers and peft do
        output = absolute(arguments.output or ("exported" if takes_keywords else "model.onnx"))
        if arguments.data and output.suffix not in (".onnx", ".pt2"):
            raise InputError("--data gives examples for a .onnx or .pt2 file; weights alone need none")
        if output.suffix in EXPORTED:
            write_file(request, output)
            print(f"Wrote {shown(output)}")
        elif takes_keywords:
            refuse_other_options(None, "export", arguments)
            write_pretrained(*find_trained(request), output)
            print(f"Wrote {shown(output)}, which `from_pretrained` opens")
        else:
            raise InputError(f"--output must end in .onnx, .pt2 or .safetensors, not `{output.name}`")
    return 0


def write_file(request: Request, output: Path) -> None:
    task = task_for(request)
    refuse_other_options(task, "export", request.arguments)
    make_folder(output.parent, "--output")
    try:
        if output.suffix in task.formats:
            task.export(request, output)
            return
        trained = Trained(*find_trained(request))
        with locating_errors(trained.config):
            export_model(trained, output, task.metadata(trained), request.arguments.data)
    except OSError as error:
        is_elsewhere = error.filename and output.name not in str(error.filename)
        if is_elsewhere or not error.errno:  # as from the user's own dataset
            raise
        raise InputError(f"cannot write {shown(output)}: {error.strerror}") from None
