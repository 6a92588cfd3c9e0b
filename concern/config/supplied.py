"""Adjusting a component's parameters to a slot in which labrig supplies some of the arguments."""

from dataclasses import replace
from types import GenericAlias
from typing import Any, get_args

from concern.config.registry import Component
from concern.config.shapes import NULL, ListShape, Shape, Shapes, Slot, shapes_of
from concern.config.signature import Parameter, signature_of


def parameters_in_slot(component: Component, slot: Slot) -> dict[str, Parameter]:
    """Return the parameters that a file may give to `component` in this slot, by name.

    They are the constructor's, changed as the slot's `Supplied` marker says, if it has one.
    """
    parameters = dict(signature_of(component).parameters)
    supplied = slot.supplied
    if supplied is None:
        return parameters
    for key in supplied.names:
        parameters.pop(key, None)
    for key, annotation in supplied.stricter:
        if key in parameters:
            parameters[key] = with_annotation(parameters[key], annotation)
    for key, parameter in parameters.items():
        if key in supplied.unless_given and parameter.is_required:
            parameters[key] = replace(parameter, default=None)
        elif supplied.nests:
            parameters[key] = replace(parameter, shapes=with_nested_slot(parameter.shapes, slot))
    for key, annotation in supplied.extra:
        parameters.setdefault(key, Parameter(shapes_of(annotation), default=None))
    return parameters


def with_annotation(parameter: Parameter, annotation: Any) -> Parameter:
    """Return `parameter` with the shapes of another annotation. If it accepted null, it still does.

    The annotation `tuple[X, ...]` takes the length of the parameter's default.
    """
    if isinstance(parameter.default, tuple) and get_args(annotation)[1:] == (...,):
        annotation = GenericAlias(tuple, get_args(annotation)[:1] * len(parameter.default))
    shapes = shapes_of(annotation)
    if NULL in parameter.shapes:
        shapes += (NULL,)
    return replace(parameter, shapes=shapes)


def with_nested_slot(shapes: Shapes, outer_slot: Slot) -> Shapes:
    """Return `shapes` with `outer_slot` in place of each slot for the same kind of component.

    So labrig also supplies the optimizer to the schedulers inside a SequentialLR, for example.
    """
    assert outer_slot.supplied
    new_shapes: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, ListShape):
            shape = replace(shape, items=[with_nested_slot(item, outer_slot) for item in shape.items])
        elif (
            isinstance(shape, Slot) and not shape.takes_class and not outer_slot.missing_methods(shape.wanted)
        ):
            shape = replace(outer_slot, supplied=replace(outer_slot.supplied, extra=()))
        new_shapes.append(shape)
    return tuple(new_shapes)
