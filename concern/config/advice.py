"""Fixes for mistakes that are more than a misspelling."""

import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from concern.config.compose import is_file
from concern.config.nodes import KeyPath, Origin, Scalar
from concern.config.plan import Call
from concern.config.registry import Component, Registry
from concern.config.shapes import Slot
from concern.config.signature import signature_of
from concern.files import shown
from concern.other_tools import HYDRA_KEYS, PRECISIONS, SETTINGS

TORCH_LOADER = ("torch.utils.data.dataloader", "DataLoader")
SEEN_TO = ("pin_memory", "persistent_workers", "prefetch_factor", "worker_init_fn", "generator", "timeout")
TORCH_LOADER_KEYS = (
    "`collate_fn` is called `collect_fn`, `multiprocessing_context` is `start_method`, "
    f"and labrig sees to {', '.join(SEEN_TO)}"
)


def misplaced_key_hint(
    key: str, call: Call, definitions: Collection[str], origin: Origin, match: str | None
) -> str | None:
    """Where an unknown key belongs, if it is right in another place or spelling."""
    if "." in key:
        return "nest the keys; a dotted path works only in an override"
    if call.name == "DataLoader" and key in (*SEEN_TO, "multiprocessing_context"):
        return f"remove it; of torch's keys, {TORCH_LOADER_KEYS}"
    if call.name == "TrainSettings" and key == "data_loaders":
        return "write `data_loader`, for several as `{class: MixedLoaders, loaders: …}` or with ZippedLoaders"
    if key in definitions and not call.path and not origin.source.is_override:
        return f"change a definition under `define`, as `{{name: {key}, base: {key}, …}}`"
    paths = sorted(places_of(key, call.component, call.path, depth=3), key=len)
    if paths and not (match and match.startswith(key)):
        return f"did you mean `{'.'.join(paths[0])}`?"
    return None


def other_tools_key_hint(key: str, call: Call, registry: Registry) -> str | None:
    """In a model or a dataset, a key such as `max_steps` says nothing about the run, so it gets no hint."""
    is_section = call.path == ("trainer",) or (
        inspect.isclass(call.component) and registry.is_settings(call.component)
    )
    if is_section and key in SETTINGS:
        return f"use `{SETTINGS[key]}`" + (" at the top level" if SETTINGS[key].isidentifier() else "")
    return HYDRA_KEYS.get(key)


def hydra_override_hint(override: str, folders: Iterable[Path]) -> str | None:
    """For an override that was refused, if it means something to Hydra."""
    key, _, value = override.lstrip("+~").partition("=")
    for file in (folder / key / f"{value}{suffix}" for folder in folders for suffix in (".yaml", ".yml")):
        if is_file(file):
            return f"to lay that file over the others, write `{shown(file)}` in place of `{override}`"
    if override.startswith("~"):
        return f"write `{key}=null`"
    return "leave out the `+`" if override.startswith("+") else None


def sweep_hint(scalar: Scalar, path: KeyPath) -> str | None:
    source = scalar.origin.source
    if "," in scalar.text and (source.name == "flag" or (source.is_override and not scalar.quoted)):
        return f"give one value; for a run with each, use `labrig sweep FILE {'.'.join(path)}={scalar.text}`"
    return None


def is_key_of(key: str, component: Component | None) -> bool:
    return component is not None and key in signature_of(component).parameters


def places_of(key: str, component: Component, path: KeyPath, depth: int) -> Iterator[KeyPath]:
    if depth == 0:
        return
    for name, parameter in signature_of(component).parameters.items():
        if name == key:
            yield (*path, name)
        for slot in (shape for shape in parameter.shapes if isinstance(shape, Slot)):
            if slot.supplied and key in dict(slot.supplied.stricter):
                yield (*path, f"{name}_args", key)
            elif inspect.isclass(slot.wanted) and not slot.role:
                yield from places_of(key, slot.wanted, (*path, name), depth - 1)


def torch_loader_as_dict(loader: Any) -> str:
    """The keys that give the same kind of batches, as Python that refers to it as `loader`."""
    keys: dict[str, Any] = {"dataset": "loader.dataset"}
    order = type(loader.sampler).__name__
    if loader.batch_size is None and loader.batch_sampler is not None:
        keys["batch_sampler"] = "loader.batch_sampler"
    else:
        keys |= {"batch_size": loader.batch_size or 1, "drop_last": loader.drop_last}
        if order == "SequentialSampler":
            keys["shuffle"] = "False"
        elif not order.startswith("_"):  # as torch's stand-in for a stream's does
            keys["sampler"] = "loader.sampler"
    if loader.batch_sampler is None:
        keys["collect_fn"] = "lambda samples: samples[0]"
    elif not str(getattr(loader.collate_fn, "__module__", "")).startswith("torch."):
        keys["collect_fn"] = "loader.collate_fn"
    if loader.num_workers:
        keys["num_workers"] = loader.num_workers
    return "{" + ", ".join(f'"{key}": {value}' for key, value in keys.items()) + "}"


def syntax_hint(scalar: Scalar) -> str | None:
    """A habit from Python, the shell or Lightning."""
    if scalar.text in ("None", "none"):
        return "write `null`"
    if scalar.text in PRECISIONS:
        return f"write `{PRECISIONS[scalar.text]}`"
    if re.match(r"\w\w+:\S", scalar.text) and not scalar.quoted:
        return "put a space after the colon"
    return None
