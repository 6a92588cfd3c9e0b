"""Type annotations, parsed into a simple form for the config check, `labrig list` and the JSON Schema.

An annotation becomes a tuple of ValueTypes, one for each member of its union. A ValueType describes a scalar,
a list, a mapping, a component, or any value at all.
"""

import contextlib
import enum
import inspect
import os
import re
import sys
import types
import typing
from collections import abc
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, TypeAdapter

from concern.config.libraries import imported_member
from concern.config.markers import NoEffect, Role, SuppliedArguments, find_marker
from concern.roles import ROLES

TYPE_WORDS = {
    type(None): "null",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    PurePath: "a path",
}
BOUND_WORDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
    "multipleOf": "a multiple of",
}
SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class ValueType:
    """One type of value that a parameter accepts. Its `str` describes the type for error messages."""


AcceptedTypes = tuple[ValueType, ...]  # There is one entry for each member of an annotation's union.


class AnyType(ValueType):
    """The type of a parameter without a usable annotation, which accepts any value."""

    def __str__(self) -> str:
        return "any value"


ANYTHING = AnyType()


@dataclass(eq=False)
class ScalarType(ValueType):
    """The type of a single value, such as a number, a path or a choice, which pydantic checks.

    Args:
        kind: The plain type, such as `int`.
        annotation: The type with its constraints.
    """

    kind: Any
    annotation: Any

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        """The pydantic validator for the annotation."""
        return TypeAdapter(self.annotation)

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The annotation's JSON Schema, without its title and format."""
        schema = self.adapter.json_schema()
        return {key: value for key, value in schema.items() if key not in ("title", "format")}

    def __str__(self) -> str:
        """Return words for the accepted values, such as "a whole number (above 0)" or a list of choices."""
        if self.kind not in TYPE_WORDS:
            choices = self.schema.get("enum", [])
            if not choices and "const" in self.schema:
                choices = [self.schema["const"]]
            words = [f"`{str(choice).lower() if isinstance(choice, bool) else choice}`" for choice in choices]
            return " or ".join(words) or self.schema.get("description", "a value")
        bounds = [f"{words} {self.schema[key]:g}" for key, words in BOUND_WORDS.items() if key in self.schema]
        noun = TYPE_WORDS[self.kind]
        return f"{noun} ({', '.join(bounds)})" if bounds else noun


@dataclass(eq=False)
class ListType(ValueType):
    """The type of a value that a file writes as a list, such as `list[int]` or `tuple[int, int]`.

    Args:
        items: The accepted types for each position if the length is fixed. Otherwise there is one entry,
            which applies to all items.
        container: The callable that converts the list to the argument's value, such as `tuple` or
            `torch.tensor`.
        constraints: pydantic's constraints on the whole list, such as a minimum length.
    """

    items: list[AcceptedTypes]
    has_fixed_length: bool
    container: Any
    constraints: tuple[Any, ...] = ()

    def __str__(self) -> str:
        kinds = list(dict.fromkeys(map(describe_types, self.items)))
        text = f"a list of {len(self.items)}" if self.has_fixed_length else "a list"
        if len(kinds) == 1 and kinds[0] != str(ANYTHING):
            text += f", each {kinds[0]}"
        return text


@dataclass(eq=False)
class MappingType(ValueType):
    """The type of a plain dict, given by the accepted types of its keys and of its values."""

    keys: AcceptedTypes
    values: AcceptedTypes

    def __str__(self) -> str:
        if self.values == (ANYTHING,):
            return "a mapping"
        return f"a mapping to {describe_types(self.values)}"


@dataclass(eq=False)
class ComponentType(ValueType):
    """The type of a parameter that takes a component: an object that the file describes by class and keys.

    Args:
        wanted: The base class or protocol that the component must have.
        role: The kind of component, such as "optimizer" or "dataset", and how it may be written.
        supplied: The arguments that labrig passes to the component later, such as an optimizer's `params`.
        takes_class: Whether the annotation is `type[X]`, so that the class itself is passed.
    """

    wanted: type
    role: Role | None = None
    supplied: SuppliedArguments | None = None
    takes_class: bool = False

    def __str__(self) -> str:
        if self.wanted is object:
            return "a component"
        noun = with_article(self.topic)
        return f"{noun} class" if self.takes_class else noun

    @property
    def topic(self) -> str:
        """The name of this type in messages and in `labrig list`: its role, or else its class's name."""
        return self.role.name if self.role else self.wanted.__name__

    @property
    def methods(self) -> list[str] | None:
        """The methods that the wanted protocol or Callable requires, or None if a base class is wanted."""
        if self.wanted is abc.Callable:  # type: ignore[comparison-overlap]
            return ["__call__"]
        if not is_protocol(self.wanted):
            return None
        members = vars(self.wanted).items()
        return [
            name
            for name, value in members
            if inspect.isfunction(value) and value.__name__ == name != "__init__"
        ]

    def missing_methods(self, cls: type) -> list[str]:
        """Return the required methods that the instances of `cls` would lack.

        If one method is enough, as for a hook, and `cls` has one, the list is empty.
        """
        # `hasattr(cls, "__call__")` is true for every class, so the methods are looked up along the MRO.
        owners = [base for base in cls.__mro__ if base is not self.wanted]
        missing = [name for name in self.methods or () if not any(name in vars(base) for base in owners)]
        has_some_method = missing != self.methods
        return [] if self.any_method_suffices and has_some_method else missing

    @property
    def accepts_db_forms(self) -> bool:
        """Whether the component may also be written as `[Name, args…]` or `{cls: Name, …}`, as DB does."""
        return self.role is not None and self.role.listed

    @property
    def any_method_suffices(self) -> bool:
        """Whether a component needs only one of the protocol's methods, as a hook does."""
        return getattr(self.wanted, "any_method_suffices", False)


NULL = ScalarType(type(None), None)


def is_protocol(cls: type) -> bool:
    """Return whether `cls` is a Protocol itself, and not merely a class that implements one."""
    return (
        typing.Protocol in cls.__bases__ or imported_member("typing_extensions", "Protocol") in cls.__bases__
    )


def parse_annotation(annotation: Any, metadata: tuple[Any, ...] = ()) -> AcceptedTypes:
    """Return the types of value that a parameter's annotation accepts, one for each member of its union.

    The config check validates the file's values against the result. For example, `int | list[int]` gives a
    ScalarType and a ListType.

    Args:
        metadata: The markers and constraints of any `Annotated` around the annotation.
    """
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation in (None, type(None)):
        return (NULL,)
    if origin is Annotated:
        return parse_annotation(arguments[0], (*arguments[1:], *metadata))
    if origin in (typing.Union, types.UnionType):
        return tuple(value_type for member in arguments for value_type in parse_annotation(member, metadata))
    if underlying := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        return parse_annotation(underlying, metadata)  # The annotation is a NewType or a `type` alias.
    return (parse_non_union(annotation, origin or annotation, arguments, metadata),)


def parse_non_union(
    annotation: Any, kind: Any, arguments: tuple[Any, ...], metadata: tuple[Any, ...]
) -> ValueType:
    """Return the ValueType for an annotation that is not a union, such as one member of a union.

    `int` gives a ScalarType, `list[int]` a ListType and `dict[str, int]` a MappingType. Any other class, or
    `type[X]`, gives a ComponentType. `Any`, and an annotation that is not understood, accept every value.

    Args:
        kind: The annotation without its type arguments, such as `list` for `list[int]`.
        arguments: Those type arguments.
        metadata: The markers and constraints of any `Annotated` around the annotation.
    """
    role = find_marker(Role, metadata)
    supplied = find_marker(SuppliedArguments, metadata)
    constraints = tuple(
        marker for marker in metadata if not isinstance(marker, Role | SuppliedArguments | NoEffect)
    )
    if getattr(kind, "__module__", "") == "torch" and (value_type := parse_torch_class(kind)):
        return value_type
    if kind is os.PathLike:
        return ScalarType(PurePath, PurePath)
    if kind is Literal or is_scalar_class(kind):
        full_annotation = Annotated[annotation, *constraints] if constraints else annotation
        is_path = kind is not Literal and issubclass(kind, PurePath)
        return ScalarType(PurePath if is_path else kind, full_annotation)
    if kind in SEQUENCES or kind is abc.Set:
        has_fixed_length = kind is tuple and bool(arguments) and arguments[-1] is not ...
        if has_fixed_length:
            items = [parse_annotation(item) for item in arguments]
        else:
            items = [parse_annotation(arguments[0] if arguments else Any)]
        container = kind if kind in (tuple, set, frozenset) else list
        return ListType(items, has_fixed_length, container, constraints)
    if kind in MAPPINGS or typing.is_typeddict(kind):
        key_annotation, value_annotation = arguments if len(arguments) == 2 else (Any, Any)
        return MappingType(parse_annotation(key_annotation), parse_annotation(value_annotation))
    if kind is type or supplied:
        wanted_class: Any = object
        if arguments:
            wanted_class = typing.get_origin(arguments[-1]) or arguments[-1]
        is_known_class = inspect.isclass(wanted_class) and wanted_class not in (Any, types.UnionType)
        return ComponentType(
            wanted_class if is_known_class else object, role, supplied, takes_class=kind is type
        )
    if kind in (Any, object) or not inspect.isclass(kind):
        return ANYTHING
    if role is None:
        role = next((Role(name) for name, protocol in ROLES.items() if protocol is kind), None)
    return ComponentType(kind, role)


def parse_torch_class(kind: Any) -> ValueType | None:
    """Return the ValueType for the annotation torch.Tensor, torch.dtype or torch.device, or else None.

    A file writes a tensor as a list, and a dtype or a device as a string. torch is imported already, since an
    annotation names one of its classes.
    """
    torch = sys.modules["torch"]
    if kind is torch.Tensor:
        return ListType([(ANYTHING,)], has_fixed_length=False, container=torch.tensor)
    if kind not in (torch.dtype, torch.device):
        return None

    def convert(text: str) -> Any:
        """Return the dtype or device that `text` names, or raise ValueError."""
        with contextlib.suppress(RuntimeError):
            value = (
                torch.device(text) if kind is torch.device else vars(torch).get(text.removeprefix("torch."))
            )
            if isinstance(value, kind):
                return value
        raise ValueError(f"write a {kind.__name__} such as `{'cpu' if kind is torch.device else 'float16'}`")

    return ScalarType(str, Annotated[str, AfterValidator(convert)])


def is_scalar_class(kind: Any) -> bool:
    """Return whether a file writes a value of this class as one scalar, which pydantic can check."""
    if not inspect.isclass(kind) or BaseModel in kind.__mro__:
        return False
    return (
        kind in TYPE_WORDS
        or issubclass(kind, PurePath | enum.Enum)
        or hasattr(kind, "__get_pydantic_core_schema__")
    )


def describe_types(accepted_types: AcceptedTypes) -> str:
    """Describe the accepted types for a message, as in "text or a list".

    Null is mentioned only if nothing else is accepted.
    """
    non_null_types = [value_type for value_type in accepted_types if value_type is not NULL]
    return " or ".join(dict.fromkeys(map(str, non_null_types or accepted_types)))


def with_article(noun: str) -> str:
    """Return `noun` with "a" or "an" in front, and with its underscores replaced by spaces."""
    noun = noun.replace("_", " ")
    return f"an {noun}" if re.match("[aeiou]", noun, re.IGNORECASE) else f"a {noun}"


def select_types(kind: Any, accepted_types: AcceptedTypes) -> list[Any]:
    """Return the members of `accepted_types` that are instances of `kind`, such as ListType."""
    return [value_type for value_type in accepted_types if isinstance(value_type, kind)]


def scalar_types(accepted_types: AcceptedTypes) -> list[ScalarType]:
    """Return the scalar types among `accepted_types`, except for the type of null."""
    return [value_type for value_type in select_types(ScalarType, accepted_types) if value_type is not NULL]
