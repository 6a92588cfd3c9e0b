"""The key `train.compile`, which trains the model through torch.compile."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import nn

from concern.config.markers import Objection
from concern.errors import InputError, suggest


@dataclass(kw_only=True)
class Compile:
    """The arguments of torch.compile.

    Args:
        mode: Any mode but the default chooses kernels by timing them, so results may not be bitwise
            reproducible.
        backend: The compiler for the traced graph.
        fullgraph: Fail at code that cannot be traced, rather than run it eagerly.
        dynamic: Whether to compile for dynamic shapes. By default a dimension becomes dynamic once its size
            has changed.
        options: The backend's options, instead of `mode`.
    """

    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    backend: str = "inductor"
    fullgraph: bool = False
    dynamic: bool | None = None
    options: dict[str, Any] | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection if both `mode` and `options` are set, or if the backend is unknown."""
        if arguments.get("options") and arguments.get("mode", "default") != "default":
            yield Objection("options", "torch.compile takes either `mode` or `options`", "remove one of them")
        if "backend" in arguments:
            backends = torch.compiler.list_backends(exclude_tags=())
            if (backend := arguments["backend"]) not in backends:
                yield Objection("backend", f"there is no backend `{backend}`", suggest(backend, backends))


def has_own_graphs(arguments: dict[str, Any]) -> bool:
    """Return whether torch.compile makes CUDA graphs of its own when it is given these arguments."""
    if arguments.get("mode") in ("reduce-overhead", "max-autotune"):
        return True
    if arguments.get("backend") == "cudagraphs":
        return True
    return bool((arguments.get("options") or {}).get("triton.cudagraphs"))


def compile_model(model: nn.Module, settings: bool | Compile, device: torch.device) -> Callable[..., Any]:
    """Return the model as torch.compile wraps it, or the model itself if `settings` is False."""
    if settings is False:
        return model
    arguments = asdict(Compile() if settings is True else settings)
    if arguments["mode"] == "default":
        del arguments["mode"]
        if device.type == "cuda" and arguments["backend"] == "inductor" and torch.__version__ >= "2.10":
            # Otherwise Inductor autotunes the order of each reduction, and a resumed run might pick another.
            arguments["options"] = {"deterministic": True, **(arguments["options"] or {})}
    try:
        return torch.compile(model, **arguments)
    except RuntimeError as error:  # An option is unknown, or has a value of the wrong type.
        raise InputError(f"`train.compile`: {str(error).partition(', known options')[0]}") from None
