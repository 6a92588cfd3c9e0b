"""Reading a scalar as the type that its argument asks for."""

import enum
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from concern.config.nodes import Scalar, interpret
from concern.config.resolve import absolute
from concern.config.shapes import Shape, Single


class Misfit(Exception):
    """No reading fits. The message, if any, is a validator's own."""


def read_scalar(scalar: Scalar, shapes: tuple[Shape, ...]) -> Any:
    reason = ""
    for candidate in readings(scalar):
        for shape in shapes:
            if not isinstance(shape, Single):
                continue
            try:
                scalar.reading = validate(candidate, shape)
                return scalar.reading
            except ValidationError as error:
                details = error.errors()[0]
                if details["type"] == "value_error" and not reason:
                    reason = details["msg"].removeprefix("Value error, ")
    raise Misfit(reason)


def readings(scalar: Scalar) -> Iterator[Any]:
    """What the text could mean, the likeliest first."""
    yield scalar.natural
    if scalar.null:
        return
    value = interpret(scalar.text)
    if value is not None:
        yield value
    if isinstance(value, float) and value.is_integer():
        yield int(value)
    yield scalar.text


def validate(value: Any, shape: Single) -> Any:
    if shape.kind is PurePath and isinstance(value, str) and value:
        return shape.adapter.validate_python(absolute(value))
    is_enum = isinstance(shape.kind, type) and issubclass(shape.kind, enum.Enum)
    return shape.adapter.validate_python(value, strict=not is_enum)
