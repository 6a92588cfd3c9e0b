"""Choosing the blocks, which are the modules whose parameters are gathered only while they run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from concern.errors import InputError
from experiment.model.parameters import callable_members, outermost_matches, users_name

MIN_LAYER_PARAMETERS = 1 << 18  # A single layer with fewer parameters is not worth its own all-gather.


def choose_blocks(model: nn.Module, patterns: Sequence[str] | None) -> list[nn.Module]:
    """Return the blocks: the modules to pass to `fully_shard`, which are gathered one at a time.

    They are the modules that match `patterns`, or the model's repeated modules if `patterns` is None. A
    module that shares a parameter with a module outside it cannot be a block. The default choice skips such a
    module, and InputError is raised if a pattern names it.
    """
    references = ReferenceCounts(model)
    if patterns is None:
        candidates = dict.fromkeys(repeated_blocks(model))
        return [block for block in candidates if not references.parameters_shared_outside(block)]
    matches = outermost_matches(model, patterns, "sharding.modules")
    blocks = [module for module in matches if count_parameters(module)]
    names = {module: name for name, module in model.named_modules()}
    for block in blocks:
        if shared := references.parameters_shared_outside(block):
            raise InputError(
                f"`sharding.modules`: `{users_name(model, names[block])}` shares `{shared[0]}` with a module "
                "outside it, so it cannot be gathered alone; leave it out, or name a module that holds both"
            )
    return blocks


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost repeated modules in `module`, such as a transformer's layers, to shard separately.

    A module is repeated if its ModuleList, ModuleDict or Sequential has another module of the same class.
    """
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    members = list(module.children())
    if is_container:
        members = [member for child in members for member in callable_members(child)]
    class_counts = Counter(type(member) for member in members if count_parameters(member))
    for member in members:
        if is_container and class_counts[type(member)] > 1 and is_worth_gathering(member):
            yield member
        else:
            yield from repeated_blocks(member)


def is_worth_gathering(module: nn.Module) -> bool:
    """Return whether `module` is worth its own all-gather as a separate FSDP module.

    It must have a `forward`, and be either a large single layer or a module with submodules and parameters.
    """
    if type(module).forward is nn.Module.forward:  # The module only holds other modules.
        return False
    has_submodules = bool(list(module.children()))
    return count_parameters(module) >= (1 if has_submodules else MIN_LAYER_PARAMETERS)


def count_parameters(module: nn.Module) -> int:
    """Return the number of elements in all the parameters of `module`."""
    return sum(parameter.numel() for parameter in module.parameters())


class ReferenceCounts:
    """The number of paths by which a model reaches each parameter and module. Tied weights have several."""

    def __init__(self, model: nn.Module) -> None:
        """Count under how many names each parameter and module is in the model. Tied weights have several."""
        self.parameters = count_paths_to_parameters(model)
        self.modules = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def parameters_shared_outside(self, block: nn.Module) -> list[str]:
        """Return the names of the block's parameters that are tied to a module outside the block."""
        paths_within_block = count_paths_to_parameters(block)
        return [
            name
            for name, parameter in block.named_parameters()
            if self.parameters[parameter] > paths_within_block[parameter] * self.modules[block]
        ]


def count_paths_to_parameters(module: nn.Module) -> Counter[nn.Parameter]:
    """Return, for each parameter, the number of names under which `module` holds it."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
