"""Adjusting a component's parameters when labrig supplies some arguments, such as `params`, itself."""

from dataclasses import replace
from types import GenericAlias
from typing import Any, get_args

from concern.config.registry import Component
from concern.config.signature import Parameter, signature_of
from concern.config.value_types import (
    NULL,
    AcceptedTypes,
    ComponentType,
    ListType,
    ValueType,
    parse_annotation,
)


def settable_parameters(component: Component, expected_type: ComponentType) -> dict[str, Parameter]:
    """Return the parameters of `component` that an experiment file may set, by name.

    They are the constructor's parameters, adjusted by the `SuppliedArguments` marker of `expected_type`, if
    it has one. For example, an optimizer's `params` is removed, since labrig passes that itself.
    """
    parameters = dict(signature_of(component).parameters)
    supplied = expected_type.supplied
    if supplied is None:
        return parameters
    for key in supplied.names:
        parameters.pop(key, None)
    for key, annotation in supplied.annotation_overrides:
        if key in parameters:
            parameters[key] = with_annotation(parameters[key], annotation)
    for key, parameter in parameters.items():
        if key in supplied.unless_given and parameter.is_required:
            parameters[key] = replace(parameter, default=None)
        elif supplied.nests:
            parameters[key] = replace(
                parameter,
                accepted_types=propagate_supplied_arguments(parameter.accepted_types, expected_type),
            )
    for key, annotation in supplied.extra:
        parameters.setdefault(key, Parameter(parse_annotation(annotation), default=None))
    return parameters


def with_annotation(parameter: Parameter, annotation: Any) -> Parameter:
    """Return a copy of `parameter` with its annotation replaced. If it accepted null, it still does.

    `tuple[X, ...]` is narrowed to the length of the parameter's default, such as two for Adam's `betas`.
    """
    if isinstance(parameter.default, tuple) and get_args(annotation)[1:] == (...,):
        annotation = GenericAlias(tuple, get_args(annotation)[:1] * len(parameter.default))
    accepted_types = parse_annotation(annotation)
    if NULL in parameter.accepted_types:
        accepted_types += (NULL,)
    return replace(parameter, accepted_types=accepted_types)


def propagate_supplied_arguments(accepted_types: AcceptedTypes, outer_type: ComponentType) -> AcceptedTypes:
    """Make labrig supply the same arguments to nested components as to the outer component.

    For example, the schedulers inside a SequentialLR need the optimizer too. The result is `accepted_types`
    with `outer_type` replacing each type that describes the same kind of component, even inside lists.
    """
    assert outer_type.supplied
    new_types: list[ValueType] = []
    for value_type in accepted_types:
        if isinstance(value_type, ListType):
            value_type = replace(
                value_type,
                items=[propagate_supplied_arguments(item, outer_type) for item in value_type.items],
            )
        elif (
            isinstance(value_type, ComponentType)
            and not value_type.takes_class
            and not outer_type.missing_methods(value_type.wanted)
        ):
            value_type = replace(outer_type, supplied=replace(outer_type.supplied, extra=()))
        new_types.append(value_type)
    return tuple(new_types)
