"""A component's constructor, read as its schema, and its docstring, read as its documentation."""

import enum
import inspect
import re
import sys
import types
import typing
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from concern.config.configurable import Configurable
from concern.config.forwarding import TAKEN_BY_HAND, receivers
from concern.config.registry import Component
from concern.config.shapes import Shape, shapes_of
from concern.config.slots import NoEffect

REQUIRED = inspect.Parameter.empty
DOCUMENTED = re.compile(r"^ {4}(\w+)(?: \([^\n]*?\))?:\s+(.*(?:\n {5,}.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Parameter:
    shapes: tuple[Shape, ...]
    default: Any = REQUIRED
    kind: Any = inspect.Parameter.KEYWORD_ONLY
    no_effect: NoEffect | None = None

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    def default_in_words(self) -> str:
        if self.required:
            return "; required"
        if isinstance(self.default, bool):
            return f"; default {str(self.default).lower()}"
        value = self.default.value if isinstance(self.default, enum.Enum) else self.default
        text = str(list(value) if isinstance(value, tuple) else getattr(value, "__name__", value))
        return "" if self.default is None or text in ("", "[]", "<factory>") else f"; default {text}"


@dataclass
class Signature:
    parameters: dict[str, Parameter] = field(default_factory=dict)
    open: bool = False  # takes **kwargs


@cache
def signature_of(component: Component) -> Signature:
    signature = written_signature(component)
    if signature.open and (classes := receivers(component)):
        signature.open = False
        for receiver in classes:
            for name, one in written_signature(receiver).parameters.items():
                if one.kind is not inspect.Parameter.VAR_POSITIONAL:
                    signature.parameters.setdefault(name, Parameter(one.shapes, None))
            for name, annotation in TAKEN_BY_HAND.get(receiver.__name__, {}).items():
                signature.parameters.setdefault(name, Parameter(shapes_of(annotation), None))
    return signature


def written_signature(component: Component) -> Signature:
    signature = Signature()
    function = getattr(component, "__init__", None) if inspect.isclass(component) else component
    # These two take *args and **kwargs only to refuse them.
    if getattr(function, "__qualname__", "") == "Module.__init__" or (
        function is object.__init__ and component.__new__ is object.__new__
    ):
        return signature
    try:
        parameters = inspect.signature(component, follow_wrapped=not wraps_a_method(component)).parameters
    except (TypeError, ValueError):  # written in C
        return Signature(open=True)
    for name, one in parameters.items():
        annotation = resolved(one.annotation, getattr(function, "__module__", component.__module__))
        if one.kind is one.VAR_KEYWORD:
            signature.open = True
        elif one.kind is one.VAR_POSITIONAL:
            signature.parameters[name] = Parameter(shapes_of(list[annotation]), (), one.kind)  # type: ignore[valid-type]
        else:
            shapes = shapes_of(annotation)
            if one.default is None:
                shapes += shapes_of(None)
            idle = next((x for x in getattr(annotation, "__metadata__", ()) if isinstance(x, NoEffect)), None)
            signature.parameters[name] = Parameter(tuple(dict.fromkeys(shapes)), one.default, one.kind, idle)
    if is_configurable(component):
        states = {name: Parameter(shapes_of(Any), state.default) for name, state in component.states.items()}
        named = {
            name: one
            for name, one in signature.parameters.items()
            if name != "cmd" and one.kind is not inspect.Parameter.VAR_POSITIONAL
        }
        signature.parameters = named | {name: one for name, one in states.items() if name not in named}
    return signature


def wraps_a_method(component: Component) -> bool:
    """As transformers' Auto classes' methods do. Following that would drop the first parameter twice."""
    return inspect.ismethod(component) and inspect.ismethod(getattr(component, "__wrapped__", None))


def is_configurable(component: Component) -> typing.TypeGuard[type[Configurable]]:
    return inspect.isclass(component) and issubclass(component, Configurable)


def takes_flags(component: Component) -> bool:
    is_open = signature_of(component).open
    return is_configurable(component) and (is_open or "cmd" in inspect.signature(component).parameters)


def resolved(annotation: Any, module: str) -> Any:
    if annotation is REQUIRED:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[module]), include_extras=True)["it"]
    except (NameError, AttributeError, TypeError, SyntaxError, KeyError):  # imported for type checkers only
        return Any


def summary_of(component: Component) -> str:
    """The docstring, less its `Args:` section."""
    text = inspect.cleandoc(component.__doc__ or "")
    if text.startswith(f"{component.__name__}("):  # what a dataclass gets when it has no docstring
        return ""
    return re.split(r"^Args:$", text, flags=re.M)[0].strip()


def argument_docs(component: Component) -> dict[str, str]:
    docs: dict[str, str] = {}
    for owner in reversed(getattr(component, "__mro__", [component])):
        section = inspect.cleandoc(owner.__doc__ or "").partition("Args:\n")[2]
        section = re.split(r"^\S", section, flags=re.MULTILINE)[0]
        docs |= {name: " ".join(text.split()) for name, text in DOCUMENTED.findall(section)}
    return docs
