"""Picking a model's parameters and modules by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from concern.errors import InputError, suggest
from structure.joined import Joined


def matching(pattern: str, names: Iterable[str], setting: str) -> list[str]:
    """The names that `pattern` matches, itself or as a module that holds them."""
    names = list(names)
    found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not found:
        # Suggest top-level modules first, then inner ones, then single parameters.
        modules = dict.fromkeys(name.rsplit(".", cut)[0] for cut in (99, 2, 1, 0) for name in names)
        raise InputError(f"`{setting}`: no parameter matches `{pattern}`; {suggest(pattern, modules)}")
    return found


def outermost_matches(model: nn.Module, patterns: Sequence[str], setting: str) -> list[nn.Module]:
    """A pattern matches a module's name or its class's. A list of modules stands for its members."""
    modules = {users_name(model, name): module for name, module in model.named_modules()}
    chosen: dict[nn.Module, None] = {}
    for pattern in patterns:
        found = [
            one for name, one in modules.items() if fnmatchcase(name, pattern) or class_name(one) == pattern
        ]
        if not found:
            choices = dict.fromkeys([*filter(None, modules), *map(class_name, modules.values())])
            raise InputError(f"`{setting}`: no module matches `{pattern}`; {suggest(pattern, choices)}")
        chosen |= dict.fromkeys(member for module in found for member in callable_members(module))
    inner = {one for module in chosen for one in module.modules() if one is not module}
    return [module for module in chosen if module not in inner]


def class_name(module: nn.Module) -> str:
    """As the user knows it: `fully_shard` swaps a module's class for a subclass."""
    bases = [base.__name__ for base in type(module).__bases__]
    return bases[-1] if bases[0] == "FSDPModule" else type(module).__name__


def callable_members(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [member for child in module.children() for member in callable_members(child)]
    return [module]


def users_name(model: nn.Module, name: str) -> str:
    """The name of a module within the user's own model, which the builder may have joined to a loss."""
    if isinstance(model, Joined) and name.partition(".")[0] == "module":
        return name.partition(".")[2]
    return name


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    """Those whose gradient is sparse. One that a dense layer shares gets a dense gradient."""
    sparse: set[Tensor] = set()
    dense: set[Tensor] = set()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(module.parameters(recurse=False))
    return sparse - dense


def parameter_rows(model: nn.Module, most: int = 20) -> list[list[str]]:
    """A table of the parameters in each of the model's modules."""
    total: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        module = name.partition(".")[0]
        if module not in total and len(total) >= most:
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
