"""Fixes for mistakes that are more than a misspelling."""

import inspect
import re
from collections.abc import Collection, Iterator

from concern.config.nodes import KeyPath, Origin, Scalar
from concern.config.plan import Call
from concern.config.registry import Component
from concern.config.shapes import Slot
from concern.config.signature import signature_of


def misplaced_key_hint(
    key: str, call: Call, definitions: Collection[str], origin: Origin, match: str | None
) -> str | None:
    """Where an unknown key belongs, if it is right in another place or spelling."""
    if "." in key:
        return "nest the keys; a dotted path works only in an override"
    if key in definitions and not call.path and not origin.source.is_override:
        return f"change a definition under `define`, as `{{name: {key}, base: {key}, …}}`"
    paths = sorted(places_of(key, call.component, call.path, depth=3), key=len)
    if paths and not (match and match.startswith(key)):
        return f"did you mean `{'.'.join(paths[0])}`?"
    return None


def places_of(key: str, component: Component, path: KeyPath, depth: int) -> Iterator[KeyPath]:
    if depth == 0:
        return
    for name, parameter in signature_of(component).parameters.items():
        if name == key:
            yield (*path, name)
        for slot in (shape for shape in parameter.shapes if isinstance(shape, Slot)):
            if slot.supplied and key in dict(slot.supplied.stricter):
                yield (*path, f"{name}_args", key)
            elif inspect.isclass(slot.wanted) and not slot.role:
                yield from places_of(key, slot.wanted, (*path, name), depth - 1)


def syntax_hint(scalar: Scalar) -> str | None:
    """A habit from Python or the shell."""
    if scalar.text in ("None", "none"):
        return "write `null`"
    if re.match(r"\w\w+:\S", scalar.text) and not scalar.quoted:
        return "put a space after the colon"
    return None
