from argparse import Namespace
from pathlib import Path

import torch

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.files import make_folder, shown
from experiment.detection.exported import write_onnx, write_safetensors
from experiment.inference.loading import choose_checkpoint, find_model
from experiment.inference.pretrained import is_of_pretrained, is_pretrained, write_pretrained
from experiment.recipe import Recipe
from experiment.run.console import console
from labrig import flags
from labrig.commands.predict import load_detector
from labrig.commands.shared import is_experiment, load_recipe


def find_pretrained(arguments: Namespace) -> tuple[Recipe, Path] | None:
    """The experiment and the checkpoint, if the model is one of transformers' or peft's."""
    first = (arguments.config or arguments.words)[0]
    if is_experiment(first):
        recipe = load_recipe(arguments, flags.PREDICT)
        return (recipe, choose_checkpoint(recipe, ("final",))) if is_pretrained(recipe) else None
    path = absolute(first)
    if path.suffix in (".onnx", ".safetensors") or not is_of_pretrained(path):
        return None
    return find_model(path)


def run(arguments: Namespace) -> int:
    if not (arguments.words or arguments.config):
        raise InputError("name a checkpoint, a run folder or an experiment")
    with console("info"):
        if pretrained := find_pretrained(arguments):
            output = absolute(arguments.output or "exported")
            write_pretrained(*pretrained, output)
            print(f"Wrote {shown(output)}, which `from_pretrained` opens")
            return 0
    output = absolute(arguments.output or "model.onnx")
    if output.suffix not in (".onnx", ".safetensors"):
        raise InputError(f"--output must end in .onnx or .safetensors, not `{output.name}`")
    with console("info"):
        detector = load_detector(arguments, "cpu", arguments.image_short_side)
    if not isinstance(detector.model, torch.nn.Module):
        raise InputError("that model is already ONNX; export from its checkpoint")
    make_folder(output.parent, "--output")
    try:
        if output.suffix == ".onnx":
            difference = write_onnx(detector.model, detector.spec, output)
            print(f"At two other input sizes, its maps are within {difference:.1g} of PyTorch's.")
        else:
            write_safetensors(detector.model, detector.spec, output)
    except OSError as error:
        raise InputError(f"cannot write {shown(output)}: {error.strerror}") from None
    print(f"Wrote {shown(output)}")
    return 0
