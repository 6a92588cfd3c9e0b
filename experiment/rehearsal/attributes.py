"""Snapshots of the attributes of the user's components. Comparing two shows what a resume loses."""

import inspect
import math
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from concern.attributes import SCALAR_TYPES, PathAndValue, is_dunder, stored_attributes, walk_objects
from concern.code_origin import is_labrig_class, is_library_instance, is_user_class
from concern.config.plan import calls_in
from concern.digests import digest
from concern.snapshots import GENERATOR_TYPES
from experiment.checkpoints.components import is_stateful
from experiment.config import ExperimentConfig

# The part of the experiment that a component belongs to.
Section = Literal["data", "model", "validation", "other"]
# The kind of object that has an attribute. It decides which fix is suggested.
OwnerKind = Literal["metric", "library", "module", "stateful", "plain", "global"]

CONTAINER_TYPES = (Mapping, list, tuple, deque, set, frozenset)
# These are torch's internal attributes of every module and optimizer. A checkpoint covers them already.
MODULE_ATTRIBUTES = set(vars(nn.Module()))
OPTIMIZER_ATTRIBUTES = {"defaults", "state", "param_groups"}
MAX_DEPTH = 4
MAX_ITEMS = 1000  # A longer container is described by its length alone.
MAX_ELEMENTS = 1_000_000  # A larger tensor or array is described by its type alone.


@dataclass(frozen=True)
class Attribute:
    """One attribute of a component at one moment, in a form that can be compared between processes."""

    component: str  # This names the component and its place in the experiment file.
    section: Section
    name: str  # This is the path from the component, such as `norm.passes`.
    value: str  # This is the text of a number or string, or else the value's type and digest.
    owner_kind: OwnerKind
    is_generator: bool

    @property
    def key(self) -> tuple[str, str]:
        """The component and the attribute's name, which identify the same attribute in another snapshot."""
        return self.component, self.name

    @property
    def is_whole_number(self) -> bool:
        return self.value.removeprefix("-").isdigit()


def snapshot_attributes(
    config: ExperimentConfig, model: nn.Module, optimizers: dict[str, Any]
) -> list[Attribute]:
    """Return the current attributes of the built components, the model and the optimizers.

    The globals of the user's files that define those components are included. A rehearsal compares two such
    snapshots to find state that a resume loses.
    """
    sections = sections_of_calls(config)
    components = components_with_calls(config, model, optimizers)
    visited = {id(component) for _, component in components}
    attributes = []
    for call, component in components:
        values = [*component_values(component, visited), *global_values(component, config, visited)]
        section = sections.get(call, "other")
        for name, value, owner_kind in values:
            is_generator = isinstance(value, GENERATOR_TYPES)
            attributes.append(Attribute(str(call), section, name, describe(value), owner_kind, is_generator))
    return attributes[::-1]


def sections_of_calls(config: ExperimentConfig) -> dict[Any, Section]:
    """Map each constructor call in the config to its part of the experiment: data, model or validation.

    Calls that belong to none of the three are left out.
    """
    settings = config.settings
    # A call that is in several of these sections is assigned to the last.
    plans_by_section: dict[Section, list[Any]] = {
        "validation": [settings.validation.call, settings.structure.call],
        "model": [settings.structure.builder],
        "data": [settings.train.data_loader.call],
    }
    return {call: section for section, plans in plans_by_section.items() for call in calls_in(plans)}


def components_with_calls(
    config: ExperimentConfig, model: nn.Module, optimizers: dict[str, Any]
) -> list[tuple[Any, Any]]:
    """Return a `(constructor call, component)` pair for each component of the run, the last built first.

    The model and the optimizers are included. The call shows where the experiment file defines the component.
    """
    scheduler = config.settings.train.scheduler
    main_optimizer_call = scheduler.optimizer or config.settings.trainer
    pairs: list[tuple[Any, Any]] = list(config.construction.built.items())
    pairs.append((config.settings.structure.builder, model))
    for name, optimizer in optimizers.items():
        pairs.append((scheduler.parts.get(name, main_optimizer_call), optimizer))
    return list({id(component): (call, component) for call, component in reversed(pairs)}.values())


def component_values(component: Any, visited: set[int]) -> Iterator[tuple[str, Any, OwnerKind]]:
    """Yield the path, the value and the kind of owner of each piece of data that a component holds.

    The objects whose ids are in `visited` are left out, and those that are met here are added to it.
    """
    owners = walk_objects(
        [("", component)], inner_objects, max_depth=MAX_DEPTH, restart_depth_at=nn.Module, visited=visited
    )
    for prefix, owner in owners:
        for name, value in compared_attributes(owner).items():
            if is_data(value):
                yield prefix + name, value, kind_of_owner(owner, name)


def inner_objects(prefix: str, owner: Any) -> Iterator[PathAndValue]:
    """Yield `(path prefix, object)` for each submodule and other object in `owner` to search for attributes.

    Plain data, functions, classes and Python modules are not searched. `prefix` is the dotted path of
    `owner`.
    """
    if isinstance(owner, nn.Module):
        yield from ((f"{prefix}{name}.", child) for name, child in owner.named_children())
    for name, value in compared_attributes(owner).items():
        is_code = inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type | partial)
        if not is_code and not is_data(value):
            yield f"{prefix}{name}.", value


def compared_attributes(owner: Any) -> dict[str, Any]:
    """Return the attributes of `owner` that a rehearsal compares, by name, including class attributes.

    torch's internal attributes are left out. An instance of one of labrig's own classes gives an empty dict,
    since those classes are known to resume correctly.
    """
    cls = type(owner)
    if is_labrig_class(cls):
        return {}
    attributes: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base is cls or is_user_class(base):
            attributes |= vars(base)
    attributes |= stored_attributes(owner)
    left_out: set[str] = set()
    if isinstance(owner, nn.Module):
        left_out = MODULE_ATTRIBUTES
    elif isinstance(owner, Optimizer):
        left_out = OPTIMIZER_ATTRIBUTES
    return {name: value for name, value in attributes.items() if name not in left_out and not is_dunder(name)}


def kind_of_owner(owner: Any, name: str) -> OwnerKind:
    """Classify the object that has the attribute `name`. The kind selects the fix that a message suggests."""
    if any(is_library_instance(owner, "torchmetrics", cls) for cls in ("Metric", "MetricCollection")):
        return "metric"
    if name.startswith("_") and not is_user_class(type(owner)):
        return "library"
    if isinstance(owner, nn.Module):
        return "module"
    return "stateful" if is_stateful(owner) else "plain"


def global_values(
    component: Any, config: ExperimentConfig, visited: set[int]
) -> Iterator[tuple[str, Any, OwnerKind]]:
    """Yield `(name, value, "global")` for each global with data in the file that defines `component`.

    Only the user's own files are read, and each only once: its module's id is added to `visited`.
    """
    module = sys.modules.get(type(component).__module__)
    if id(module) in visited or Path(getattr(module, "__file__", None) or "") not in config.code:
        return
    visited.add(id(module))
    for name, value in vars(module).items():
        if is_data(value) and not is_dunder(name):
            yield name, value, "global"


def is_data(value: Any) -> bool:
    """Return whether `value` is data that a rehearsal compares between runs.

    That is a scalar, a random generator, a tensor, an array, or a container of those. A path does not count,
    since each dry run has a different folder.
    """
    if isinstance(value, CONTAINER_TYPES):
        if len(value) > MAX_ITEMS:
            return True
        items = value.values() if isinstance(value, Mapping) else value
        return all(isinstance(item, CONTAINER_TYPES) or is_data(item) for item in items)
    if isinstance(value, PurePath):
        return False
    return isinstance(value, (*SCALAR_TYPES, *GENERATOR_TYPES, torch.Tensor, np.ndarray))


def describe(value: Any) -> str:
    """Return a short text by which a value is compared between runs, such as `0.5` or `a list of 3 #1a2b3c`.

    A very large value gets no digest, so a change in its content goes unnoticed.
    """
    if isinstance(value, SCALAR_TYPES):
        return f"{value!s:.40}"
    if isinstance(value, CONTAINER_TYPES):
        is_large = len(value) > MAX_ITEMS
        description = f"a {type(value).__name__} of {len(value)}"
    else:
        is_large = math.prod(getattr(value, "shape", ())) > MAX_ELEMENTS
        description = f"a {type(value).__name__}"
    if is_large:
        return description
    return f"{description} #{digest(value, thorough=True) % 16**6:06x}"
