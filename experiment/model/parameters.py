"""Picking a model's parameters and modules by name."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from concern.errors import InputError, suggest
from structure.joined import Joined


def matching_names(pattern: str, names: Iterable[str], setting: str) -> list[str]:
    """Return the names that match a glob pattern, or that lie inside a module that matches it.

    For example, "encoder" matches "encoder.0.weight". Raise an InputError if nothing matches. `setting` is
    the experiment file's key that holds the pattern, for that error's message.
    """
    names = list(names)
    matches = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not matches:
        # Suggest top-level modules first, then inner ones, then single parameters.
        modules = dict.fromkeys(name.rsplit(".", cut)[0] for cut in (99, 2, 1, 0) for name in names)
        raise InputError(f"`{setting}`: no parameter matches `{pattern}`; {suggest(pattern, modules)}")
    return matches


def parameters_matching(model: nn.Module, pattern: str) -> set[Tensor]:
    """Return the parameters that a pattern matches, which are none for a layer that has only buffers."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    try:
        return {parameters[name] for name in matching_names(pattern, parameters, "frozen")}
    except InputError:
        return set()


def outermost_matches(model: nn.Module, patterns: Sequence[str], setting: str) -> list[nn.Module]:
    """Return the modules that the patterns match, except those inside another match.

    A pattern is a glob for a module's name, or the name of its class. A matching ModuleList or ModuleDict is
    replaced by its members. Raise an InputError if a pattern matches nothing. `setting` is the experiment
    file's key that holds the patterns, for that error's message.
    """
    modules = {users_name(model, name): module for name, module in model.named_modules()}
    matched_modules: dict[nn.Module, None] = {}
    for pattern in patterns:
        matches = [
            module
            for name, module in modules.items()
            if fnmatchcase(name, pattern) or class_name(module) == pattern
        ]
        if not matches:
            choices = dict.fromkeys([*filter(None, modules), *map(class_name, modules.values())])
            raise InputError(f"`{setting}`: no module matches `{pattern}`; {suggest(pattern, choices)}")
        matched_modules |= dict.fromkeys(member for module in matches for member in callable_members(module))
    inner_modules = {
        submodule for module in matched_modules for submodule in module.modules() if submodule is not module
    }
    return [module for module in matched_modules if module not in inner_modules]


def class_name(module: nn.Module) -> str:
    """Return the name of a module's original class, even if `fully_shard` has swapped in a subclass."""
    bases = type(module).__bases__
    is_swapped = bases[0] is getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return bases[-1].__name__ if is_swapped else type(module).__name__


def callable_members(module: nn.Module) -> list[nn.Module]:
    """Return the members of a ModuleList or ModuleDict, which has no `forward`, or else the module itself."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [member for child in module.children() for member in callable_members(child)]
    return [module]


def users_name(model: nn.Module, name: str) -> str:
    """Return a module's name as it is in the user's own model.

    The builder may wrap that model, with its loss, in a `Joined`. The wrapper's prefix is then removed, so
    "module.encoder" becomes "encoder".
    """
    if isinstance(model, Joined) and name.partition(".")[0] == "module":
        return name.partition(".")[2]
    return name


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    """Return the parameters whose gradient is sparse. A weight tied to a dense layer does not count."""
    sparse: set[Tensor] = set()
    dense: set[Tensor] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(module.parameters(recurse=False))
    return sparse - dense


def parameter_rows(model: nn.Module, max_modules: int = 20) -> list[list[str]]:
    """Return the rows of a table with the total and trainable parameter counts of each top-level module.

    Any modules after the first `max_modules` share one row.
    """
    total: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        module = name.partition(".")[0]
        if module not in total and len(total) >= max_modules:
            module = "(others)"
        total[module] += parameter.numel()
        if parameter.requires_grad:
            trained[module] += parameter.numel()
    rows = [[module, f"{total[module]:,}", f"{trained[module]:,}"] for module in total]
    return [
        ["module", "parameters", "trained"],
        *rows,
        ["total", f"{total.total():,}", f"{trained.total():,}"],
    ]
