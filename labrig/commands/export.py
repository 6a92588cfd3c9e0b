from argparse import Namespace

import torch

from concern.config.resolve import absolute
from concern.errors import InputError
from concern.files import make_folder, shown
from experiment.detection.exported import write_onnx, write_safetensors
from experiment.run.console import console
from labrig.commands.predict import load_detector


def run(arguments: Namespace) -> int:
    if not (arguments.words or arguments.config):
        raise InputError("name a checkpoint, a run folder or an experiment")
    output = absolute(arguments.output)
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
