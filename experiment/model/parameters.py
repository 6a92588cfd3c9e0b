"""Picking a model's parameters by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from concern.errors import InputError, suggest


def matching(pattern: str, names: Iterable[str], setting: str) -> list[str]:
    """The names that `pattern` matches, itself or as a module that holds them."""
    names = list(names)
    found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not found:
        # Suggest top-level modules first, then inner ones, then single parameters.
        modules = dict.fromkeys(name.rsplit(".", cut)[0] for cut in (99, 2, 1, 0) for name in names)
        raise InputError(f"`{setting}`: no parameter matches `{pattern}`; {suggest(pattern, modules)}")
    return found


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Stop training these parameters, and stop the running statistics of the norm layers among them."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = {parameters[name] for pattern in patterns for name in matching(pattern, parameters, "frozen")}
    for parameter in frozen:
        parameter.requires_grad_(False)
    for module in model.modules():
        own = set(module.parameters()) if getattr(module, "track_running_stats", False) else None
        if own and own <= frozen:
            module.eval()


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
