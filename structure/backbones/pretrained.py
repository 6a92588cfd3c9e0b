"""Published weights for a backbone, from the Hugging Face hub or a file."""

import logging
from pathlib import Path

from torch import nn

from concern.errors import InputError
from concern.state_dicts import read_state_dict

log = logging.getLogger("labrig")


def download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the client's errors have no common base across its versions
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot fetch {repository} from huggingface.co ({reason}); set the backbone's `pretrained` "
            "to a file of weights, or to false"
        ) from None


def load_into(backbone: nn.Module, source: str | Path) -> None:
    """The source may hold more, such as a classifier, and may lack only what no classifier has."""
    weights = read_state_dict(source if isinstance(source, Path) else download(source))
    own = backbone.state_dict()
    needed = [name for name in own if "_offset." not in name and not name.endswith("num_batches_tracked")]
    if misfits := [name for name in needed if name not in weights or weights[name].shape != own[name].shape]:
        raise InputError(
            f"{source} does not fit {type(backbone).__name__}: {len(misfits)} tensors are missing or of "
            f"another shape, such as {misfits[0]}"
        )
    backbone.load_state_dict({name: weights[name] for name in needed}, strict=False)
    log.info(f"{type(backbone).__name__} starts from {source}")
