"""Finding a model among the weights of something that held it, such as a LightningModule."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError
from concern.files import display_path
from concern.tensors import is_identical
from experiment.model.weights import compare_weights, first_few, translate_weights

log = logging.getLogger("labrig")

COMPILE_PREFIX = re.compile(r"(?<![^.])_orig_mod\.")  # torch.compile adds it wherever a module is compiled.


def without_compile_prefix(name: str) -> str:
    """Return the name that a weight would have if no module around it had been compiled."""
    return COMPILE_PREFIX.sub("", name)


def without_prefix(model: nn.Module, weights: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the weights under the prefix with which most of them fit the model, without that prefix.

    The weights are returned as they are if no prefix makes more of them fit. Raise an InputError if different
    weights fit equally well under several prefixes. `path` is the file, for messages.
    """

    def count_fitting(candidate_weights: dict[str, Any]) -> int:
        return len(compare_weights(model, translate_weights(model, candidate_weights))[0])

    model_names = {without_compile_prefix(name): name for name in model.state_dict()}
    unchanged_count = count_fitting(weights)
    if unchanged_count == len(model_names):
        return weights
    plain_weights = {without_compile_prefix(str(name)): value for name, value in weights.items()}
    prefixes = likely_prefixes(plain_weights, model_names)
    parts = {prefix: part_under(prefix, plain_weights, model_names) for prefix in prefixes}
    counts = {prefix: count_fitting(part) for prefix, part in parts.items()}
    best_count = max(counts.values())
    if best_count <= unchanged_count:
        return weights
    prefix, *rivals = sorted((prefix for prefix in parts if counts[prefix] == best_count), key=len)
    if prefix and not all(have_same_tensors(parts[prefix], parts[rival]) for rival in rivals):
        names = " and ".join(f"`{name}`" for name in [prefix, *rivals])
        raise InputError(
            f"{display_path(path)} holds several sets of weights that fit this model equally well, "
            f"under {names}; "
            f"save the one that you mean alone, as in `torch.save(module.{prefix}state_dict(), FILE)`"
        )
    dropped_parts = [f"the prefix `{prefix}`"] if prefix else []
    if plain_weights.keys() != weights.keys():
        dropped_parts.append("torch.compile's `_orig_mod.`")
    if dropped_parts:
        log.info(f"dropped {' and '.join(dropped_parts)} from the names in {display_path(path)}")
    if other_names := [name for name in plain_weights if not name.startswith(prefix)]:
        log.info(f"left out {len(other_names)} without that prefix: {first_few(other_names)}")
    return parts[prefix]


def likely_prefixes(file_names: Collection[str], model_names: Collection[str]) -> list[str]:
    """Return the empty prefix, and each prefix of the file's names under which the model may lie.

    Without such a prefix, half of the names under it are the model's, or make up half of the model's names.
    Fewer could agree by chance.
    """
    name_counts: Counter[str] = Counter()
    match_counts: Counter[str] = Counter()
    for name in file_names:
        for dot in re.finditer(r"\.", name):
            prefix, rest = name[: dot.end()], name[dot.end() :]
            name_counts[prefix] += 1
            match_counts[prefix] += rest in model_names
    prefixes = [""]
    for prefix, name_count in name_counts.items():
        if 2 * match_counts[prefix] >= min(name_count, len(model_names)):
            prefixes.append(prefix)
    return prefixes


def part_under(prefix: str, weights: dict[str, Any], model_names: dict[str, str]) -> dict[str, Any]:
    """Return the weights whose names start with the prefix, under the names that the model has for them.

    `model_names` maps each of the model's names without torch.compile's prefix to the name itself.
    """
    part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    return {model_names.get(name, name): value for name, value in part.items()}


def have_same_tensors(weights: dict[str, Any], other_weights: dict[str, Any]) -> bool:
    """Return whether each tensor in `weights` is in `other_weights` too, as when one module has two names."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return all(is_identical(tensor, other_weights.get(name)) for name, tensor in tensors.items())
