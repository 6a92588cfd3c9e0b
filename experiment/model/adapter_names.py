"""Checking that each name in the config of a new peft adapter matches a part of the model.

peft stops only if none of the targets matches, and skips any other name that does not.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from concern.errors import InputError, nearest
from experiment.model.peft_layers import WRAPPER_PART, peft_configs, tuner_layers
from structure.joined import users_module

# For a `task_type`, peft adds these to `modules_to_save`, whether or not the model has them.
PEFTS_HEADS = {"classifier", "score", "pre_classifier", "qa_outputs"}


def require_matching_names(model: nn.Module) -> None:
    """Raise InputError if a name in the config of a new adapter matches nothing, and so has no effect."""
    configs = peft_configs(model)
    if not configs or has_trained_lora(model, configs):
        return
    for config in configs:
        for key, name, candidates in unmatched_names(users_module(model), config):
            similar = nearest(name, sorted(item for item in candidates if item.count(".") == name.count(".")))
            fix = f"did you mean `{similar}`? If not, take it out" if similar else "take it out"
            raise InputError(
                f"the adapter's `{key}` has `{name}`, which matches no part that it may apply to; {fix}"
            )


def unmatched_names(model: nn.Module, config: Any) -> Iterator[tuple[str, str, set[str]]]:
    """Yield `(key, name, names that would match)` for each name in the config that matches nothing."""
    modules = endings_of(name for name, _ in model.named_modules(remove_duplicate=False))
    parameters = endings_of(name for name, _ in model.named_parameters(remove_duplicate=False))
    adapted = endings_of(
        name
        for owner, layer in tuner_layers(model)
        for name in [owner, *dict(layer.get_base_layer().named_parameters(owner))]
    )
    # A target that lies outside `layers_to_transform` gets no adapter, though the model has it.
    has_layer_list = getattr(config, "layers_to_transform", None) is not None
    saved = {*(getattr(config, "modules_to_save", None) or ())}
    for key, candidates, exempt in (
        ("target_modules", adapted | saved if has_layer_list else modules, default_targets(config)),
        ("exclude_modules", modules, set()),
        ("modules_to_save", modules, PEFTS_HEADS),
        ("target_parameters", parameters, set()),
        ("layers_to_transform", {name.partition(".")[0] for name in modules}, set()),
    ):
        if isinstance(names := getattr(config, key, None), set | list | tuple):
            yield from ((key, name, candidates) for name in sorted({*map(str, names)} - candidates - exempt))
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern, value in (getattr(config, key, None) or {}).items():
            # AdaLoRA keeps lists of its pruned ranks there.
            if isinstance(value, int | float) and not any(re.fullmatch(pattern, name) for name in adapted):
                yield key, pattern, adapted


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
    outputs = [part for _, layer in tuner_layers(model) for part in getattr(layer, "lora_B", {}).values()]
    weights = [part if isinstance(part, Tensor) else getattr(part, "weight", None) for part in outputs]
    return any(weight is not None and not weight.is_meta and weight.any() for weight in weights)
