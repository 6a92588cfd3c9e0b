"""Libraries that labrig does not require, and what to say when one is missing."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from concern.errors import InputError

# What pip must be given, by the name that is imported.
PACKAGES = {
    "datasets": "datasets",
    "diffusers": "diffusers",
    "lightning": "lightning",
    "matplotlib": "matplotlib",
    "mlflow": "mlflow",
    "onnx": "onnx onnxruntime",
    "onnxruntime": "onnx onnxruntime",
    "onnxscript": "onnxscript",
    "optuna": "optuna",
    "peft": "peft",
    "pypdfium2": "pypdfium2",
    "sklearn": "scikit-learn",
    "timm": "timm",
    "torchaudio": "torchaudio",
    "torchmetrics": "torchmetrics",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "wandb": "wandb",
}
LEFT_OUT_FOR_ONNX = ("torch", "tensorboardX", "huggingface_hub", "safetensors", "rapidfuzz")


def missing_library(name: str) -> tuple[str, str] | None:
    """The problem and its fix, if a dotted name starts with one of these libraries and it is missing."""
    library = name.partition(".")[0]
    if library not in PACKAGES or is_installed(library):
        return None
    return f"{library} is not installed", f"run `pip install {PACKAGES[library]}`"


def is_installed(library: str) -> bool:
    # Any folder of that name, such as the user's `datasets/` or `wandb/`, counts as a package with no file.
    if library in sys.modules:
        return getattr(sys.modules[library], "__file__", None) is not None
    return getattr(importlib.util.find_spec(library), "origin", None) is not None


@contextmanager
def explaining_torch(subject: str) -> Iterator[None]:
    """labrig requires torch and more, but may have been installed without them, to run ONNX files alone."""
    try:
        yield
    except ModuleNotFoundError as error:
        if is_installed("torch") or str(error.name).partition(".")[0] not in LEFT_OUT_FOR_ONNX:
            raise
        raise InputError(
            f"{subject} needs torch, which is not installed. Without it, labrig predicts with ONNX files and "
            "scores result files. Use a file from `labrig export`, or install labrig again without --no-deps"
        ) from None


def require(name: str) -> ModuleType:
    """Import a module of an optional library."""
    if complaint := missing_library(name):
        raise InputError("; ".join(complaint))
    return importlib.import_module(name)
