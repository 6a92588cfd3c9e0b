"""Checking the resolved nodes against the constructors' annotations. Nothing is constructed.

The walk reports every mistake and returns a plan: plain values, with a Call for each component.
"""

import inspect
from dataclasses import replace
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from concern.config.advice import sweep_hint, syntax_hint
from concern.config.arguments import ArgumentChecker, is_unset
from concern.config.compose import ROOT
from concern.config.mistakes import Budget, Report
from concern.config.nodes import (
    Broken,
    Entry,
    Items,
    KeyPath,
    Node,
    PythonObject,
    Reference,
    Scalar,
    Table,
    describe,
)
from concern.config.plan import Call
from concern.config.python_reader import PythonReader, is_class_or_function
from concern.config.ready_made import as_plain_value, is_accepted, is_record, record_of
from concern.config.registry import Component, Registry
from concern.config.resolve import path_of
from concern.config.scalars import Misfit, read_scalar
from concern.config.shapes import ANYTHING, NULL, Keyed, Listed, Shape, Single, Slot, in_words
from concern.config.signature import signature_of
from concern.config.slot_fit import default_component, misfit, torch_loader_complaint, unknown_class
from concern.config.syntax import unescape_key
from concern.errors import nearest
from concern.interval import Interval
from concern.other_tools import HYDRA_KEYS

Shapes = tuple[Shape, ...]

ANY_LIST = Listed([(ANYTHING,)], fixed=False, container=list)
ANY_MAPPING = Keyed((ANYTHING,), (ANYTHING,))
ANY_SLOT = Slot(object)


class Checker:
    def __init__(self, definitions: dict[str, Node], registry: Registry, report: Report) -> None:
        self.definitions = definitions
        self.registry = registry
        self.report = report
        self.budget = Budget(report)
        self.root: type | None = None
        self.depth = 0
        self.open_definitions: list[str] = []
        self.used = {ROOT}
        self.shared: dict[tuple[Node, Component, bool], Call] = {}
        self.templates = False  # true while checking unused definitions, which may be incomplete bases

    def check(self, root: type) -> Any:
        self.root, self.open_definitions = root, [ROOT]
        return self.value(self.definitions[ROOT], (Slot(root),), ())

    def check_unused(self) -> None:
        self.templates = True
        for name, node in self.definitions.items():
            if name not in self.used:
                self.open_definitions = [name]
                self.value(node, (ANYTHING,), path_of(name))

    def value(self, node: Node, shapes: Shapes, path: KeyPath, beside: tuple[Entry, ...] = ()) -> Any:
        """The plan for `node`. `beside` holds any `_args` written next to a class's name."""
        self.depth += 1
        self.budget.spend(node.origin, self.depth - len(self.open_definitions) // 2, path)
        try:
            if isinstance(node, Broken):
                self.report.failures += 1
                return node
            if isinstance(node, Reference):
                return self.reference(node, shapes, path, beside)
            if isinstance(node, PythonObject):
                return self.python_object(node, shapes, path, beside)
            if isinstance(node, Scalar):
                return self.scalar(node, shapes, path, beside)
            if isinstance(node, Items):
                return self.items(node, shapes, path)
            assert isinstance(node, Table)
            return self.table(node, shapes, path, beside)
        finally:
            self.depth -= 1

    def reference(self, node: Reference, shapes: Shapes, path: KeyPath, beside: tuple[Entry, ...]) -> Any:
        if node.name in self.open_definitions:
            cycle = " → ".join([*self.open_definitions[self.open_definitions.index(node.name) :], node.name])
            return self.report.add(node.origin, path, f"the references form a cycle: {cycle}", "remove one")
        self.used.add(node.name)
        definition = self.definitions[node.name]
        if isinstance(definition, Table) and not self.admits(definition, shapes, node, path):
            self.used.discard(node.name)  # its own arguments are still to be checked
            return Broken(node.origin)
        self.open_definitions.append(node.name)
        try:
            if beside and isinstance(definition, Table):  # extra arguments make it another object
                replaced = [
                    key for entry in beside if isinstance(entry.node, Table) for key in entry.node.entries
                ]
                return self.value(definition.without(*replaced), shapes, path, beside)
            return self.value(definition, shapes, path_of(node.name))
        finally:
            self.open_definitions.pop()

    def admits(self, definition: Table, shapes: Shapes, use: Reference, path: KeyPath) -> bool:
        """Whether a definition is the right kind of thing; if not, the mistake is where it is used."""
        if ANYTHING in shapes:
            return True
        slots, name = of_kind(Slot, shapes), definition.get("class")
        if not slots and (name or not of_kind(Keyed, shapes)):
            self.unexpected(use, shapes, path)
            return False
        component = self.registry.find(name, home_of(slots)) if isinstance(name, Scalar) else None
        return component is None or self.slot_for(component, slots, use, path) is not None

    def scalar(self, node: Scalar, shapes: Shapes, path: KeyPath, beside: tuple[Entry, ...]) -> Any:
        if ANYTHING in shapes:
            return node.natural
        try:
            value = read_scalar(node, shapes)
        except Misfit as reason:
            if not of_kind(Listed, shapes) and (fix := sweep_hint(node, path)):
                return self.unexpected(node, shapes, path, fix)
            slots = of_kind(Slot, shapes)
            names_class = isinstance(node.natural, str) and bool(slots)
            if names_class and (self.registry.find(node, home_of(slots)) or not singles(shapes)):
                return self.component(node, Table(node.origin), slots, path, beside, bare=True)
            return self.unexpected(node, shapes, path, str(reason))
        if node.text == "1.0" and value == Interval(1):  # which means an epoch in Lightning
            self.report.warn(node.origin, path, "`1.0` means every step", "write `1 epoch`, or `1 step`")
        return value

    def python_object(
        self, node: PythonObject, shapes: Shapes, path: KeyPath, beside: tuple[Entry, ...]
    ) -> Any:
        value, slots = node.value, of_kind(Slot, shapes)
        if is_class_or_function(value) and slots:  # it means what its name would in a file
            return self.component(node, Table(node.origin), slots, path, beside, bare=True)
        if arguments := [entry for entry in beside if not getattr(entry.node, "null", False)]:
            return self.refuse_arguments(node, arguments[0].key, path)
        if any(is_accepted(value, shape) for shape in shapes):
            node.written_as = record_of(node)
            return (
                value
                if is_class_or_function(value)
                else Call(type(value), node.origin, path, ready_made=value)
            )
        if (singles(shapes) or of_kind(Listed, shapes)) and (plain := as_plain_value(value)) is not None:
            node.written_as = PythonReader(self.budget).read(plain, node.origin)
            return self.value(node.written_as, shapes, path)
        if not slots:
            return self.unexpected(node, shapes, path)
        if complaint := torch_loader_complaint(type(value), slots[0], value):
            return self.report.add(node.origin, path, *complaint)
        if self.registry.is_settings(slots[0].wanted):
            problem = f"expected the settings of labrig's {slots[0].topic}, found {describe(node)}"
            fix = f"give a dict of its arguments; see `labrig list {slots[0].topic}`"
            return self.report.add(node.origin, path, problem, fix)
        if complaint := misfit(type(value), slots[0], self.registry):
            return self.report.add(node.origin, path, *complaint)
        return self.unexpected(node, shapes, path)

    def refuse_arguments(self, ready: PythonObject, at: Node, path: KeyPath) -> Broken:
        problem = f"{describe(ready)} is already built, so it takes no arguments"
        return self.report.add(
            at.origin, path, problem, "pass them where the object is made, or give its class"
        )

    def items(self, node: Items, shapes: Shapes, path: KeyPath) -> Any:
        slots = [slot for slot in of_kind(Slot, shapes) if slot.role and slot.role.listed]
        if node.items and slots:  # DB's `[Name, args…]`
            rest = Entry(Scalar(node.origin, ""), Items(node.origin, node.items[1:]))
            return self.component(node.items[0], Table(node.origin), slots, path, (rest,))
        lists = [ANY_LIST] if ANYTHING in shapes else of_kind(Listed, shapes)
        fitting = [shape for shape in lists if not shape.fixed or len(shape.items) == len(node.items)]
        if not fitting:
            return self.unexpected(node, shapes, path)
        if len(fitting) > 1:
            for shape in fitting:
                with self.report.trial():
                    failures = self.report.failures
                    plan = self.list_of(node, shape, path)
                    if self.report.failures == failures:
                        return plan
        return self.list_of(node, fitting[0], path)

    def list_of(self, node: Items, shape: Listed, path: KeyPath) -> Any:
        plans = [
            self.value(item, shape.items[index if shape.fixed else 0], (*path, str(index)))
            for index, item in enumerate(node.items)
        ]
        try:
            if shape.constraints:
                TypeAdapter(Annotated[list, *shape.constraints]).validate_python(plans)
            return shape.container(plans)
        except ValidationError as error:
            return self.report.add(node.origin, path, error.errors()[0]["msg"], "change the list")
        except (TypeError, ValueError):
            return self.report.add(
                node.origin,
                path,
                f"these items do not make a {shape.container.__name__}",
                "give plain values",
            )

    def table(self, node: Table, shapes: Shapes, path: KeyPath, beside: tuple[Entry, ...]) -> Any:
        if is_record(node):
            problem = "this came ready-made from a Python script, so a file cannot build it"
            fix = "run that script again, or write the class and its arguments here"
            return self.report.add(node.origin, path, problem, fix)
        under = node.laid_over
        if isinstance(under, PythonObject) and not (is_class_or_function(under.value) or node.get("class")):
            return self.refuse_arguments(under, node, path)
        slots = [ANY_SLOT] if ANYTHING in shapes else of_kind(Slot, shapes)
        mappings = [ANY_MAPPING] if ANYTHING in shapes else of_kind(Keyed, shapes)
        name = node.get("class")
        if name is None and any(slot.role and slot.role.listed for slot in slots):
            name = node.get("cls")
        if name is None and mappings:
            return self.mapping(node, mappings[0], path)
        if not slots:
            fix = "write a key called `class` as `class_`" if mappings else ""
            return self.unexpected(node, shapes, path, fix)
        if name is None and node.laid_over and self.registry.find(node.laid_over, home_of(slots)):
            name = node.laid_over
            node.entries = Table(node.origin).put("class", name).entries | node.entries
        if name is not None:
            return self.component(name, node, slots, path, beside)
        for slot in slots:
            if component := default_component(slot, self.registry):
                return self.call(component, node, slot, path, beside)
        if misspelt := nearest("class", node.entries):
            key = node.entries[misspelt].key
            return self.report.add(
                key.origin, (*path, misspelt), f"unknown key `{misspelt}`", "did you mean `class`?"
            )
        fix = HYDRA_KEYS["_target_"] if "_target_" in node.entries else "add `class: …`"
        if len(path) == 1 and path[0] in self.definitions:
            fix += f", or `base: {path[0]}` to extend an earlier definition"
        return self.report.missing(
            node.origin, path, f"expected {in_words(shapes)}, but no `class` is named", fix
        )

    def mapping(self, node: Table, shape: Keyed, path: KeyPath) -> dict[Any, Any]:
        plan = {}
        for key, entry in list(node.entries.items()):
            if is_unset(entry.node, shape.values):
                del node.entries[key]
                continue
            name = self.value(entry.key, shape.keys, (*path, key))
            plan[unescape_key(key) if name == key else name] = self.value(
                entry.node, shape.values, (*path, key)
            )
        return plan

    def component(
        self,
        name: Node,
        node: Table,
        slots: list[Slot],
        path: KeyPath,
        beside: tuple[Entry, ...],
        bare: bool = False,
    ) -> Any:
        component = self.find(name, slots, path)
        if component is None:
            for key, entry in node.entries.items():  # the components inside it can still be checked
                self.value(entry.node, (ANYTHING,), (*path, key))
            self.report.failures += 1
            return Broken(name.origin)
        slot = self.slot_for(component, slots, name, path)
        if slot is None:
            return Broken(name.origin)
        is_the_callable = bare and inspect.isroutine(component) and slot.methods == ["__call__"]
        if (slot.uncalled or is_the_callable) and not beside and not node.without("class").entries:
            return component
        return self.call(component, node, slot, path, beside)

    def find(self, name: Node, slots: list[Slot], path: KeyPath) -> Component | None:
        if isinstance(name, PythonObject):
            if not is_class_or_function(name.value):
                self.refuse_arguments(name, name, path)
                return None
            # A built-in's module may change between releases; its plain name does not.
            text = name.value.__name__ if self.registry.role_of(name.value) else name.text
            name.written_as = Scalar(name.origin, text, quoted=True)
        if not isinstance(name, Scalar) or name.null:
            if not isinstance(name, Broken):
                problem = f"expected the name of a class, found {describe(name)}"
                self.report.add(name.origin, path, problem, "write an argument called `class` as `class_`")
            return None
        component = self.registry.find(name, home_of(slots))
        if component is None and not self.registry.incomplete:
            self.report.missing(
                name.origin, path, *unknown_class(name, slots[0], self.registry, self.definitions)
            )
        return component

    def slot_for(self, component: Component, slots: list[Slot], at: Node, path: KeyPath) -> Slot | None:
        misfits = [misfit(component, slot, self.registry) for slot in slots]
        if fitting := [slot for slot, complaint in zip(slots, misfits, strict=True) if complaint is None]:
            # A function fits any slot, but its arguments show whether it waits for what one supplies.
            takes = signature_of(component).parameters.keys()
            waiting = (slot for slot in fitting if slot.supplied and takes >= set(slot.supplied.names))
            return next(waiting, fitting[0])
        self.report.add(at.origin, path, *next(filter(None, misfits)))
        return None

    def call(
        self, component: Component, node: Table, slot: Slot, path: KeyPath, beside: tuple[Entry, ...]
    ) -> Call:
        if slot.supplied and slot.supplied.if_missing:
            parameters = signature_of(component).parameters
            needed = [key for key in slot.supplied.names if key in parameters and parameters[key].required]
            if all(node.get(key) is not None for key in needed):
                slot = replace(slot, supplied=None)
        partial = slot.supplied is not None or slot.uncalled
        if (node, component, partial) not in self.shared:
            call = Call(component, (node.get("class") or node).origin, path, partial=partial)
            ArgumentChecker(self, call, slot).check(node, beside)
            self.shared[node, component, partial] = call
        return self.shared[node, component, partial]

    def unexpected(self, node: Node, shapes: Shapes, path: KeyPath, fix: str = "") -> Broken:
        expected = in_words(shapes)
        if fix and isinstance(node, Scalar):  # a validator's own reason
            return self.report.add(node.origin, path, f"{describe(node)} is not allowed here", fix)
        if isinstance(node, Scalar):
            fix = scalar_fix(node, shapes)
        elif not fix:
            fix = f"give {expected}"
        return self.report.add(node.origin, path, f"expected {expected}, found {describe(node)}", fix)


def scalar_fix(node: Scalar, shapes: Shapes) -> str:
    """The most specific advice for a scalar that fits none of `shapes`."""
    if fix := syntax_hint(node):
        return fix
    choices = [str(one) for shape in singles(shapes) for one in shape.schema.get("enum", ())]
    if match := nearest(node.text, choices):
        return f"did you mean `{match}`?"
    if not singles(shapes):
        if slots := of_kind(Slot, shapes):
            return f"give a class or a mapping of its arguments; see `labrig list {slots[0].topic}`"
        if of_kind(Listed, shapes):
            return "write a list in brackets: `[first, second]`"
    return f"give {in_words(shapes)}"


def of_kind(kind: Any, shapes: Shapes) -> list[Any]:
    return [shape for shape in shapes if isinstance(shape, kind)]


def singles(shapes: Shapes) -> list[Single]:
    return [shape for shape in of_kind(Single, shapes) if shape is not NULL]


def home_of(slots: list[Slot]) -> str | None:
    return next((slot.role.home for slot in slots if slot.role and slot.role.home), None)
