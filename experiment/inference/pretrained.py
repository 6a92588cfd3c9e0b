"""Writing a model of transformers' or peft's as a folder of that library's own."""

from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import make_folder, shown
from concern.seeding import CPU
from experiment.checkpoints.file import read_checkpoint
from experiment.inference.loading import load_trained
from experiment.recipe import Recipe


def is_pretrained(recipe: Recipe) -> bool:
    return recipe.setting("structure", "builder", "call") == "keywords"


def is_of_pretrained(checkpoint: Path) -> bool:
    """Told from the text of its experiment, since checking that would import what it names."""
    return "call: keywords" in read_checkpoint(checkpoint, lazily=True).get("config", "")


def write_pretrained(recipe: Recipe, checkpoint: Path, folder: Path) -> None:
    """Of a peft model, that is the adapter alone."""
    if folder.suffix in (".onnx", ".safetensors"):
        raise InputError(f"this model is exported as a folder; give --output a name such as `{folder.stem}`")
    module: Any = load_trained(recipe, checkpoint, CPU)
    if not hasattr(module, "save_pretrained"):
        raise InputError(f"{type(module).__name__} has no `save_pretrained`; use `labrig.load_model` instead")
    try:
        module.save_pretrained(make_folder(folder, "--output"))
    except OSError as error:
        raise InputError(f"cannot write {shown(folder)}: {error.strerror}") from None
