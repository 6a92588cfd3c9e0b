"""A JSON Schema for editors.

One file may be only part of an experiment, so the schema requires no key and allows unknown classes.
"""

import importlib
import inspect
from typing import Any

from concern.config.nodes import DECIMAL
from concern.config.registry import Component, Registry, classes_of
from concern.config.shapes import NULL, ListShape, MappingShape, ScalarShape, Shape, Shapes, Slot, shapes_of
from concern.config.signature import Parameter, argument_docs, signature_of, summary_of
from concern.config.slot_fit import default_component, fits_slot
from concern.config.syntax import ARGUMENT_SUFFIXES, RESERVED_KEY

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
NAMES: Schema = {"type": ["array", "string", "null"], "items": TEXT}
# A reference, a placeholder, or the null that takes an inherited value away, may stand for any value.
ANY_VALUE_TEXT: Schema = {"type": ["string", "null"], "pattern": r"^\^|\$"}
# YAML 1.1 takes 4e-4 for text.
NUMBER_AS_TEXT: Schema = {"type": "string", "pattern": f"^({DECIMAL.pattern})$"}


def schema_ref(name: str, *inner_keys: str) -> Schema:
    """Return a `$ref` to one of the schema's definitions, or to the part of it at `inner_keys`."""
    return {"$ref": "/".join(["#/definitions", name, *inner_keys])}


def if_key_equals(key: str, value: Any, then: Schema) -> Schema:
    """Return a schema that applies `then` to the mappings in which `key` has `value`."""
    return {"if": {"required": [key], "properties": {key: {"const": value}}}, "then": then}


class SchemaWriter:
    """Makes the JSON Schema of experiment files, for the components that a registry knows."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.components = registry.all_components()
        self.definitions: dict[str, Schema] = {"stand-in": ANY_VALUE_TEXT}
        self.names: dict[Component, str] = {}

    def write(self, root: type) -> Schema:
        """Return the whole schema of a file whose top-level keys describe the class `root`."""
        self.define(root)  # The root comes first, so that each class is first met in its slot.
        class_conditions = [
            if_key_equals("class", name, self.with_keys(component, {"name": TEXT}))
            for name, component in self.components.items()
        ]
        properties = {"name": TEXT, "base": TEXT, "class": {**TEXT, "examples": list(self.components)}}
        self.definitions["definition"] = {
            "type": "object",
            "required": ["name"],
            "properties": properties,
            "allOf": class_conditions,
        }
        define = {
            "anyOf": [
                {"type": ["array", "null"], "items": schema_ref("definition")},
                schema_ref("definition"),
            ]
        }
        document = self.with_keys(root, {"import": NAMES, "package": NAMES, "define": define})
        heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "labrig experiment"}
        return {**heading, **document, "definitions": self.definitions}

    def with_keys(self, component: Component, keys: dict[str, Schema]) -> Schema:
        """Return the schema of a component's mapping, with further `keys` allowed in it."""
        name = self.define(component)
        schema = self.definitions[name]
        return {
            **schema,
            "properties": {key: schema_ref(name, "properties", key) for key in schema["properties"]} | keys,
        }

    def define(self, component: Component, slot: Slot | None = None) -> str:
        """Add the schema of a component's keys to the definitions, once, and return its name there.

        Args:
            slot: The place where the component is first met, which may supply or add keys.
        """
        if component in self.names:
            return self.names[component]
        name = component.__name__
        if name in self.names.values():
            name += f"-{len(self.names)}"
        self.names[component] = name
        signature = signature_of(component)
        docs = argument_docs(component)
        supplied = slot.supplied if slot else None
        supplied_keys = supplied.names if supplied and not supplied.if_missing else ()
        properties: Schema = {"class": TEXT, "base": TEXT}
        if slot and slot.role and slot.role.listed:
            properties["cls"] = TEXT
        conditions: list[Schema] = []
        for key, parameter in signature.parameters.items():
            if key not in supplied_keys:
                written_key = f"{key}_" if RESERVED_KEY.fullmatch(f"{key}_") else key
                properties[written_key] = {
                    **self.union_schema(parameter.shapes),
                    "description": docs.get(key, ""),
                }
                conditions += self.add_args_keys(key, parameter, properties)
        for key, annotation in supplied.extra if supplied else ():
            properties.setdefault(key, self.union_schema(shapes_of(annotation)))
        schema = {"type": "object", "properties": properties, "additionalProperties": signature.open}
        schema["description"] = summary_of(component)
        if conditions:
            schema["allOf"] = conditions
        self.definitions[name] = schema
        return name

    def add_args_keys(self, key: str, parameter: Parameter, properties: Schema) -> list[Schema]:
        """Add `KEY_class` and `KEY_args` to `properties`, if the parameter `key` takes a component of a role.

        Return the conditions that say which arguments `KEY_args` may hold for each class.
        """
        slot = next((shape for shape in parameter.shapes if isinstance(shape, Slot)), None)
        if slot is None or slot.role is None:
            return []
        properties[f"{key}_class"] = {**TEXT, "examples": list(self.choices(slot))}
        properties |= {
            key + suffix: {"type": ["object", "array", "string", "null"]} for suffix in ARGUMENT_SUFFIXES
        }
        conditions = []
        for name, component in self.choices(slot).items():
            arguments = {"if": {"type": "object"}, "then": schema_ref(self.define(component, slot))}
            then = {"properties": {key + suffix: arguments for suffix in ARGUMENT_SUFFIXES}}
            conditions += [if_key_equals(key, name, then), if_key_equals(f"{key}_class", name, then)]
        return conditions

    def choices(self, slot: Slot) -> dict[str, Component]:
        """Return the classes that an editor should offer for `slot`, by name."""
        role = slot.role.name if slot.role else "settings"
        candidates = {
            name: component
            for name, component in self.components.items()
            if self.registry.role_of(component) in (None, role)
        }
        if slot.role and slot.role.home:
            home = importlib.import_module(slot.role.home)
            names = [name for name in classes_of(home) if slot.supplied or name.lower().endswith(role)]
            candidates = {name: getattr(home, name) for name in names} | candidates
        return {
            name: component
            for name, component in candidates.items()
            if inspect.isclass(component) and fits_slot(component, slot, self.registry)
        }

    def union_schema(self, shapes: Shapes) -> Schema:
        """Return the schema of a value that has any of `shapes`, or is a reference or a placeholder."""
        slots = [shape for shape in shapes if isinstance(shape, Slot)]
        options = [
            self.value_schema(shape) for shape in shapes if shape is not NULL and not isinstance(shape, Slot)
        ]
        if slots:
            options.append(self.component_schema(slots))
        return {"anyOf": [*options, schema_ref("stand-in")]}

    def value_schema(self, shape: Shape) -> Schema:
        """Return the schema of a scalar, list or mapping shape. Any other shape allows every value."""
        if isinstance(shape, ScalarShape):
            if shape.kind in (int, float):
                return {"anyOf": [shape.schema, NUMBER_AS_TEXT]}
            is_text = shape.schema.get("type") == "string" and not shape.schema.keys() & {"enum", "const"}
            return {"type": ["string", "number", "boolean"]} if is_text else shape.schema
        if isinstance(shape, ListShape):
            items = [self.union_schema(item) for item in shape.items]
            bounds = {"minItems": len(items), "maxItems": len(items)} if shape.has_fixed_length else {}
            # A mapping changes items of an inherited list, by position or class.
            patch_keys = {"propertyNames": {"pattern": r"^(-?\d+|[A-Z]\w*)$"}}
            return {
                "type": ["array", "object"],
                "items": items if shape.has_fixed_length else items[0],
                **bounds,
                **patch_keys,
            }
        if isinstance(shape, MappingShape):
            return {"type": "object", "additionalProperties": self.union_schema(shape.values)}
        return {}

    def component_schema(self, slots: list[Slot]) -> Schema:
        """Return the schema of a component in one of `slots`: a class's name, or a mapping of arguments."""
        choices = {
            name: (component, slot) for slot in slots for name, component in self.choices(slot).items()
        }
        allows_list = any(slot.role and slot.role.listed for slot in slots)
        keys = ("class", "cls") if allows_list else ("class",)
        conditions = [
            if_key_equals(key, name, schema_ref(self.define(*choice)))
            for name, choice in choices.items()
            for key in keys
        ]
        for slot in slots:
            if default := default_component(slot, self.registry):
                names_class = {"anyOf": [{"required": ["class"]}, {"required": ["base"]}]}
                conditions.append({"if": names_class, "else": schema_ref(self.define(default))})
                break
        name = {**TEXT, "examples": list(choices)}
        mapping: Schema = {"type": "object", "properties": dict.fromkeys(keys, name)}
        if conditions:
            mapping["allOf"] = conditions
        options = [mapping, name]
        if allows_list:
            options.append({"type": "array"})
        return {"anyOf": options}
