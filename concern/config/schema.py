"""A JSON Schema for editors.

One file may be only part of an experiment, so the schema requires no key and allows unknown classes.
"""

import importlib
import inspect
from typing import Any

from concern.config.nodes import DECIMAL
from concern.config.registry import Component, Registry, classes_of
from concern.config.shapes import NULL, Keyed, Listed, Shape, Single, Slot, shapes_of
from concern.config.signature import Parameter, argument_docs, signature_of, summary_of
from concern.config.slot_fit import default_component, fits
from concern.config.syntax import ARGUMENT_SUFFIXES, RESERVED_KEY

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
NAMES: Schema = {"type": ["array", "string", "null"], "items": TEXT}
# A reference, a placeholder, or the null that takes an inherited value away, may stand for any value.
ANY_VALUE_TEXT: Schema = {"type": ["string", "null"], "pattern": r"^\^|\$"}
NUMBER_AS_TEXT: Schema = {"type": "string", "pattern": f"^({DECIMAL.pattern})$"}  # YAML 1.1's view of 4e-4


def link(name: str, *inside: str) -> Schema:
    return {"$ref": "/".join(["#/definitions", name, *inside])}


def when(key: str, value: Any, then: Schema) -> Schema:
    return {"if": {"required": [key], "properties": {key: {"const": value}}}, "then": then}


class SchemaWriter:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.known = registry.all_components()
        self.definitions: dict[str, Schema] = {"stand-in": ANY_VALUE_TEXT}
        self.names: dict[Component, str] = {}

    def write(self, root: type) -> Schema:
        self.define(root)  # first, so that each class is met in its slot
        named = [when("class", name, self.with_keys(one, {"name": TEXT})) for name, one in self.known.items()]
        properties = {"name": TEXT, "base": TEXT, "class": {**TEXT, "examples": list(self.known)}}
        self.definitions["definition"] = {
            "type": "object",
            "required": ["name"],
            "properties": properties,
            "allOf": named,
        }
        define = {"anyOf": [{"type": ["array", "null"], "items": link("definition")}, link("definition")]}
        document = self.with_keys(root, {"import": NAMES, "package": NAMES, "define": define})
        heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "labrig experiment"}
        return {**heading, **document, "definitions": self.definitions}

    def with_keys(self, component: Component, keys: dict[str, Schema]) -> Schema:
        name = self.define(component)
        schema = self.definitions[name]
        return {
            **schema,
            "properties": {key: link(name, "properties", key) for key in schema["properties"]} | keys,
        }

    def define(self, component: Component, slot: Slot | None = None) -> str:
        """Put the schema of a class's keys among the definitions, once, and return its name there."""
        if component in self.names:
            return self.names[component]
        name = component.__name__
        if name in self.names.values():
            name += f"-{len(self.names)}"
        self.names[component] = name
        signature, docs = signature_of(component), argument_docs(component)
        properties: Schema = {"class": TEXT, "base": TEXT}
        if slot and slot.role and slot.role.listed:
            properties["cls"] = TEXT
        conditions: list[Schema] = []
        for key, parameter in signature.parameters.items():
            if not (slot and slot.supplied and not slot.supplied.if_missing and key in slot.supplied.names):
                spelt = f"{key}_" if RESERVED_KEY.fullmatch(f"{key}_") else key
                properties[spelt] = {**self.either(parameter.shapes), "description": docs.get(key, "")}
                conditions += self.beside(key, parameter, properties)
        for key, annotation in slot.supplied.extra if slot and slot.supplied else ():
            properties.setdefault(key, self.either(shapes_of(annotation)))
        schema = {"type": "object", "properties": properties, "additionalProperties": signature.open}
        schema["description"] = summary_of(component)
        if conditions:
            schema["allOf"] = conditions
        self.definitions[name] = schema
        return name

    def beside(self, key: str, parameter: Parameter, properties: Schema) -> list[Schema]:
        """Allow `key_class` and `key_args`, and say what the arguments are for each class."""
        slot = next((shape for shape in parameter.shapes if isinstance(shape, Slot)), None)
        if slot is None or slot.role is None:
            return []
        properties[f"{key}_class"] = {**TEXT, "examples": list(self.choices(slot))}
        properties |= {
            key + suffix: {"type": ["object", "array", "string", "null"]} for suffix in ARGUMENT_SUFFIXES
        }
        conditions = []
        for name, component in self.choices(slot).items():
            arguments = {"if": {"type": "object"}, "then": link(self.define(component, slot))}
            then = {"properties": {key + suffix: arguments for suffix in ARGUMENT_SUFFIXES}}
            conditions += [when(key, name, then), when(f"{key}_class", name, then)]
        return conditions

    def choices(self, slot: Slot) -> dict[str, Component]:
        role = slot.role.name if slot.role else "settings"
        found = {name: one for name, one in self.known.items() if self.registry.role_of(one) in (None, role)}
        if slot.role and slot.role.home:
            home = importlib.import_module(slot.role.home)
            names = [name for name in classes_of(home) if slot.supplied or name.lower().endswith(role)]
            found = {name: getattr(home, name) for name in names} | found
        return {
            name: one
            for name, one in found.items()
            if inspect.isclass(one) and fits(one, slot, self.registry)
        }

    def either(self, shapes: tuple[Shape, ...]) -> Schema:
        slots = [shape for shape in shapes if isinstance(shape, Slot)]
        options = [self.shape(shape) for shape in shapes if shape is not NULL and not isinstance(shape, Slot)]
        if slots:
            options.append(self.component(slots))
        return {"anyOf": [*options, link("stand-in")]}

    def shape(self, shape: Shape) -> Schema:
        if isinstance(shape, Single):
            if shape.kind in (int, float):
                return {"anyOf": [shape.schema, NUMBER_AS_TEXT]}
            is_text = shape.schema.get("type") == "string" and not shape.schema.keys() & {"enum", "const"}
            return {"type": ["string", "number", "boolean"]} if is_text else shape.schema
        if isinstance(shape, Listed):
            items = [self.either(item) for item in shape.items]
            bounds = {"minItems": len(items), "maxItems": len(items)} if shape.fixed else {}
            # A mapping changes items of an inherited list, by position or class.
            patch = {"propertyNames": {"pattern": r"^(-?\d+|[A-Z]\w*)$"}}
            return {
                "type": ["array", "object"],
                "items": items if shape.fixed else items[0],
                **bounds,
                **patch,
            }
        if isinstance(shape, Keyed):
            return {"type": "object", "additionalProperties": self.either(shape.values)}
        return {}

    def component(self, slots: list[Slot]) -> Schema:
        choices = {name: (one, slot) for slot in slots for name, one in self.choices(slot).items()}
        listed = any(slot.role and slot.role.listed for slot in slots)
        keys = ("class", "cls") if listed else ("class",)
        conditions = [
            when(key, name, link(self.define(*choice))) for name, choice in choices.items() for key in keys
        ]
        if default := next(filter(None, (default_component(slot, self.registry) for slot in slots)), None):
            named = {"anyOf": [{"required": ["class"]}, {"required": ["base"]}]}
            conditions.append({"if": named, "else": link(self.define(default))})
        name = {**TEXT, "examples": list(choices)}
        mapping: Schema = {"type": "object", "properties": dict.fromkeys(keys, name)}
        if conditions:
            mapping["allOf"] = conditions
        options = [mapping, name]
        if listed:
            options.append({"type": "array"})
        return {"anyOf": options}
