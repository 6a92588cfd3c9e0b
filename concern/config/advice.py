"""Hints for mistakes that are more than a misspelling. They affect only the text of error messages."""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from concern.config.compose import is_file
from concern.config.nodes import KeyPath, Origin, Scalar
from concern.config.plan import Call
from concern.config.registry import Component, Registry
from concern.config.signature import signature_of
from concern.config.value_types import ComponentType
from concern.files import display_path
from concern.other_tools import HYDRA_KEYS, PRECISIONS, SETTINGS

# labrig sets these arguments of torch's DataLoader itself.
MANAGED_LOADER_KEYS = (
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "worker_init_fn",
    "generator",
    "timeout",
)
TORCH_LOADER_ADVICE = (
    "`collate_fn` is called `collect_fn`, `multiprocessing_context` is `start_method`, "
    f"and labrig sees to {', '.join(MANAGED_LOADER_KEYS)}"
)


def misplaced_key_hint(
    key: str, call: Call, definitions: Collection[str], origin: Origin, match: str | None
) -> str | None:
    """Return advice for an unknown key that would be right in another place or spelling, or else None.

    Args:
        call: The constructor call that was given the key.
        definitions: The names that the experiment defines under `define`.
        origin: Where the key was written.
        match: The component's parameter whose name is most similar to `key`, if any is close.
    """
    if "." in key:
        return "nest the keys; a dotted path works only in an override"
    if call.name == "DataLoader" and key in (*MANAGED_LOADER_KEYS, "multiprocessing_context"):
        return f"remove it; of torch's keys, {TORCH_LOADER_ADVICE}"
    if call.name == "TrainSettings" and key == "data_loaders":
        return "write `data_loader`, for several as `{class: MixedLoaders, loaders: …}` or with ZippedLoaders"
    if key in definitions and not call.path and not origin.source.is_override:
        return f"change a definition under `define`, as `{{name: {key}, base: {key}, …}}`"
    paths = sorted(paths_accepting_key(key, call.component, call.path, depth=3), key=len)
    if paths and not (match and match.startswith(key)):
        return f"did you mean `{'.'.join(paths[0])}`?"
    return None


def other_tools_key_hint(key: str, call: Call, registry: Registry) -> str | None:
    """Return a hint with labrig's equivalent of a key from Lightning, Hydra or transformers, or None.

    A trainer option such as `max_steps` gets a hint only in labrig's own sections, such as `train`. Among the
    arguments of a model or a dataset, it probably means something else.
    """
    is_section = call.path == ("trainer",) or (
        inspect.isclass(call.component) and registry.is_settings(call.component)
    )
    if is_section and key in SETTINGS:
        place = " at the top level" if SETTINGS[key].isidentifier() else ""
        return f"use `{SETTINGS[key]}`{place}"
    return HYDRA_KEYS.get(key)


def hydra_override_hint(override: str, folders: Iterable[Path]) -> str | None:
    """Return a hint on how to write a Hydra-style override, such as `+a=1` or `~a`, in labrig, or None.

    Args:
        folders: Where to look for a config group, such as `model/big.yaml` for `model=big`.
    """
    key, _, value = override.lstrip("+~").partition("=")
    for folder in folders:
        for suffix in (".yaml", ".yml"):
            file = folder / key / f"{value}{suffix}"
            if is_file(file):
                return (
                    f"to lay that file over the others, write `{display_path(file)}` in place of `{override}`"
                )
    if override.startswith("~"):
        return f"write `{key}=null`"
    return "leave out the `+`" if override.startswith("+") else None


def sweep_hint(scalar: Scalar, path: KeyPath) -> str | None:
    """Return a hint to use `labrig sweep` if a flag or override has values like `1,2,3`, or else None."""
    source = scalar.origin.source
    if "," in scalar.text and (source.name == "flag" or (source.is_override and not scalar.quoted)):
        return f"give one value; for a run with each, use `labrig sweep FILE {'.'.join(path)}={scalar.text}`"
    return None


def paths_accepting_key(key: str, component: Component, path: KeyPath, depth: int) -> Iterator[KeyPath]:
    """Yield each key path at which `key` would be valid, in `component` or in the sections inside it.

    The paths are suggested to a user who wrote the key at the wrong level, such as `epochs` for
    `train.epochs`.

    Args:
        path: The key path of `component` itself.
        depth: How many levels of sections to search.
    """
    if depth == 0:
        return
    for name, parameter in signature_of(component).parameters.items():
        if name == key:
            yield (*path, name)
        for expected_type in (
            value_type for value_type in parameter.accepted_types if isinstance(value_type, ComponentType)
        ):
            if expected_type.supplied and key in dict(expected_type.supplied.annotation_overrides):
                yield (*path, f"{name}_args", key)
            elif inspect.isclass(expected_type.wanted) and not expected_type.role:
                yield from paths_accepting_key(key, expected_type.wanted, (*path, name), depth - 1)


def torch_loader_as_dict(loader: Any) -> str:
    """Return Python source for a dict of labrig's loader settings that matches a torch DataLoader.

    labrig does not accept a torch DataLoader, so its error message shows this dict as the replacement. The
    source refers to the DataLoader as `loader`.
    """
    keys: dict[str, Any] = {"dataset": "loader.dataset"}
    sampler_name = type(loader.sampler).__name__
    is_indexed_by_lists = loader.batch_sampler is None and hasattr(loader.sampler, "batch_size")
    if loader.batch_size is None and loader.batch_sampler is not None:
        keys["batch_sampler"] = "loader.batch_sampler"
    elif is_indexed_by_lists:
        keys["batch_sampler"] = "loader.sampler"
    else:
        keys |= {"batch_size": loader.batch_size or 1, "drop_last": loader.drop_last}
        if sampler_name == "SequentialSampler":
            keys["shuffle"] = "False"
        # For an iterable dataset, torch uses a private placeholder as the sampler.
        elif not sampler_name.startswith("_"):
            keys["sampler"] = "loader.sampler"
    if loader.batch_sampler is None and not is_indexed_by_lists:
        keys["collect_fn"] = "lambda samples: samples[0]"
    elif not str(getattr(loader.collate_fn, "__module__", "")).startswith("torch."):
        keys["collect_fn"] = "loader.collate_fn"
    if loader.num_workers:
        keys["num_workers"] = loader.num_workers
    return "{" + ", ".join(f'"{key}": {value}' for key, value in keys.items()) + "}"


def syntax_hint(scalar: Scalar) -> str | None:
    """Return the fix for a common slip, such as `None`, `bf16-mixed` or `key:value`, or else None."""
    if scalar.text in ("None", "none"):
        return "write `null`"
    if scalar.text in PRECISIONS:
        return f"write `{PRECISIONS[scalar.text]}`"
    if re.match(r"\w\w+:\S", scalar.text) and not scalar.quoted:
        return "put a space after the colon"
    return None
