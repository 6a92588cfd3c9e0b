"""Exporting a transformers or peft model as a folder that `from_pretrained` opens."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from concern.errors import InputError
from concern.files import display_path, make_folder
from concern.seeding import CPU
from concern.tensors import is_identical
from experiment.config import ExperimentConfig
from experiment.inference.loading import load_trained
from experiment.model.weights import first_few
from structure.joined import users_module

log = logging.getLogger("labrig")

OTHER_WEIGHTS = "other_weights.safetensors"


def write_pretrained(config: ExperimentConfig, checkpoint: Path, folder: Path) -> None:
    """Load the checkpoint into the experiment's model, and write it to `folder` with `save_pretrained`.

    For a peft model, that writes only the adapter. Any trained weights that the adapter does not restore go
    into a separate file, with a warning.
    """
    module: Any = load_trained(config, checkpoint, CPU)
    if not hasattr(module, "save_pretrained"):
        raise InputError(
            f"{type(module).__name__} has no `save_pretrained` to write a folder with; "
            "give --output a name that ends in .onnx, .pt2 or .safetensors"
        )
    try:
        module.save_pretrained(make_folder(folder, "--output"))
        if other_weights := weights_outside_the_adapter(module, config, folder):
            save_file(other_weights, folder / OTHER_WEIGHTS)
            log.warning(
                f"the adapter alone is not the trained model: {first_few(list(other_weights))} came at "
                f"random or changed in training. After `PeftModel.from_pretrained`, load its {OTHER_WEIGHTS} "
                "with `load_state_dict(…, strict=False)`. To avoid this, list them in `modules_to_save`"
            )
        else:
            (folder / OTHER_WEIGHTS).unlink(missing_ok=True)  # An earlier export may have left one.
    except OSError as error:
        raise InputError(f"cannot write {display_path(folder)}: {error.strerror}") from None


def weights_outside_the_adapter(trained: Any, config: ExperimentConfig, folder: Path) -> dict[str, Tensor]:
    """Return the trained weights that the base model plus the peft adapter in `folder` do not restore.

    The base model is rebuilt with a different seed, so that randomly initialised weights, such as a new head,
    are detected too. The result is empty if `trained` is not a peft model.
    """
    if not hasattr(trained, "get_base_model"):
        return {}
    rebuilt: Any = users_module(config.with_overrides({"seed": config.seed + 1}).build_model_alone(CPU))
    rebuilt.load_adapter(folder, rebuilt.active_adapter)
    rebuilt_state = rebuilt.state_dict()
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in trained.state_dict().items()
        # peft keeps an unused original copy of each module in `modules_to_save`.
        if not is_identical(tensor, rebuilt_state[name]) and ".original_module." not in name
    }
