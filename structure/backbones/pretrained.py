"""Published weights for a backbone, from the Hugging Face hub or a file."""

import logging
from collections.abc import Collection
from pathlib import Path

from torch import nn

from concern.errors import InputError
from concern.state_dicts import read_state_dict

log = logging.getLogger("labrig")


def download(repository: str) -> Path:
    """Return the path of a hub repository's `model.safetensors`, which is downloaded unless it is cached."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The client's errors have no common base across its versions.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot fetch {repository} from huggingface.co ({reason}); set the backbone's `pretrained` "
            "to a file of weights, or to false"
        ) from None


def load_weights(backbone: nn.Module, source: str | Path, optional: Collection[nn.Module] = ()) -> None:
    """Load a backbone's weights from a file if `source` is a Path, or else from that hub repository.

    The source may hold more than the backbone needs, such as a classifier. It may lack only the `optional`
    layers, which a published classifier does not have. Batch norm's `num_batches_tracked` is not loaded.
    """
    weights = read_state_dict(source if isinstance(source, Path) else download(source))
    optional_names = {name for name, layer in backbone.named_modules() if layer in optional}
    shapes = {}
    for name, tensor in backbone.state_dict().items():
        layer_name, _, key = name.rpartition(".")
        if key != "num_batches_tracked" and (name in weights or layer_name not in optional_names):
            shapes[name] = tensor.shape
    mismatches = [
        name for name, shape in shapes.items() if name not in weights or weights[name].shape != shape
    ]
    if mismatches:
        raise InputError(
            f"{source} does not fit {type(backbone).__name__}: {len(mismatches)} tensors are missing or of "
            f"another shape, such as {mismatches[0]}"
        )
    backbone.load_state_dict({name: weights[name] for name in shapes}, strict=False)
    log.info(f"{type(backbone).__name__} starts from {source}")
