"""`labrig export`."""

from argparse import Namespace
from pathlib import Path

from concern.config.resolve import absolute_path
from concern.errors import InputError
from concern.files import display_path, make_folder
from experiment.inference.exported import EXPORT_SUFFIXES
from experiment.inference.pretrained import write_pretrained
from experiment.inference.request import Request
from experiment.inference.task_flags import refuse_other_options
from experiment.run.console import console
from experiment.workflows.export import export_file, is_called_with_keywords
from labrig.commands.request import read_request


def run(arguments: Namespace) -> int:
    request = read_request(arguments, takes_inputs=False)
    source = request.source
    with console("info"):
        output = absolute_path(
            arguments.output or ("exported" if is_called_with_keywords(source) else "model.onnx")
        )
        if arguments.data and output.suffix not in (".onnx", ".pt2"):
            raise InputError("--data gives examples for a .onnx or .pt2 file; weights alone need none")
        if output.suffix in EXPORT_SUFFIXES:
            write_file(request, output)
            print(f"Wrote {display_path(output)}")
        elif is_called_with_keywords(source):
            refuse_other_options(None, "export", arguments)
            write_pretrained(source.config, source.weights, output)
            print(f"Wrote {display_path(output)}, which `from_pretrained` opens")
        else:
            raise InputError(f"--output must end in .onnx, .pt2 or .safetensors, not `{output.name}`")
    return 0


def write_file(request: Request, output: Path) -> None:
    """Export the model to `output`. An OSError about that file becomes an InputError, without a traceback."""
    make_folder(output.parent, "--output")
    try:
        export_file(request, output)
    except OSError as error:
        is_about_other_file = error.filename and output.name not in str(error.filename)
        if is_about_other_file or not error.errno:  # It may come from the user's own dataset.
            raise
        raise InputError(f"cannot write {display_path(output)}: {error.strerror}") from None
