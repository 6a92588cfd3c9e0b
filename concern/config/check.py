"""Checking the resolved nodes against the constructors' annotations. Nothing is constructed.

The walk reports every mistake and returns a plan: plain values, with a Call for each component.
"""

import inspect
from dataclasses import replace
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from concern.config.advice import sweep_hint, syntax_hint
from concern.config.arguments import ArgsEntries, ArgumentChecker, is_unset
from concern.config.compose import ROOT
from concern.config.context import CheckContext
from concern.config.mistakes import Budget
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
    is_null,
)
from concern.config.plan import Call
from concern.config.python_reader import PythonReader, is_class_or_function
from concern.config.ready_made import as_plain_value, is_accepted, is_ready_made_record, ready_made_record
from concern.config.registry import Component
from concern.config.resolve import definition_path
from concern.config.scalars import ScalarMismatch, read_scalar
from concern.config.shapes import (
    ANYTHING,
    NULL,
    ListShape,
    MappingShape,
    ScalarShape,
    Shapes,
    Slot,
    in_words,
)
from concern.config.signature import signature_of
from concern.config.slot_fit import default_component, slot_mismatch, torch_loader_complaint, unknown_class
from concern.config.syntax import unescape_key
from concern.errors import nearest
from concern.interval import Interval
from concern.other_tools import HYDRA_KEYS

ANY_LIST = ListShape([(ANYTHING,)], has_fixed_length=False, container=list)
ANY_MAPPING = MappingShape((ANYTHING,), (ANYTHING,))
ANY_SLOT = Slot(object)


class Checker:
    """Walks the resolved nodes of an experiment, reports every mistake, and makes the plan.

    Each `check_…` method returns the plan for one node, or a `Broken` node after a mistake. Their `shapes`
    are the types that the node's place accepts, and `args_entries` are any keys such as `model_args` that
    stand beside it.
    """

    def __init__(self, context: CheckContext) -> None:
        self.context = context
        self.definitions = context.definitions
        self.registry = context.registry
        self.report = context.report
        self.budget = Budget(context.report)
        self.depth = 0
        self.open_definitions: list[str] = []  # The check is inside these definitions, the outermost first.
        # A definition that is used in several places is one Call. The flag says whether the call is partial.
        self.calls: dict[tuple[Node, Component, bool], Call] = {}

    def check_experiment(self) -> Any:
        """Check the top-level keys and all that they use, and return the plan of the whole experiment."""
        self.open_definitions = [ROOT]
        return self.check_value(self.definitions[ROOT], (Slot(self.context.root),), ())

    def check_unused_definitions(self) -> None:
        """Report the mistakes in the definitions that nothing uses, other than missing arguments."""
        self.context.allows_incomplete = True
        for name, node in self.definitions.items():
            if name not in self.context.used_definitions:
                self.open_definitions = [name]
                self.check_value(node, (ANYTHING,), definition_path(name))

    def check_value(self, node: Node, shapes: Shapes, path: KeyPath, args_entries: ArgsEntries = ()) -> Any:
        """Check any kind of node against `shapes`, and return its plan: a plain value, a container or a Call.

        Args:
            args_entries: The keys such as `model_args` that stand beside the node and give its arguments.
        """
        self.depth += 1
        self.budget.spend(node.origin, self.depth - len(self.open_definitions) // 2, path)
        try:
            if isinstance(node, Broken):
                self.report.failure_count += 1
                return node
            if isinstance(node, Reference):
                return self.check_reference(node, shapes, path, args_entries)
            if isinstance(node, PythonObject):
                return self.check_python_object(node, shapes, path, args_entries)
            if isinstance(node, Scalar):
                return self.check_scalar(node, shapes, path, args_entries)
            if isinstance(node, Items):
                return self.check_items(node, shapes, path)
            assert isinstance(node, Table)
            return self.check_table(node, shapes, path, args_entries)
        finally:
            self.depth -= 1

    def check_reference(
        self, node: Reference, shapes: Shapes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Check the definition that a `^name` stands for, mark it as used, and return its plan."""
        if node.name in self.open_definitions:
            cycle = " → ".join([*self.open_definitions[self.open_definitions.index(node.name) :], node.name])
            return self.report.add(node.origin, path, f"the references form a cycle: {cycle}", "remove one")
        self.context.used_definitions.add(node.name)
        definition = self.definitions[node.name]
        if isinstance(definition, Table) and not self.check_definition_fits(definition, shapes, node, path):
            self.context.used_definitions.discard(node.name)  # Its own arguments are still to be checked.
            return Broken(node.origin)
        self.open_definitions.append(node.name)
        try:
            if args_entries and isinstance(definition, Table):  # Extra arguments make it another object.
                replaced_keys: list[str] = []
                for entry in args_entries:
                    if isinstance(entry.node, Table):
                        replaced_keys += entry.node.entries
                return self.check_value(definition.without(*replaced_keys), shapes, path, args_entries)
            return self.check_value(definition, shapes, definition_path(node.name))
        finally:
            self.open_definitions.pop()

    def check_definition_fits(
        self, definition: Table, shapes: Shapes, reference: Reference, path: KeyPath
    ) -> bool:
        """Return whether a definition is the kind of thing that `shapes` accept.

        If it is not, the mistake is reported at `reference`, where the definition is used.
        """
        if ANYTHING in shapes:
            return True
        slots = shapes_of_kind(Slot, shapes)
        name = definition.get("class")
        if not slots and (name or not shapes_of_kind(MappingShape, shapes)):
            self.report_unexpected(reference, shapes, path)
            return False
        component = self.registry.find(name, home_module(slots)) if isinstance(name, Scalar) else None
        return component is None or self.choose_slot(component, slots, reference, path) is not None

    def check_scalar(self, node: Scalar, shapes: Shapes, path: KeyPath, args_entries: ArgsEntries) -> Any:
        """Return a scalar as the type that `shapes` ask for, or as a component if it names a class there."""
        if ANYTHING in shapes:
            return node.natural_value
        try:
            value = read_scalar(node, shapes)
        except ScalarMismatch as reason:
            if not shapes_of_kind(ListShape, shapes) and (fix := sweep_hint(node, path)):
                return self.report_unexpected(node, shapes, path, fix)
            slots = shapes_of_kind(Slot, shapes)
            names_class = isinstance(node.natural_value, str) and bool(slots)
            if names_class and (self.registry.find(node, home_module(slots)) or not scalar_shapes(shapes)):
                return self.check_component(
                    node, Table(node.origin), slots, path, args_entries, is_bare_name=True
                )
            return self.report_unexpected(node, shapes, path, str(reason))
        if node.text == "1.0" and value == Interval(1):  # In Lightning, this means one epoch.
            self.report.warn(node.origin, path, "`1.0` means every step", "write `1 epoch`, or `1 step`")
        return value

    def check_python_object(
        self, node: PythonObject, shapes: Shapes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Return the plan for a class, a function or a ready-made object that was given from Python.

        An object such as a range or an array, which `shapes` do not accept as it is, is checked as the plain
        value that a file would give for it.
        """
        value = node.value
        slots = shapes_of_kind(Slot, shapes)
        if is_class_or_function(value) and slots:  # A class means what its name would in a file.
            return self.check_component(
                node, Table(node.origin), slots, path, args_entries, is_bare_name=True
            )
        if arguments := [entry for entry in args_entries if not is_null(entry.node)]:
            return self.report_already_built(node, arguments[0].key, path)
        if any(is_accepted(value, shape) for shape in shapes):
            node.written_as = ready_made_record(node)
            if is_class_or_function(value):
                return value
            return Call(type(value), node.origin, path, ready_made=value)
        if (scalar_shapes(shapes) or shapes_of_kind(ListShape, shapes)) and (
            plain_value := as_plain_value(value)
        ) is not None:
            node.written_as = PythonReader(self.budget).read(plain_value, node.origin)
            return self.check_value(node.written_as, shapes, path)
        return self.report_wrong_object(node, shapes, path)

    def report_wrong_object(self, node: PythonObject, shapes: Shapes, path: KeyPath) -> Broken:
        """Report, with the most specific advice, that a ready-made object is not what `shapes` accept."""
        value = node.value
        slots = shapes_of_kind(Slot, shapes)
        if not slots:
            return self.report_unexpected(node, shapes, path)
        if complaint := torch_loader_complaint(type(value), slots[0], value):
            return self.report.add(node.origin, path, *complaint)
        if self.registry.is_settings(slots[0].wanted):
            problem = f"expected the settings of labrig's {slots[0].topic}, found {describe(node)}"
            fix = f"give a dict of its arguments; see `labrig list {slots[0].topic}`"
            return self.report.add(node.origin, path, problem, fix)
        if complaint := slot_mismatch(type(value), slots[0], self.registry):
            return self.report.add(node.origin, path, *complaint)
        return self.report_unexpected(node, shapes, path)

    def report_already_built(self, ready_made: PythonObject, culprit: Node, path: KeyPath) -> Broken:
        """Report, at the node `culprit`, that a ready-made object cannot be given arguments."""
        problem = f"{describe(ready_made)} is already built, so it takes no arguments"
        return self.report.add(
            culprit.origin, path, problem, "pass them where the object is made, or give its class"
        )

    def check_items(self, node: Items, shapes: Shapes, path: KeyPath) -> Any:
        """Return the plan for a list, read as the first of `shapes` that fits it.

        In a slot that allows DB's `[Name, args…]`, the list describes a component.
        """
        slots = [slot for slot in shapes_of_kind(Slot, shapes) if slot.role and slot.role.listed]
        if node.items and slots:  # The list is DB's `[Name, args…]`.
            arguments = Entry(Scalar(node.origin, ""), Items(node.origin, node.items[1:]))
            return self.check_component(node.items[0], Table(node.origin), slots, path, (arguments,))
        list_shapes = [ANY_LIST] if ANYTHING in shapes else shapes_of_kind(ListShape, shapes)
        candidates = [
            shape
            for shape in list_shapes
            if not shape.has_fixed_length or len(shape.items) == len(node.items)
        ]
        if not candidates:
            return self.report_unexpected(node, shapes, path)
        if len(candidates) > 1:
            for shape in candidates:
                with self.report.discarding_mistakes():
                    failure_count = self.report.failure_count
                    plan = self.check_list_as(node, shape, path)
                    if self.report.failure_count == failure_count:
                        return plan
        return self.check_list_as(node, candidates[0], path)

    def check_list_as(self, node: Items, shape: ListShape, path: KeyPath) -> Any:
        """Check a list's items against one list shape, and return their plans in the shape's container."""
        plans = [
            self.check_value(item, shape.items[index if shape.has_fixed_length else 0], (*path, str(index)))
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

    def check_table(self, node: Table, shapes: Shapes, path: KeyPath, args_entries: ArgsEntries) -> Any:
        """Return the plan for a mapping, which is either a plain dict or the description of a component.

        The component's class comes from the key `class`, from the class name that the mapping overrides, or
        from the slot's default.
        """
        if is_ready_made_record(node):
            problem = "this came ready-made from a Python script, so a file cannot build it"
            fix = "run that script again, or write the class and its arguments here"
            return self.report.add(node.origin, path, problem, fix)
        overridden = node.overridden_scalar
        if isinstance(overridden, PythonObject) and not (
            is_class_or_function(overridden.value) or node.get("class")
        ):
            return self.report_already_built(overridden, node, path)
        slots = [ANY_SLOT] if ANYTHING in shapes else shapes_of_kind(Slot, shapes)
        mapping_shapes = [ANY_MAPPING] if ANYTHING in shapes else shapes_of_kind(MappingShape, shapes)
        name = node.get("class")
        if name is None and any(slot.role and slot.role.listed for slot in slots):
            name = node.get("cls")
        if name is None and mapping_shapes:
            return self.check_mapping(node, mapping_shapes[0], path)
        if not slots:
            fix = "write a key called `class` as `class_`" if mapping_shapes else ""
            return self.report_unexpected(node, shapes, path, fix)
        if (
            name is None
            and node.overridden_scalar
            and self.registry.find(node.overridden_scalar, home_module(slots))
        ):
            name = node.overridden_scalar
            node.entries = Table(node.origin).put("class", name).entries | node.entries
        if name is not None:
            return self.check_component(name, node, slots, path, args_entries)
        for slot in slots:
            if component := default_component(slot, self.registry):
                return self.check_call(component, node, slot, path, args_entries)
        return self.report_missing_class(node, shapes, path)

    def report_missing_class(self, node: Table, shapes: Shapes, path: KeyPath) -> Broken:
        """Report that a mapping names no class, in a slot that has no default class."""
        if misspelt_key := nearest("class", node.entries):
            key = node.entries[misspelt_key].key
            return self.report.add(
                key.origin, (*path, misspelt_key), f"unknown key `{misspelt_key}`", "did you mean `class`?"
            )
        fix = HYDRA_KEYS["_target_"] if "_target_" in node.entries else "add `class: …`"
        if len(path) == 1 and path[0] in self.definitions:
            fix += f", or `base: {path[0]}` to extend an earlier definition"
        return self.report.add_missing(
            node.origin, path, f"expected {in_words(shapes)}, but no `class` is named", fix
        )

    def check_mapping(self, node: Table, shape: MappingShape, path: KeyPath) -> dict[Any, Any]:
        """Return a plain mapping as a dict of plans. An entry that a null has removed is deleted."""
        plan = {}
        for key, entry in list(node.entries.items()):
            if is_unset(entry.node, shape.values):
                del node.entries[key]
                continue
            name = self.check_value(entry.key, shape.keys, (*path, key))
            if name == key:  # The key is text, and was not read as a number or the like.
                name = unescape_key(key)
            plan[name] = self.check_value(entry.node, shape.values, (*path, key))
        return plan

    def check_component(
        self,
        name: Node,
        node: Table,
        slots: list[Slot],
        path: KeyPath,
        args_entries: ArgsEntries,
        is_bare_name: bool = False,
    ) -> Any:
        """Return the Call of the class that `name` names, with the arguments in `node` and `args_entries`.

        If the slot wants the class or function itself, and no argument is given, that is returned instead.

        Args:
            is_bare_name: Whether the name was written alone, and not as the `class` of a mapping.
        """
        component = self.find_component(name, slots, path)
        if component is None:
            for key, entry in node.entries.items():  # The components inside it can still be checked.
                self.check_value(entry.node, (ANYTHING,), (*path, key))
            self.report.failure_count += 1
            return Broken(name.origin)
        slot = self.choose_slot(component, slots, name, path)
        if slot is None:
            return Broken(name.origin)
        is_the_callable = is_bare_name and inspect.isroutine(component) and slot.methods == ["__call__"]
        if (slot.takes_class or is_the_callable) and not args_entries and not node.without("class").entries:
            return component
        return self.check_call(component, node, slot, path, args_entries)

    def find_component(self, name: Node, slots: list[Slot], path: KeyPath) -> Component | None:
        """Return the class or function that `name` stands for, or report a mistake and return None."""
        if isinstance(name, PythonObject):
            if not is_class_or_function(name.value):
                self.report_already_built(name, name, path)
                return None
            # A built-in's module may change between releases; its plain name does not.
            text = name.value.__name__ if self.registry.role_of(name.value) else name.text
            name.written_as = Scalar(name.origin, text, quoted=True)
        if not isinstance(name, Scalar) or name.is_null:
            if not isinstance(name, Broken):
                problem = f"expected the name of a class, found {describe(name)}"
                self.report.add(name.origin, path, problem, "write an argument called `class` as `class_`")
            return None
        component = self.registry.find(name, home_module(slots))
        if component is None and not self.registry.is_incomplete:
            self.report.add_missing(
                name.origin, path, *unknown_class(name, slots[0], self.registry, self.definitions)
            )
        return component

    def choose_slot(
        self, component: Component, slots: list[Slot], name_node: Node, path: KeyPath
    ) -> Slot | None:
        """Return the one of `slots` that `component` fits, or report a mistake and return None."""
        fitting_slots = []
        complaints = []
        for slot in slots:
            if complaint := slot_mismatch(component, slot, self.registry):
                complaints.append(complaint)
            else:
                fitting_slots.append(slot)
        if not fitting_slots:
            self.report.add(name_node.origin, path, *complaints[0])
            return None
        # A function fits any slot, but its parameters show whether it expects the arguments that a slot
        # supplies.
        parameter_names = signature_of(component).parameters.keys()
        for slot in fitting_slots:
            if slot.supplied and parameter_names >= set(slot.supplied.names):
                return slot
        return fitting_slots[0]

    def check_call(
        self, component: Component, node: Table, slot: Slot, path: KeyPath, args_entries: ArgsEntries
    ) -> Call:
        """Return the Call of `component` with the checked arguments of `node`, made only once for each node.

        The call is partial if labrig supplies further arguments later, such as an optimizer's parameters.
        """
        if slot.supplied and slot.supplied.if_missing:
            parameters = signature_of(component).parameters
            required_keys = [
                key for key in slot.supplied.names if key in parameters and parameters[key].is_required
            ]
            if all(node.get(key) is not None for key in required_keys):
                slot = replace(slot, supplied=None)
        is_partial = slot.supplied is not None or slot.takes_class
        if (node, component, is_partial) not in self.calls:
            call = Call(component, (node.get("class") or node).origin, path, partial=is_partial)
            ArgumentChecker(self.context, self.check_value, call, slot).check(node, args_entries)
            self.calls[node, component, is_partial] = call
        return self.calls[node, component, is_partial]

    def report_unexpected(self, node: Node, shapes: Shapes, path: KeyPath, fix: str = "") -> Broken:
        """Report that `node` is none of the things that `shapes` accept. Without `fix`, one is worked out."""
        expected = in_words(shapes)
        if fix and isinstance(node, Scalar):  # The fix is a validator's own reason.
            return self.report.add(node.origin, path, f"{describe(node)} is not allowed here", fix)
        if isinstance(node, Scalar):
            fix = scalar_fix(node, shapes)
        elif not fix:
            fix = f"give {expected}"
        return self.report.add(node.origin, path, f"expected {expected}, found {describe(node)}", fix)


def scalar_fix(node: Scalar, shapes: Shapes) -> str:
    """Return the most specific advice for a scalar that fits none of `shapes`."""
    if fix := syntax_hint(node):
        return fix
    choices = [str(choice) for shape in scalar_shapes(shapes) for choice in shape.schema.get("enum", ())]
    if match := nearest(node.text, choices):
        return f"did you mean `{match}`?"
    if not scalar_shapes(shapes):
        if slots := shapes_of_kind(Slot, shapes):
            return f"give a class or a mapping of its arguments; see `labrig list {slots[0].topic}`"
        if shapes_of_kind(ListShape, shapes):
            return "write a list in brackets: `[first, second]`"
    return f"give {in_words(shapes)}"


def shapes_of_kind(kind: Any, shapes: Shapes) -> list[Any]:
    """Return those of `shapes` that are instances of the Shape subclass `kind`."""
    return [shape for shape in shapes if isinstance(shape, kind)]


def scalar_shapes(shapes: Shapes) -> list[ScalarShape]:
    """Return those of `shapes` that accept a single value other than null."""
    return [shape for shape in shapes_of_kind(ScalarShape, shapes) if shape is not NULL]


def home_module(slots: list[Slot]) -> str | None:
    """Return the module, such as `torch.optim`, whose classes these slots take by bare name, or None."""
    return next((slot.role.home for slot in slots if slot.role and slot.role.home), None)
