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
        modules = dict.fromkeys(name.rsplit(".", cut)[0] for cut in (99, 2, 1, 0) for name in names)
        raise InputError(f"`{setting}`: no parameter matches `{pattern}`; {suggest(pattern, modules)}")
    return found


def freeze(model: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Stop training these parameters. Returns the norm layers among them, whose statistics must stop too."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = {parameters[name] for pattern in patterns for name in matching(pattern, parameters, "frozen")}
    for parameter in frozen:
        parameter.requires_grad_(False)
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return [norm for norm in norms if (own := set(norm.parameters())) and own <= frozen]


def parameter_rows(model: nn.Module, most: int = 20) -> list[list[str]]:
    """A table of the parameters in each of the model's modules."""
    total: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        module = name.partition(".")[0]
        module = module if module in total or len(total) < most else "(others)"
        total[module] += parameter.numel()
        trained[module] += parameter.numel() * parameter.requires_grad
    rows = [[module, f"{total[module]:,}", f"{trained[module]:,}"] for module in total]
    return [
        ["module", "parameters", "trained"],
        *rows,
        ["total", f"{total.total():,}", f"{trained.total():,}"],
    ]
