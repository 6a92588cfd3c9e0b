"""Typed access to the values of a checked plan, without building any of its components."""

import dataclasses
import inspect
from typing import Any, ClassVar

from concern.config.plan import Call


class View:
    """The values of one section of a checked experiment, as attributes that mypy knows.

    A subclass names the dataclass that declares the section, and annotates the keys that it exposes. A key
    that the file leaves out has that dataclass's default. A key that holds a component gives its `Call`, not
    the built object. A key that is annotated with another View always holds a view of that class, even if the
    file has no such section.
    """

    section: ClassVar[Any]

    def __init_subclass__(cls, section: type) -> None:
        """Record the dataclass that a subclass names, as in `class LoggerView(View, section=Logger)`."""
        cls.section = section

    def __init__(self, call: Any) -> None:
        """Set an attribute for each annotated key, from the section's `call` or else from the defaults."""
        self.call: Call | None = call if isinstance(call, Call) else None
        fields = {field.name: field for field in dataclasses.fields(self.section)}
        for key, annotation in inspect.get_annotations(type(self)).items():
            value = self.written_value(key)
            if isinstance(annotation, type) and issubclass(annotation, View):
                value = annotation(value)
            elif value is None:
                value = plain_default(fields[key])
            setattr(self, key, value)

    def written_value(self, key: str) -> Any:
        """Return the value that the file gives for a key of this section, or None if it gives none."""
        return self.call.arguments.get(key) if self.call else None

    def at_path(self, path: str) -> Any:
        """Return the value that the file gives at a dotted path, such as `train.steps`, or else None."""
        value: Any = self.call
        for key in path.split("."):
            value = value.arguments.get(key) if isinstance(value, Call) else None
        return value


def plain_default(field: dataclasses.Field[Any]) -> Any:
    """Return a dataclass field's default, or None if it has none.

    A `default_factory` other than `dict` would build a component, so it is not called, and gives None too.
    """
    if field.default_factory is dict:
        return {}
    return None if field.default is dataclasses.MISSING else field.default
