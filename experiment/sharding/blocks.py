"""Choosing the blocks: the modules whose parameters are gathered only while they run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from concern.errors import InputError
from experiment.model.parameters import callable_members, outermost_matches, users_name

LARGE_LAYER = 1 << 18  # parameters. A smaller single layer is not worth messages of its own


def choose_blocks(model: nn.Module, patterns: Sequence[str] | None) -> list[nn.Module]:
    if patterns is None:
        ties = Ties(model)
        return [block for block in dict.fromkeys(repeated_blocks(model)) if not ties.leaving(block)]
    blocks = [one for one in outermost_matches(model, patterns, "sharding.modules") if size_of(one)]
    ties, names = Ties(model), {module: name for name, module in model.named_modules()}
    for block in blocks:
        if shared := ties.leaving(block):
            raise InputError(
                f"`sharding.modules`: `{users_name(model, names[block])}` shares `{shared[0]}` with a module "
                "outside it, so it cannot be gathered alone; leave it out, or name a module that holds both"
            )
    return blocks


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a list that are of the same class as another of its members."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    members = list(module.children())
    if is_list:
        members = [one for child in members for one in callable_members(child)]
    counts = Counter(type(one) for one in members if size_of(one))
    for member in members:
        if is_list and counts[type(member)] > 1 and is_worth_gathering(member):
            yield member
        else:
            yield from repeated_blocks(member)


def is_worth_gathering(module: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward:  # it only holds others
        return False
    return size_of(module) >= (1 if list(module.children()) else LARGE_LAYER)


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class Ties:
    """Counts the places from which the model reaches each parameter and module."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = Counter(one for _, one in model.named_parameters(remove_duplicate=False))
        self.modules = Counter(one for _, one in model.named_modules(remove_duplicate=False))

    def leaving(self, block: nn.Module) -> list[str]:
        """The block's parameters that the model also reaches without going through the block."""
        inside = Counter(one for _, one in block.named_parameters(remove_duplicate=False))
        return [
            name
            for name, one in block.named_parameters()
            if self.parameters[one] > inside[one] * self.modules[block]
        ]
