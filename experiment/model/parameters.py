"""Picking a model's parameters by name."""

from collections import Counter
from collections.abc import Iterable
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
