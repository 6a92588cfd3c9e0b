"""Accepting the values that a library's code takes although its annotations leave them out."""

import inspect
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from concern.code_origin import is_labrig_file, is_user_module
from concern.config.libraries import derives_from, imported_member
from concern.config.markers import Role
from concern.config.nodes import KeyPath
from concern.config.registry import Component
from concern.config.value_types import (
    AcceptedTypes,
    ComponentType,
    ListType,
    MappingType,
    ScalarType,
    ValueType,
    parse_annotation,
)
from concern.roles import Dataset, IndexSampler, Stream

# Whatever takes one of these classes of `torch.utils.data` uses only the methods of the protocol.
TORCH_PROTOCOLS: dict[str, Any] = {
    "Dataset": Dataset,
    "IterableDataset": Annotated[Stream, Role("dataset")],
    "Sampler": IndexSampler,
}
# These keys of each library are annotated as whole numbers, but are only used as factors or divisors.
FRACTIONAL_KEYS = {"peft": {"lora_alpha", "alpha"}, "torch": {"T_max"}}
NUMBER_PLACEHOLDER = re.compile(r"\[number[^\]]*\]")  # as in peft's choice `pissa_niter_[number of iters]`


def is_from_library(component: Component) -> bool:
    """Return whether a class or a function is neither labrig's nor the user's."""
    module = sys.modules.get(getattr(component, "__module__", ""))
    file = getattr(module, "__file__", None)
    return file is not None and not (is_labrig_file(file) or is_user_module(module))


def is_listed(path: KeyPath, unchecked: Collection[str]) -> bool:
    """Return whether the experiment's list `unchecked` names a value, by its key or its dotted path."""
    return path[-1] in unchecked or ".".join(path) in unchecked


def parameter_types(component: Component, key: str, annotation: Any) -> AcceptedTypes:
    """Return the types of value that the parameter `key` of a component takes, given its annotation."""
    is_library = is_from_library(component)
    if annotation is int and is_library:
        library = component.__module__.partition(".")[0]
        annotation = int | float if key in FRACTIONAL_KEYS.get(library, ()) else int
    return widen(parse_annotation(annotation), is_library)


def widen(accepted_types: AcceptedTypes, is_library: bool) -> AcceptedTypes:
    """Return an annotation's `accepted_types`, each followed by the types that may be given in its place.

    `is_library` says that the annotation is a library's, which the user cannot correct.
    """
    types: list[ValueType] = []
    for value_type in accepted_types:
        if isinstance(value_type, ListType):
            value_type = replace(value_type, items=[widen(item, is_library) for item in value_type.items])
        elif isinstance(value_type, MappingType):
            value_type = replace(value_type, values=widen(value_type.values, is_library))
        types.append(value_type)
        if isinstance(value_type, ScalarType) and value_type.kind is Literal:
            types += numbered_choices(value_type)
        elif isinstance(value_type, ComponentType) and not (value_type.takes_class or value_type.supplied):
            types += stand_ins(value_type.wanted, is_library)
    return tuple(types)


def numbered_choices(literal: ScalarType) -> list[ScalarType]:
    """Return a type for each choice of a Literal that has a placeholder, which any whole number may fill."""
    types = []
    for choice in get_args(literal.annotation):
        if isinstance(choice, str) and len(parts := NUMBER_PLACEHOLDER.split(choice)) > 1:
            pattern = "[0-9]+".join(map(re.escape, parts))
            field = Field(pattern=f"^{pattern}$", description=f"`{'4'.join(parts)}`")
            types.append(ScalarType(Literal, Annotated[str, field]))
    return types


def stand_ins(wanted: type, is_library: bool) -> AcceptedTypes:
    """Return the types of component that serve in place of the class `wanted`, without deriving from it.

    A library that asks for one kind of module, as peft does for a `PreTrainedModel`, takes the user's own
    modules too. An abstract class is different, since it names the methods that are needed.
    """
    for name, protocol in TORCH_PROTOCOLS.items():
        if wanted is imported_member("torch.utils.data", name):
            return parse_annotation(protocol)
    module_class = imported_member("torch.nn", "Module")
    is_kind_of_module = wanted is not module_class and derives_from(wanted, "torch.nn", "Module")
    if is_library and is_kind_of_module and not inspect.isabstract(wanted):
        return (ComponentType(module_class),)
    return ()
