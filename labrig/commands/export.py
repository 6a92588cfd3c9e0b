from argparse import Namespace
from pathlib import Path

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.files import make_folder, shown
from experiment.inference.loading import choose_checkpoint, find_model
from experiment.inference.pretrained import is_of_pretrained, is_pretrained, write_pretrained
from experiment.inference.request import Request
from experiment.inference.tasks import task_for
from experiment.recipe import Recipe
from experiment.run.console import console
from labrig.commands.request import read_request


def find_pretrained(request: Request) -> tuple[Recipe, Path] | None:
    """The experiment and the checkpoint, if the model is one of transformers' or peft's."""
    if recipe := request.recipe:
        return (recipe, choose_checkpoint(recipe, ("final",))) if is_pretrained(recipe) else None
    path = absolute(request.model)
    return find_model(path) if not request.exported and is_of_pretrained(path) else None


def run(arguments: Namespace) -> int:
    request = read_request(arguments, takes_inputs=False)
    with console("info"):
        if pretrained := find_pretrained(request):
            output = absolute(arguments.output or "exported")
            write_pretrained(*pretrained, output)
            print(f"Wrote {shown(output)}, which `from_pretrained` opens")
            return 0
        output = absolute(arguments.output or "model.onnx")
        if output.suffix not in (".onnx", ".safetensors"):
            raise InputError(f"--output must end in .onnx or .safetensors, not `{output.name}`")
        task = task_for(request)
        make_folder(output.parent, "--output")
        try:
            task.export(request, output)
        except OSError as error:
            raise InputError(f"cannot write {shown(output)}: {error.strerror}") from None
    print(f"Wrote {shown(output)}")
    return 0
