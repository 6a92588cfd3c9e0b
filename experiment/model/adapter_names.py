"""Checking that a name in the config of a new peft adapter has not missed the part that it was meant for.

peft stops only if none of the targets matches, and skips any other name that does not. That is right for a
list that serves several kinds of model.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from concern.errors import InputError, nearest
from experiment.model.peft_layers import WRAPPER_PART, has_nonzero_lora, owners_of, peft_configs, tuner_layers
from structure.joined import users_module

log = logging.getLogger("labrig")

# For a `task_type`, peft adds these to `modules_to_save`, whether or not the model has them.
PEFTS_HEADS = {"classifier", "score", "pre_classifier", "qa_outputs"}
# These names of layers are widely used, though peft adapts few of them by default.
COMMON_TARGETS = {"k_proj", "o_proj", "out_proj", "gate_proj", "up_proj", "down_proj", "c_proj", "c_fc"}


def require_matching_names(model: nn.Module) -> None:
    """Raise InputError if a name in a new adapter's config matches nothing, but resembles a part left out."""
    configs = peft_configs(model)
    if not configs or has_trained_lora(model, configs):
        return
    for config in configs:
        skipped = []
        for key, name, left_out in unmatched_names(users_module(model), config):
            if meant := meant_part(name, left_out):
                fix = "take it out" if meant == name else f"did you mean `{meant}`? If not, take it out"
                raise InputError(
                    f"the adapter's `{key}` has `{name}`, which matches no part that it may apply to; {fix}"
                )
            skipped.append(f"`{name}`")
        if skipped:
            log.info(f"the adapter's config names {', '.join(skipped)}, which this model does not have")


def meant_part(name: str, left_out: set[str]) -> str | None:
    """Return the one of the names `left_out` for which `name` was probably meant, or None.

    A name that is usual in other kinds of model is not a misspelling. It can only be meant for a longer name
    that has all its letters in order, as `q_proj` is for `qkv_proj`.
    """
    candidates = sorted(item for item in left_out if item.count(".") == name.count("."))
    if name in usual_names():
        letters = ".*".join(map(re.escape, name))
        candidates = [item for item in candidates if re.search(letters, item)]
    return nearest(name, candidates)


def usual_names() -> set[str]:
    """Return the names of layers that peft adapts by default in any kind of model."""
    constants = vars(sys.modules["peft.utils.constants"])
    tables = [table for name, table in constants.items() if name.endswith("TARGET_MODULES_MAPPING")]
    return {name for table in tables for names in table.values() for name in names} | COMMON_TARGETS


def unmatched_names(model: nn.Module, config: Any) -> Iterator[tuple[str, str, set[str]]]:
    """Yield `(key, name, names of parts that the key leaves out)` for each name that matches nothing."""
    layers = dict(tuner_layers(model))
    modules = endings_of(name for name, _ in model.named_modules(remove_duplicate=False))
    parameter_names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    adapted = endings_of(
        name
        for owner, layer in layers.items()
        for name in [owner, *dict(layer.get_base_layer().named_parameters(owner))]
    )
    plain_names = [name for name in parameter_names if layers.keys().isdisjoint(owners_of(name))]
    plain_layers = endings_of(name.rpartition(".")[0] for name in plain_names)
    # A target that lies outside `layers_to_transform` gets no adapter, though the model has it.
    has_layer_list = getattr(config, "layers_to_transform", None) is not None
    saved = {*(getattr(config, "modules_to_save", None) or ())}
    targets = (adapted | saved if has_layer_list else modules | adapted) | default_targets(config)
    for key, matching, left_out in (
        ("target_modules", targets, plain_layers - adapted),
        ("exclude_modules", modules, adapted),
        ("modules_to_save", modules | PEFTS_HEADS, modules - adapted),
        ("target_parameters", endings_of(parameter_names), endings_of(plain_names)),
        ("layers_to_transform", {name.partition(".")[0] for name in modules}, set()),
    ):
        if isinstance(names := getattr(config, key, None), set | list | tuple):
            names = {*map(str, names)}
            yield from ((key, name, left_out - (names & matching)) for name in sorted(names - matching))
    for key in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, key, None) or {}
        for pattern, value in patterns.items():
            # AdaLoRA keeps lists of its pruned ranks there.
            if isinstance(value, int | float) and not any(re.fullmatch(pattern, name) for name in adapted):
                yield key, pattern, (adapted | plain_layers) - (adapted & patterns.keys())


def endings_of(names: Iterable[str]) -> set[str]:
    """Return each ending of the dotted names, without the parts that peft's wrappers add: `a.b` and `b`."""
    split_names = [WRAPPER_PART.sub("", name).split(".") for name in names]
    return {".".join(parts[start:]) for parts in split_names for start in range(len(parts))}


def default_targets(config: Any) -> set[str]:
    """Return the config's `target_modules` if they are peft's default for a kind of model, or else none."""
    targets = set(getattr(config, "target_modules", None) or ())
    name = f"TRANSFORMERS_MODELS_TO_{config.peft_type.value}_TARGET_MODULES_MAPPING"
    defaults = getattr(sys.modules["peft.utils.constants"], name, {})
    return targets if any(targets == set(usual) for usual in defaults.values()) else set()


def has_trained_lora(model: nn.Module, configs: list[Any]) -> bool:
    """Return whether a LoRA adapter that began at zero has been trained, so that its names are settled."""
    if not any(getattr(config, "init_lora_weights", None) in (True, "gaussian") for config in configs):
        return False
    return has_nonzero_lora(model)
