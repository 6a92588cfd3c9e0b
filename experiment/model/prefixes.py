"""Finding a model's weights in the state dict of a wrapper, such as a LightningModule."""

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
    """Return saved weights without the prefix that a wrapper, such as a LightningModule, added to the names.

    For example, "model.fc.weight" becomes "fc.weight". The prefix that makes the most weights fit the model
    is removed, and weights without that prefix are dropped. If no prefix makes more weights fit, they are
    returned unchanged. Raise an InputError if different weights fit equally well under several prefixes.
    `path` is the file that they came from, for messages.
    """

    def count_fitting(candidate_weights: dict[str, Any]) -> int:
        """Return how many of the weights have a name and a shape that fit the model."""
        fitting, _ = compare_weights(model, translate_weights(model, candidate_weights))
        return len(fitting)

    model_names = {without_compile_prefix(name): name for name in model.state_dict()}
    unchanged_count = count_fitting(weights)
    if unchanged_count == len(model_names):
        return weights
    plain_weights = {without_compile_prefix(str(name)): value for name, value in weights.items()}
    prefixes = likely_prefixes(plain_weights, model_names)
    parts = {prefix: weights_under(prefix, plain_weights, model_names) for prefix in prefixes}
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
    """Return the prefixes, such as "model.", under which a file may hold the model's weights.

    `file_names` are the keys of the saved state dict, and `model_names` are the model's keys. The empty
    prefix is always included. Any other prefix qualifies if removing it yields enough of the model's keys: at
    least half of the keys with that prefix, or half of the model's keys. Fewer could match by chance.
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


def weights_under(prefix: str, weights: dict[str, Any], model_names: dict[str, str]) -> dict[str, Any]:
    """Return the weights whose names start with `prefix`, renamed to the model's names for them.

    The prefix is removed. `model_names` then restores any `_orig_mod.` that torch.compile has added to the
    model's names: it maps each plain name to the model's actual name.
    """
    part = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    return {model_names.get(name, name): value for name, value in part.items()}


def have_same_tensors(weights: dict[str, Any], other_weights: dict[str, Any]) -> bool:
    """Return whether `other_weights` has an identical tensor under the name of each tensor in `weights`.

    That is so when a wrapper holds the same module under two attributes.
    """
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return all(is_identical(tensor, other_weights.get(name)) for name, tensor in tensors.items())
