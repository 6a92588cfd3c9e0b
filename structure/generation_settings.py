"""Settings for generation, such as `num_beams`, that are given where transformers 4 took them.

That was a model's `config`, or the keywords of `from_pretrained`. transformers 5 trains a model with such a
config, but refuses to save it or to generate with it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from concern.code_origin import is_library_instance
from concern.errors import InputError


def generation_keys(keys: Iterable[str]) -> list[str]:
    """Return those of `keys` that a generation config has, and that a model's config discards."""
    import transformers

    known = vars(transformers.GenerationConfig()).keys() - {"use_cache"}  # A forward pass reads that one too.
    candidates = [key for key in keys if key in known and not key.startswith("_")]
    return [key for key in candidates if not hasattr(transformers.PreTrainedConfig(**{key: False}), key)]


@contextmanager
def generation_settings_moved(module: nn.Module) -> Iterator[None]:
    """Move the generation settings in the config of each model in `module` to its generation config.

    They are put back afterwards, since the user's own code may read them.
    """
    with ExitStack() as restoring:
        for model in module.modules():
            if is_library_instance(model, "transformers", "PreTrainedModel"):
                move_settings(model, restoring)
        yield


def move_settings(model: Any, restoring: ExitStack) -> None:
    """Move one model's settings, and have `restoring` undo that."""
    config, generation = model.config, getattr(model, "generation_config", None)
    own_keys = {field.name for field in dataclasses.fields(config)}  # An example is the `top_k` of experts.
    for key in generation_keys(vars(config).keys() - own_keys):
        value = getattr(config, key)
        if value is None:
            continue
        restoring.callback(setattr, config, key, value)
        delattr(config, key)
        if generation is not None:
            restoring.callback(setattr, generation, key, getattr(generation, key, None))
            setattr(generation, key, value)


def explain_generation_keys(component: Callable[..., Any]) -> Callable[..., Any]:
    """Return transformers' `from_pretrained` with a clear error for generation settings, or `component`."""
    is_transformers = str(getattr(component, "__module__", "")).startswith("transformers.")
    if is_transformers and getattr(component, "__name__", None) == "from_pretrained":
        return partial(load_or_explain, component)
    return component


def load_or_explain(load: Callable[..., Any], /, *positional: Any, **arguments: Any) -> Any:
    """Return the result of `load`. If it rejects its arguments, say where any generation settings belong."""
    try:
        return load(*positional, **arguments)
    except TypeError as error:
        if not (keys := generation_keys(arguments)):
            raise
        raise InputError(
            f"{error}; give settings for generation ({', '.join(keys)}) to the model's `generation_config: "
            "{class: transformers.GenerationConfig.from_pretrained, pretrained_model_name: ..., "
            f"{keys[0]}: ...}}`"
        ) from None
