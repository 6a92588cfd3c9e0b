"""Reading a component's accepted keys from its signature, and their descriptions from its docstring."""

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
from concern.config.forwarding import POPPED_KEYWORDS, keyword_receivers
from concern.config.libraries import imported_member
from concern.config.markers import NoEffect, find_marker
from concern.config.registry import Component
from concern.config.value_types import AcceptedTypes, ComponentType, parse_annotation
from concern.config.wider_types import parameter_types

REQUIRED = inspect.Parameter.empty
DOCUMENTED_ARGUMENT = re.compile(r"^ {4}(\w+)(?: \([^\n]*?\))?:\s+(.*(?:\n {5,}.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Parameter:
    """One parameter of a component's constructor.

    Args:
        accepted_types: The types of value that its annotation accepts.
        kind: How it is passed, as one of the kinds of `inspect.Parameter`.
        no_effect: The marker of a parameter that is accepted but does nothing.
    """

    accepted_types: AcceptedTypes
    default: Any = REQUIRED
    kind: Any = inspect.Parameter.KEYWORD_ONLY
    no_effect: NoEffect | None = None

    @property
    def is_required(self) -> bool:
        return self.default is REQUIRED

    @property
    def takes_component(self) -> bool:
        return any(isinstance(value_type, ComponentType) for value_type in self.accepted_types)

    def default_in_words(self) -> str:
        """Return the end of the parameter's line in `labrig list`: "; required", "; default 3" or nothing."""
        if self.is_required:
            return "; required"
        if isinstance(self.default, bool):
            return f"; default {str(self.default).lower()}"
        value = self.default.value if isinstance(self.default, enum.Enum) else self.default
        text = str(list(value) if isinstance(value, tuple) else getattr(value, "__name__", value))
        return "" if self.default is None or text in ("", "[]", "<factory>") else f"; default {text}"


@dataclass
class Signature:
    """The keys that a component accepts.

    Args:
        open: Whether it takes `**kwargs`, and so accepts any other key too.
    """

    parameters: dict[str, Parameter] = field(default_factory=dict)
    open: bool = False


@cache
def signature_of(component: Component) -> Signature:
    """Return the keys that `component` accepts.

    For a torchmetrics class, `**kwargs` is replaced by the keys that it really accepts, so that a misspelt
    key is reported.
    """
    signature = declared_signature(component)
    if signature.open and (receivers := keyword_receivers(component)):
        signature.open = False
        for receiver in receivers:
            for name, parameter in declared_signature(receiver).parameters.items():
                if parameter.kind is not inspect.Parameter.VAR_POSITIONAL:
                    signature.parameters.setdefault(name, Parameter(parameter.accepted_types, None))
            for name, annotation in POPPED_KEYWORDS.get(receiver.__name__, {}).items():
                signature.parameters.setdefault(name, Parameter(parse_annotation(annotation), None))
    return signature


def declared_signature(component: Component) -> Signature:
    """Return the parameters that a class's constructor or a function declares.

    For a Configurable, its `State` attributes count as parameters too.
    """
    signature = Signature()
    function = getattr(component, "__init__", None) if inspect.isclass(component) else component
    if takes_no_arguments(component, function):
        return signature
    try:
        parameters = inspect.signature(component, follow_wrapped=not wraps_a_method(component)).parameters
    except (TypeError, ValueError):  # The component is written in C.
        return Signature(open=True)
    for name, parameter in parameters.items():
        annotation = resolve_annotation(
            parameter.annotation, getattr(function, "__module__", component.__module__)
        )
        if parameter.kind is parameter.VAR_KEYWORD:
            signature.open = True
        elif parameter.kind is parameter.VAR_POSITIONAL:
            signature.parameters[name] = Parameter(parse_annotation(list[annotation]), (), parameter.kind)  # type: ignore[valid-type]
        else:
            accepted_types = parameter_types(component, name, annotation)
            if parameter.default is None:
                accepted_types += parse_annotation(None)
            no_effect = find_marker(NoEffect, getattr(annotation, "__metadata__", ()))
            signature.parameters[name] = Parameter(
                tuple(dict.fromkeys(accepted_types)), parameter.default, parameter.kind, no_effect
            )
    if is_configurable(component):
        states = {
            name: Parameter(parse_annotation(Any), state.default) for name, state in component.states.items()
        }
        named_parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if name != "cmd" and parameter.kind is not inspect.Parameter.VAR_POSITIONAL
        }
        signature.parameters = named_parameters | {
            name: parameter for name, parameter in states.items() if name not in named_parameters
        }
    return signature


def takes_no_arguments(component: Component, constructor: Any) -> bool:
    """Return whether a class inherits the constructor of `object` or of nn.Module.

    Those two declare `*args` and `**kwargs` but raise an error if any are given.
    """
    if constructor is object.__init__:
        return component.__new__ is object.__new__
    module_class = imported_member("torch.nn", "Module")
    return module_class is not None and constructor is module_class.__init__


def wraps_a_method(component: Component) -> bool:
    """Return whether `component` is a method that wraps another bound method.

    The methods of transformers' Auto classes do. If `inspect.signature` followed such a wrapper, it would
    drop the first parameter twice.
    """
    return inspect.ismethod(component) and inspect.ismethod(getattr(component, "__wrapped__", None))


def is_configurable(component: Component) -> typing.TypeGuard[type[Configurable]]:
    return inspect.isclass(component) and issubclass(component, Configurable)


def takes_flags(component: Component) -> bool:
    """Return whether `component` is a Configurable that accepts `cmd`, a dict of the command-line flags."""
    has_kwargs = signature_of(component).open
    return is_configurable(component) and (has_kwargs or "cmd" in inspect.signature(component).parameters)


def resolve_annotation(annotation: Any, module: str) -> Any:
    """Evaluate any quoted names in an annotation in `module`. Return Any if it is missing or invalid."""
    if annotation is REQUIRED:
        return Any
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[module]), include_extras=True)["value"]
    # A name may be imported for type checkers only.
    except (NameError, AttributeError, TypeError, SyntaxError, KeyError):
        return Any


def summary_of(component: Component) -> str:
    """Return the component's docstring, up to its `Args:` section."""
    text = inspect.cleandoc(component.__doc__ or "")
    if text.startswith(f"{component.__name__}("):  # A dataclass without a docstring gets this text.
        return ""
    return re.split(r"^Args:$", text, flags=re.M)[0].strip()


def argument_docs(component: Component) -> dict[str, str]:
    """Return the description of each argument, from the `Args:` sections of a component and its bases."""
    docs: dict[str, str] = {}
    for owner in reversed(getattr(component, "__mro__", [component])):
        section = inspect.cleandoc(owner.__doc__ or "").partition("Args:\n")[2]
        section = re.split(r"^\S", section, flags=re.MULTILINE)[0]
        docs |= {name: " ".join(text.split()) for name, text in DOCUMENTED_ARGUMENT.findall(section)}
    return docs
