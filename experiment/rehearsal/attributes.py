"""What the user's components hold at one moment. Comparing two moments shows what a resume loses."""

import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from concern.config.forwarding import is_torchmetrics
from concern.config.plan import calls_in
from experiment.checkpoints.components import is_stateful
from experiment.config import ExperimentConfig
from experiment.rehearsal.digests import CONTAINERS, GENERATORS, PLAIN, digest

Part = Literal["data", "model", "validation", "other"]

OWN_PACKAGES = ("concern", "data", "experiment", "structure")
OWN_FOLDER = Path(__file__).resolve().parents[2]
TORCHS_OWN = {*vars(nn.Module()), "defaults", "state", "param_groups"}  # of a module and of an optimizer
MOST_ITEMS, MOST_ELEMENTS, DEEPEST = 1000, 1_000_000, 3


@dataclass(frozen=True)
class Attribute:
    component: str  # with its place in the file
    part: Part
    name: str  # within the component
    value: str  # a number as it is, and anything else as its kind and digest
    holder: Literal["metric", "library", "module", "stateful", "plain", "global"]
    is_generator: bool

    @property
    def key(self) -> tuple[str, str]:
        return self.component, self.name

    @property
    def is_whole_number(self) -> bool:
        return self.value.removeprefix("-").isdigit()


def attributes_of(config: ExperimentConfig, model: nn.Module, optimizers: dict[str, Any]) -> list[Attribute]:
    sections: dict[Part, list[Any]] = {
        "validation": [config.settings.validation.call, config.settings.structure.call],
        "model": [config.settings.structure.builder],
        "data": [config.settings.train.data_loader.call],
    }
    parts = {call: part for part, plans in sections.items() for call in calls_in(plans)}  # the last wins
    roots: list[tuple[Any, Any]] = [
        *config.construction.built.items(),
        (config.settings.structure.builder, model),
    ]
    parts_of_model = config.settings.train.scheduler.parts
    main = config.settings.train.scheduler.optimizer or config.settings.trainer
    roots += [(parts_of_model.get(name, main), optimizer) for name, optimizer in optimizers.items()]
    seen = {id(built) for _, built in roots}
    found = []
    for call, built in {id(built): (call, built) for call, built in reversed(roots)}.values():
        for name, value, holder in [*leaves(built, "", seen, DEEPEST), *globals_of(built, config, seen)]:
            is_generator = isinstance(value, GENERATORS)
            found.append(
                Attribute(str(call), parts.get(call, "other"), name, shown(value), holder, is_generator)
            )
    return found[::-1]


def file_of(value: Any) -> str:
    return getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""


def is_labrigs(value: Any) -> bool:
    return any(Path(file_of(value)).is_relative_to(OWN_FOLDER / package) for package in OWN_PACKAGES)


def kind_of_holder(owner: Any, name: str) -> str:
    if any(map(is_torchmetrics, type(owner).__mro__)):
        return "metric"
    if name.startswith("_") and "site-packages" in Path(file_of(owner)).parts:
        return "library"
    if isinstance(owner, nn.Module):
        return "module"
    return "stateful" if is_stateful(owner) else "plain"


def leaves(owner: Any, prefix: str, seen: set[int], depth: int) -> Iterator[tuple[str, Any, Any]]:
    """The name, the value and the kind of holder of what an object keeps, down through its own objects."""
    inner: dict[str, Any] = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
    if not is_labrigs(owner):
        for name, value in (vars(type(owner)) | getattr(owner, "__dict__", {})).items():
            if name in TORCHS_OWN or name.startswith("__"):
                continue
            if is_value(value):
                yield prefix + name, value, kind_of_holder(owner, name)
            elif depth and not (
                inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
            ):
                inner[name] = value
    for name, value in inner.items():
        if id(value) not in seen:
            seen.add(id(value))
            yield from leaves(value, f"{prefix}{name}.", seen, depth - (not isinstance(value, nn.Module)))


def globals_of(component: Any, config: ExperimentConfig, seen: set[int]) -> Iterator[tuple[str, Any, Any]]:
    """Those of the component's file, if it is one of the user's."""
    module = sys.modules.get(type(component).__module__)
    if id(module) in seen or Path(getattr(module, "__file__", None) or "") not in config.code:
        return
    seen.add(id(module))
    for name, value in vars(module).items():
        if is_value(value) and not name.startswith("__"):
            yield name, value, "global"


def is_value(value: Any) -> bool:
    if isinstance(value, CONTAINERS):  # one that holds other objects, such as optimizers, is not followed
        items = value.values() if hasattr(value, "values") else value
        return len(value) > MOST_ITEMS or all(
            isinstance(item, CONTAINERS) or is_value(item) for item in items
        )
    return isinstance(value, (*PLAIN, *GENERATORS, torch.Tensor, np.ndarray))


def shown(value: Any) -> str:
    if isinstance(value, PLAIN):
        return f"{value!s:.40}"
    if isinstance(value, CONTAINERS):
        is_large = len(value) > MOST_ITEMS
        kind = f"a {type(value).__name__} of {len(value)}"
    else:
        is_large = math.prod(getattr(value, "shape", ())) > MOST_ELEMENTS
        kind = f"a {type(value).__name__}"
    return kind if is_large else f"{kind} #{digest(value)[:6]}"
