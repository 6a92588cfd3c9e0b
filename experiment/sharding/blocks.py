"""Choosing the blocks, which are the modules whose parameters are gathered only while they run."""

from collections import Counter
from collections.abc import Sequence

from torch import nn

from concern.errors import InputError
from experiment.model.blocks import count_parameters, repeated_blocks
from experiment.model.parameters import outermost_matches, users_name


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
