"""The key `train.compile`, which trains the model through torch.compile."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from types import FunctionType
from typing import Any, Literal

import torch
from torch import nn

from concern.config.markers import Objection
from concern.errors import InputError, suggest
from experiment.model.activations import restore_forward, wrapped_forward
from experiment.model.blocks import choose_blocks, describe_blocks
from structure.attention_masks import call_with_plain_masks

log = logging.getLogger("labrig")

MANY_BLOCKS = 12  # A model with this many starts much sooner if they are compiled one at a time.


@dataclass(kw_only=True)
class Compile:
    """What to compile, and the arguments of torch.compile.

    Args:
        blocks: Compile only the model's repeated blocks (true), or the modules with these names or classes.
            Blocks that are alike are compiled once, so a deep model starts much sooner.
        mode: Any mode but the default chooses kernels by timing them, so results may not be bitwise
            reproducible.
        backend: The compiler for the traced graph.
        fullgraph: Fail at code that cannot be traced, rather than run it eagerly.
        dynamic: Whether to compile for dynamic shapes. By default a dimension becomes dynamic once its size
            has changed.
        options: The backend's options, instead of `mode`.
    """

    blocks: bool | Sequence[str] = False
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


def compile_with(function: Callable[..., Any], settings: Compile, device: torch.device) -> Callable[..., Any]:
    """Return a model or a function as torch.compile wraps it."""
    arguments = asdict(settings)
    del arguments["blocks"]
    if arguments["mode"] == "default":
        del arguments["mode"]
        if device.type == "cuda" and arguments["backend"] == "inductor" and torch.__version__ >= "2.10":
            # Otherwise Inductor autotunes the order of each reduction, and a resumed run might pick another.
            arguments["options"] = {"deterministic": True, **(arguments["options"] or {})}
    try:
        return torch.compile(function, **arguments)
    except RuntimeError as error:  # An option is unknown, or has a value of the wrong type.
        raise InputError(f"`train.compile`: {str(error).partition(', known options')[0]}") from None


class CompiledModel:
    """A model for training steps, which is compiled whole, block by block or not at all.

    A step runs inside `with` this object, and calls `forward`. The blocks are compiled only for the length of
    the `with` block, so validation, hooks and checkpoints get the model as the user made it.
    """

    def __init__(self, model: nn.Module, settings: bool | Compile, device: torch.device) -> None:
        self.model = model
        self.forward: Callable[..., Any] = model
        self.block_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self.instance_forwards: list[Any] = []
        self.notice: str | None = None  # It is logged before the first step.
        if settings is False:
            return
        settings = Compile() if settings is True else settings
        if blocks := choose_blocks(model, settings.blocks, "compile.blocks"):
            compiler = BlockCompiler(settings, device)
            self.block_forwards = {block: compiler.forward_of(block) for block in blocks}
            self.notice = (
                f"compiling the model's blocks ({describe_blocks(blocks)}), so the first step is slow"
            )
            return
        self.forward = compile_with(model, settings, device)
        self.notice = "compiling the model, so the first step is slow"
        if len(blocks := choose_blocks(model, True)) >= MANY_BLOCKS:
            self.notice += f"; `train.compile.blocks` would compile only its {describe_blocks(blocks)}, once"

    @property
    def is_whole(self) -> bool:
        """Whether the model is compiled as a whole."""
        return self.forward is not self.model

    def __enter__(self) -> None:
        if self.notice:
            log.info(self.notice)
            self.notice = None
        self.instance_forwards = [vars(block).get("forward") for block in self.block_forwards]
        for block, forward in self.block_forwards.items():
            block.forward = forward

    def __exit__(self, *error: Any) -> None:
        for block, instance_forward in zip(self.block_forwards, self.instance_forwards, strict=True):
            restore_forward(block, instance_forward)


class BlockCompiler:
    """Compiles the `forward` of blocks, so that those of one class and size share their compiled code.

    torch.compile keeps up to eight graphs for a code object, and runs any further variant eagerly. So each
    kind of call goes through a code object of its own, which leaves all eight for the shapes of batches.
    """

    def __init__(self, settings: Compile, device: torch.device) -> None:
        self.compile = partial(compile_with, settings=settings, device=device)
        self.compile(call_forward)  # This reports a wrong option before the run starts.
        self.callers: dict[Hashable, Callable[..., Any]] = {}

    def forward_of(self, block: nn.Module) -> Callable[..., Any]:
        """Return a replacement for the block's `forward`, which is compiled when it is first called."""
        shapes = tuple(parameter.shape for parameter in block.parameters())
        # torch.compile cannot trace a checkpoint whose function sets a variable, as some layers do.
        return wrapped_forward(block, lambda forward: partial(self.call, (type(block), shapes), forward))

    def call(self, block_kind: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a block's `forward` through the compiled code for this kind of call."""
        # The first block's input may need no gradient, and a batch without padding has None for its mask.
        kind = block_kind, *(getattr(value, "requires_grad", None) for value in (*args, *kwargs.values()))
        if kind not in self.callers:
            code = call_forward.__code__.replace(co_name=f"block_{len(self.callers)}")
            self.callers[kind] = self.compile(FunctionType(code, globals()))
        return call_with_plain_masks(self.callers[kind], forward, *args, **kwargs)


def call_forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
