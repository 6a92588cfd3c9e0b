"""Type annotations, simplified for the check, `labrig list` and the schema.

An annotation becomes a tuple of shapes, one for each member of its union: a Single value, a Listed sequence,
a Keyed mapping, a Slot for a component, or Anything.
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

from pydantic import AfterValidator, TypeAdapter

from concern.config.slots import NoEffect, Role, Supplied
from concern.roles import ROLES

NOUNS = {
    type(None): "null",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    PurePath: "a path",
}
BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
    "multipleOf": "a multiple of",
}
SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


class Shape:
    pass


class Anything(Shape):
    def __str__(self) -> str:
        return "any value"


ANYTHING = Anything()


@dataclass(eq=False)
class Single(Shape):
    """One value, which pydantic checks."""

    kind: Any
    annotation: Any

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    @cached_property
    def schema(self) -> dict[str, Any]:
        schema = self.adapter.json_schema()
        return {key: value for key, value in schema.items() if key not in ("title", "format")}

    def __str__(self) -> str:
        if self.kind not in NOUNS:
            choices = self.schema.get("enum", [])
            if not choices and "const" in self.schema:
                choices = [self.schema["const"]]
            words = [f"`{str(one).lower() if isinstance(one, bool) else one}`" for one in choices]
            return " or ".join(words) or self.schema.get("description", "a value")
        bounds = [f"{words} {self.schema[key]:g}" for key, words in BOUNDS.items() if key in self.schema]
        noun = NOUNS[self.kind]
        return f"{noun} ({', '.join(bounds)})" if bounds else noun


@dataclass(eq=False)
class Listed(Shape):
    """A list. If `fixed`, `items` has the shapes of each position; otherwise its one entry fits them all."""

    items: list[tuple[Shape, ...]]
    fixed: bool
    container: Any
    constraints: tuple[Any, ...] = ()

    def __str__(self) -> str:
        kinds = list(dict.fromkeys(map(in_words, self.items)))
        text = f"a list of {len(self.items)}" if self.fixed else "a list"
        if len(kinds) == 1 and kinds[0] != str(ANYTHING):
            text += f", each {kinds[0]}"
        return text


@dataclass(eq=False)
class Keyed(Shape):
    keys: tuple[Shape, ...]
    values: tuple[Shape, ...]

    def __str__(self) -> str:
        if self.values == (ANYTHING,):
            return "a mapping"
        return f"a mapping to {in_words(self.values)}"


@dataclass(eq=False)
class Slot(Shape):
    """A place for a component."""

    wanted: type
    role: Role | None = None
    supplied: Supplied | None = None
    uncalled: bool = False  # `type[X]`: the class itself is passed

    def __str__(self) -> str:
        if self.wanted is object:
            return "a component"
        noun = with_article(self.topic)
        return f"{noun} class" if self.uncalled else noun

    @property
    def topic(self) -> str:
        return self.role.name if self.role else self.wanted.__name__

    @property
    def methods(self) -> list[str] | None:
        """The methods that a protocol or a Callable requires. None if the slot requires a base class."""
        if self.wanted is abc.Callable:  # type: ignore[comparison-overlap]
            return ["__call__"]
        if not getattr(self.wanted, "_is_protocol", False):
            return None
        members = vars(self.wanted).items()
        return [
            name
            for name, value in members
            if inspect.isfunction(value) and value.__name__ == name != "__init__"
        ]

    def lacking(self, cls: type) -> list[str]:
        # A class is always callable itself, so ask what its instances will have.
        owners = [base for base in cls.__mro__ if base is not self.wanted]
        lacking = [name for name in self.methods or () if not any(name in vars(base) for base in owners)]
        return [] if self.any_method_suffices and lacking != self.methods else lacking

    @property
    def any_method_suffices(self) -> bool:
        return getattr(self.wanted, "any_method_suffices", False)


NULL = Single(type(None), None)


def shapes_of(annotation: Any, extras: tuple[Any, ...] = ()) -> tuple[Shape, ...]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (None, type(None)):
        return (NULL,)
    if origin is Annotated:
        return shapes_of(arguments[0], (*arguments[1:], *extras))
    if origin in (typing.Union, types.UnionType):
        return tuple(shape for member in arguments for shape in shapes_of(member, extras))
    if inner := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        return shapes_of(inner, extras)  # a NewType or a `type` alias
    return (shape_of(annotation, origin or annotation, arguments, extras),)


def shape_of(annotation: Any, kind: Any, arguments: tuple[Any, ...], extras: tuple[Any, ...]) -> Shape:
    role = next((extra for extra in extras if isinstance(extra, Role)), None)
    supplied = next((extra for extra in extras if isinstance(extra, Supplied)), None)
    constraints = tuple(extra for extra in extras if not isinstance(extra, Role | Supplied | NoEffect))
    if getattr(kind, "__module__", "") == "torch" and (shape := torch_shape(kind)):
        return shape
    if kind is os.PathLike:
        return Single(PurePath, PurePath)
    if kind is Literal or is_single(kind):
        constrained = Annotated[annotation, *constraints] if constraints else annotation
        return Single(PurePath if kind is not Literal and issubclass(kind, PurePath) else kind, constrained)
    if kind in SEQUENCES or kind is abc.Set:
        fixed = kind is tuple and bool(arguments) and arguments[-1] is not ...
        if fixed:
            items = [shapes_of(item) for item in arguments]
        else:
            items = [shapes_of(arguments[0] if arguments else Any)]
        return Listed(items, fixed, kind if kind in (tuple, set, frozenset) else list, constraints)
    if kind in MAPPINGS or typing.is_typeddict(kind):
        return Keyed(*map(shapes_of, arguments if len(arguments) == 2 else (Any, Any)))
    if kind is type or supplied:
        wanted: Any = object
        if arguments:
            wanted = typing.get_origin(arguments[-1]) or arguments[-1]
        known = inspect.isclass(wanted) and wanted not in (Any, types.UnionType)
        return Slot(wanted if known else object, role, supplied, uncalled=kind is type)
    if kind in (Any, object) or not inspect.isclass(kind):
        return ANYTHING
    if role is None:
        role = next((Role(name) for name, protocol in ROLES.items() if protocol is kind), None)
    return Slot(kind, role)


def torch_shape(kind: Any) -> Shape | None:
    """Torch's own kinds of value. It is already imported, since an annotation names it."""
    torch = sys.modules["torch"]
    if kind is torch.Tensor:
        return Listed([(ANYTHING,)], fixed=False, container=torch.tensor)
    if kind not in (torch.dtype, torch.device):
        return None

    def convert(text: str) -> Any:
        with contextlib.suppress(RuntimeError):
            value = (
                torch.device(text) if kind is torch.device else vars(torch).get(text.removeprefix("torch."))
            )
            if isinstance(value, kind):
                return value
        raise ValueError(f"write a {kind.__name__} such as `{'cpu' if kind is torch.device else 'float16'}`")

    return Single(str, Annotated[str, AfterValidator(convert)])


def is_single(kind: Any) -> bool:
    if not inspect.isclass(kind) or hasattr(kind, "model_fields"):
        return False
    return (
        kind in NOUNS
        or issubclass(kind, PurePath | enum.Enum)
        or hasattr(kind, "__get_pydantic_core_schema__")
    )


def in_words(shapes: tuple[Shape, ...]) -> str:
    not_null = [shape for shape in shapes if shape is not NULL]
    return " or ".join(dict.fromkeys(map(str, not_null or shapes)))


def with_article(noun: str) -> str:
    noun = noun.replace("_", " ")
    return f"an {noun}" if re.match("[aeiou]", noun, re.IGNORECASE) else f"a {noun}"
