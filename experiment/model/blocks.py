"""Finding a model's repeated blocks, such as a transformer's layers, to shard or compile one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from experiment.model.parameters import callable_members, class_name, outermost_matches

MIN_LAYER_PARAMETERS = 1 << 18  # A single layer with fewer parameters is not worth being a block.


def choose_blocks(model: nn.Module, setting: bool | Sequence[str], key: str = "") -> list[nn.Module]:
    """Return the modules that a setting names, or for True the repeated blocks. `key` is for messages."""
    if isinstance(setting, bool):
        return list(dict.fromkeys(repeated_blocks(model))) if setting else []
    return outermost_matches(model, setting, key)


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost repeated modules in `module`, such as a transformer's layers.

    A module is repeated if its ModuleList, ModuleDict or Sequential has another module of the same class.
    """
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    members = list(module.children())
    if is_container:
        members = [member for child in members for member in callable_members(child)]
    class_counts = Counter(type(member) for member in members if count_parameters(member))
    for member in members:
        if is_container and class_counts[type(member)] > 1 and can_be_block(member):
            yield member
        else:
            yield from repeated_blocks(member)


def can_be_block(module: nn.Module) -> bool:
    """Return whether `module` is worth an all-gather or a compiled graph of its own.

    It must have a `forward`, and be either a large single layer or a module with submodules and parameters.
    """
    if type(module).forward is nn.Module.forward:  # The module only holds other modules.
        return False
    has_submodules = bool(list(module.children()))
    return count_parameters(module) >= (1 if has_submodules else MIN_LAYER_PARAMETERS)


def count_parameters(module: nn.Module) -> int:
    """Return the number of elements in all the parameters of `module`."""
    return sum(parameter.numel() for parameter in module.parameters())


def describe_blocks(blocks: list[nn.Module]) -> str:
    """Return the number of blocks of each class, as in `30 × LlamaDecoderLayer`."""
    return ", ".join(f"{count} × {name}" for name, count in Counter(map(class_name, blocks)).items())
