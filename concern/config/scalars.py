"""Reading a scalar as the type that its argument asks for."""

import enum
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from concern.config.nodes import Scalar, interpret
from concern.config.resolve import absolute_path
from concern.config.shapes import ScalarShape, Shape


class ScalarMismatch(Exception):
    """The error for a scalar that fits none of its shapes. Its message, if any, is a validator's."""


def read_scalar(scalar: Scalar, shapes: tuple[Shape, ...]) -> Any:
    """Return the first value that the scalar can mean and that one of `shapes` accepts.

    The value is also stored as the scalar's `checked_value`. ScalarMismatch is raised if there is none.
    """
    reason = ""
    for candidate in candidate_values(scalar):
        for shape in shapes:
            if not isinstance(shape, ScalarShape):
                continue
            try:
                scalar.checked_value = validate(candidate, shape)
                return scalar.checked_value
            except ValidationError as error:
                details = error.errors()[0]
                if details["type"] == "value_error" and not reason:
                    reason = details["msg"].removeprefix("Value error, ")
    raise ScalarMismatch(reason)


def candidate_values(scalar: Scalar) -> Iterator[Any]:
    """Yield the values that the scalar's text could mean, the likeliest first."""
    yield scalar.natural_value
    if scalar.is_null:
        return
    value = interpret(scalar.text)
    if value is not None:
        yield value
    if isinstance(value, float) and value.is_integer():
        yield int(value)
    yield scalar.text


def validate(value: Any, shape: ScalarShape) -> Any:
    """Return `value` as the type of `shape`, or raise ValidationError. A path is made absolute."""
    if shape.kind is PurePath and isinstance(value, str) and value:
        return shape.adapter.validate_python(absolute_path(value))
    is_enum = isinstance(shape.kind, type) and issubclass(shape.kind, enum.Enum)
    return shape.adapter.validate_python(value, strict=not is_enum)
