"""Finding a model among the weights of something that held it, such as a LightningModule."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError
from concern.files import shown
from concern.tensors import identical
from experiment.model.weights import compare, first_few, translated

log = logging.getLogger("labrig")

COMPILED = re.compile(r"(?<![^.])_orig_mod\.")  # torch.compile adds it wherever a module is compiled


def uncompiled(name: str) -> str:
    return COMPILED.sub("", name)


def without_prefix(model: nn.Module, weights: dict[str, Any], path: Path) -> dict[str, Any]:
    """The weights under the prefix with which most of them fit, if that is more than fit as they are."""

    def count_fitting(some: dict[str, Any]) -> int:
        return len(compare(model, translated(model, some))[0])

    own = {uncompiled(name): name for name in model.state_dict()}
    if (as_they_are := count_fitting(weights)) == len(own):
        return weights
    plain = {uncompiled(str(name)): value for name, value in weights.items()}
    parts = {prefix: part_under(prefix, plain, own) for prefix in likely_prefixes(plain, own)}
    counts = {prefix: count_fitting(part) for prefix, part in parts.items()}
    if (most := max(counts.values(), default=0)) <= as_they_are:
        return weights
    prefix, *rivals = sorted((one for one in parts if counts[one] == most), key=len)
    if prefix and not all(are_the_same(parts[prefix], parts[rival]) for rival in rivals):
        names = " and ".join(f"`{one}`" for one in [prefix, *rivals])
        raise InputError(
            f"{shown(path)} holds several sets of weights that fit this model equally well, under {names}; "
            f"save the one that you mean alone, as in `torch.save(module.{prefix}state_dict(), FILE)`"
        )
    dropped = [f"the prefix `{prefix}`"] if prefix else []
    if plain.keys() != weights.keys():
        dropped.append("torch.compile's `_orig_mod.`")
    if dropped:
        log.info(f"dropped {' and '.join(dropped)} from the names in {shown(path)}")
    if outside := [name for name in plain if not name.startswith(prefix)]:
        log.info(f"left out {len(outside)} without that prefix: {first_few(outside)}")
    return parts[prefix]


def likely_prefixes(names: Collection[str], own: Collection[str]) -> list[str]:
    """The empty one, and those that give half of their own names or of the model's. Fewer may be chance."""
    under: Counter[str] = Counter()
    known: Counter[str] = Counter()
    for name in names:
        for dot in re.finditer(r"\.", name):
            under[name[: dot.end()]] += 1
            known[name[: dot.end()]] += name[dot.end() :] in own
    return ["", *(prefix for prefix in under if 2 * known[prefix] >= min(under[prefix], len(own)))]


def part_under(prefix: str, weights: dict[str, Any], own: dict[str, str]) -> dict[str, Any]:
    part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    return {own.get(name, name): value for name, value in part.items()}


def are_the_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """As when one module is held under two names."""
    return all(identical(value, other.get(name)) for name, value in one.items() if isinstance(value, Tensor))
