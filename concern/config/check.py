"""Checking the resolved nodes against the constructors' annotations. Nothing is constructed.

The check reports every mistake and returns a plan: plain values, with a Call for each component.
"""

from contextlib import nullcontext
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from concern.config.advice import sweep_hint
from concern.config.arguments import ArgsEntries, is_unset
from concern.config.component_match import default_component
from concern.config.components import ComponentChecker, home_module
from concern.config.compose import ROOT
from concern.config.context import CheckContext
from concern.config.mismatches import (
    report_already_built,
    report_missing_class,
    report_unexpected,
    report_wrong_object,
)
from concern.config.mistakes import Budget, Mistake
from concern.config.nodes import (
    Broken,
    Entry,
    KeyPath,
    ListNode,
    MappingNode,
    Node,
    PythonObject,
    Reference,
    Scalar,
    SecretText,
    is_null,
)
from concern.config.plan import Call
from concern.config.python_reader import PythonReader, is_class_or_function
from concern.config.ready_made import as_plain_value, is_accepted, is_ready_made_record, ready_made_record
from concern.config.resolve import definition_path
from concern.config.scalars import ScalarMismatch, read_scalar
from concern.config.syntax import unescape_key
from concern.config.value_types import (
    ANYTHING,
    AcceptedTypes,
    ComponentType,
    ListType,
    MappingType,
    scalar_types,
    select_types,
)
from concern.interval import Interval

ANY_LIST = ListType([(ANYTHING,)], has_fixed_length=False, container=list)
ANY_MAPPING = MappingType((ANYTHING,), (ANYTHING,))
ANY_COMPONENT = ComponentType(object)


class Checker:
    """Validates the nodes of an experiment, reports every mistake, and makes the plan.

    Most `check_…` methods return the checked value of one node: a plain value, a container, or a Call for a
    component. After reporting a mistake they return a `Broken` node instead. They share these arguments:

    - `accepted_types` are the types that the annotation of the receiving parameter allows.
    - `path` is the node's key path, for error messages.
    - `args_entries` are sibling keys, such as `model_args` for `model`, that hold a component's arguments.
    """

    def __init__(self, context: CheckContext) -> None:
        """Prepare to validate one experiment. `context` has its definitions and collects its mistakes."""
        self.context = context
        self.definitions = context.definitions
        self.registry = context.registry
        self.report = context.report
        self.budget = Budget(context.report)
        self.depth = 0
        self.open_definitions: list[str] = []  # the stack of definitions being checked, to detect cycles
        self.components = ComponentChecker(context, self.check_value)

    def check_experiment(self) -> Any:
        """Check the top-level keys and everything they refer to, and return the tree of constructor calls."""
        self.open_definitions = [ROOT]
        return self.check_value(self.definitions[ROOT], (ComponentType(self.context.root),), ())

    def check_unused_definitions(self) -> None:
        """Report the mistakes, other than missing arguments, in the unused `define` entries."""
        self.context.allows_incomplete = True
        for name, node in self.definitions.items():
            if name not in self.context.used_definitions:
                self.open_definitions = [name]
                self.check_value(node, (ANYTHING,), definition_path(name))

    def check_value(
        self, node: Node, accepted_types: AcceptedTypes, path: KeyPath, args_entries: ArgsEntries = ()
    ) -> Any:
        """Check any node against `accepted_types`, and return a plain value, a container or a Call.

        A Call describes a component that is built later. After a mistake, the result is a `Broken` node.

        Args:
            args_entries: Sibling keys, such as `model_args` for `model`, that hold a component's arguments.
        """
        self.depth += 1
        self.budget.spend(node.origin, self.depth - len(self.open_definitions) // 2, path)
        try:
            if isinstance(node, Broken):
                self.report.failure_count += 1
                return node
            if isinstance(node, Reference):
                return self.check_reference(node, accepted_types, path, args_entries)
            if isinstance(node, PythonObject):
                return self.check_python_object(node, accepted_types, path, args_entries)
            if isinstance(node, Scalar) and node.stored_text:
                return self.check_secret(node, accepted_types, path, args_entries)
            if isinstance(node, Scalar):
                return self.check_scalar(node, accepted_types, path, args_entries)
            if isinstance(node, ListNode):
                return self.check_list(node, accepted_types, path)
            assert isinstance(node, MappingNode)
            return self.check_mapping(node, accepted_types, path, args_entries)
        finally:
            self.depth -= 1

    def check_reference(
        self, node: Reference, accepted_types: AcceptedTypes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Check the definition that a `^name` refers to, mark it as used, and return its checked value.

        Any `args_entries` (sibling keys such as `model_args`) override the definition's arguments.
        """
        if node.name in self.open_definitions:
            cycle = " → ".join([*self.open_definitions[self.open_definitions.index(node.name) :], node.name])
            return self.report.add(node.origin, path, f"the references form a cycle: {cycle}", "remove one")
        self.context.used_definitions.add(node.name)
        definition = self.definitions[node.name]
        if isinstance(definition, MappingNode) and not self.check_definition_fits(
            definition, accepted_types, node, path
        ):
            self.context.used_definitions.discard(node.name)  # Its own arguments are still to be checked.
            return Broken(node.origin)
        self.open_definitions.append(node.name)
        try:
            if args_entries and isinstance(
                definition, MappingNode
            ):  # Extra arguments give a separate object.
                replaced_keys: list[str] = []
                for entry in args_entries:
                    if isinstance(entry.node, MappingNode):
                        replaced_keys += entry.node.entries
                return self.check_value(
                    definition.without(*replaced_keys), accepted_types, path, args_entries
                )
            return self.check_value(definition, accepted_types, definition_path(node.name))
        finally:
            self.open_definitions.pop()

    def check_definition_fits(
        self, definition: MappingNode, accepted_types: AcceptedTypes, reference: Reference, path: KeyPath
    ) -> bool:
        """Return whether the definition that a `^name` refers to matches one of `accepted_types`.

        If it does not, the mistake is reported at `reference`, where the definition is used.
        """
        if ANYTHING in accepted_types:
            return True
        component_types = select_types(ComponentType, accepted_types)
        name = definition.get("class")
        if not component_types and (name or not select_types(MappingType, accepted_types)):
            report_unexpected(self.context, reference, accepted_types, path)
            return False
        component = (
            self.registry.find(name, home_module(component_types)) if isinstance(name, Scalar) else None
        )
        return (
            component is None
            or self.components.choose_component_type(component, component_types, reference, path) is not None
        )

    def check_scalar(
        self, node: Scalar, accepted_types: AcceptedTypes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Convert a scalar to one of `accepted_types`, and return the value.

        If that fails and a component is accepted, the scalar is treated as a class name, as in
        `optimizer: Adam`, and `args_entries` holds its arguments from a key such as `optimizer_args`. A
        value like `1,2` that fits no type gets a hint that only `labrig sweep` takes several values.
        """
        if ANYTHING in accepted_types:
            return node.natural_value
        try:
            value = read_scalar(node, accepted_types)
        except ScalarMismatch as reason:
            if not select_types(ListType, accepted_types) and (fix := sweep_hint(node, path)):
                return report_unexpected(self.context, node, accepted_types, path, fix)
            component_types = select_types(ComponentType, accepted_types)
            may_be_class_name = isinstance(node.natural_value, str) and bool(component_types)
            if may_be_class_name and (
                self.registry.find(node, home_module(component_types)) or not scalar_types(accepted_types)
            ):
                return self.components.check_component(
                    node, MappingNode(node.origin), component_types, path, args_entries, is_bare_name=True
                )
            return report_unexpected(self.context, node, accepted_types, path, str(reason))
        if node.text == "1.0" and value == Interval(1):  # In Lightning, this means one epoch.
            self.report.warn(node.origin, path, "`1.0` means every step", "write `1 epoch`, or `1 step`")
        return value

    def check_secret(
        self, node: Scalar, accepted_types: AcceptedTypes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Check a config scalar that contains a secret, and return its value. A string becomes a SecretText.

        If the secret's environment variable is unset, a string fails only when its component is built. For
        any other type, the mistake is reported now.
        """
        missing = [
            Mistake(
                node.origin, path, f"the environment variable `{name}` is not set", "set it to the secret"
            )
            for name in node.unset_variables
        ]
        with self.report.discarding_mistakes() if missing else nullcontext():
            value = self.check_scalar(node, accepted_types, path, args_entries)
        if type(value) is not str:
            return (
                self.report.add(node.origin, path, missing[0].problem, missing[0].fix) if missing else value
            )
        self.context.missing_secrets += missing
        secret = SecretText(value)
        secret.stored_text = str(node.stored_text)
        secret.unset_variables = node.unset_variables
        return secret

    def check_python_object(
        self, node: PythonObject, accepted_types: AcceptedTypes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Check a class, function or instance that was given through the Python API instead of a file.

        An accepted instance is wrapped in a Call that returns it unchanged. An object such as a range or an
        array, which `accepted_types` do not allow directly, is converted to a plain list or scalar and
        checked again.
        """
        value = node.value
        component_types = select_types(ComponentType, accepted_types)
        if is_class_or_function(value) and component_types:  # A class is treated like its name in a file.
            return self.components.check_component(
                node, MappingNode(node.origin), component_types, path, args_entries, is_bare_name=True
            )
        if arguments := [entry for entry in args_entries if not is_null(entry.node)]:
            return report_already_built(self.context, node, arguments[0].key, path)
        if any(is_accepted(value, value_type) for value_type in accepted_types):
            node.written_as = ready_made_record(node)
            if is_class_or_function(value):
                return value
            return Call(type(value), node.origin, path, ready_made=value)
        if (scalar_types(accepted_types) or select_types(ListType, accepted_types)) and (
            plain_value := as_plain_value(value)
        ) is not None:
            node.written_as = PythonReader(self.budget).read(plain_value, node.origin)
            return self.check_value(node.written_as, accepted_types, path)
        return report_wrong_object(self.context, node, accepted_types, path)

    def check_list(self, node: ListNode, accepted_types: AcceptedTypes, path: KeyPath) -> Any:
        """Check a list against the first list type in `accepted_types` that fits, and return its value.

        Where a component may be written as `[Name, args…]`, the list is checked as that component instead.
        """
        component_types = [
            expected_type
            for expected_type in select_types(ComponentType, accepted_types)
            if expected_type.accepts_db_forms
        ]
        if node.items and component_types:  # The list is a component, `[Name, args…]`.
            arguments = Entry(Scalar(node.origin, ""), ListNode(node.origin, node.items[1:]))
            return self.components.check_component(
                node.items[0], MappingNode(node.origin), component_types, path, (arguments,)
            )
        list_types = [ANY_LIST] if ANYTHING in accepted_types else select_types(ListType, accepted_types)
        candidates = [
            value_type
            for value_type in list_types
            if not value_type.has_fixed_length or len(value_type.items) == len(node.items)
        ]
        if not candidates:
            return report_unexpected(self.context, node, accepted_types, path)
        if len(candidates) > 1:
            for value_type in candidates:
                with self.report.discarding_mistakes():
                    failure_count = self.report.failure_count
                    plan = self.check_list_as(node, value_type, path)
                    if self.report.failure_count == failure_count:
                        return plan
        return self.check_list_as(node, candidates[0], path)

    def check_list_as(self, node: ListNode, value_type: ListType, path: KeyPath) -> Any:
        """Check a list's items against one list type, and return them in its container, such as a tuple."""
        plans = [
            self.check_value(
                item, value_type.items[index if value_type.has_fixed_length else 0], (*path, str(index))
            )
            for index, item in enumerate(node.items)
        ]
        try:
            if value_type.constraints:
                TypeAdapter(Annotated[list, *value_type.constraints]).validate_python(plans)
            return value_type.container(plans)
        except ValidationError as error:
            return self.report.add(node.origin, path, error.errors()[0]["msg"], "change the list")
        except (TypeError, ValueError):
            return self.report.add(
                node.origin,
                path,
                f"these items do not make a {value_type.container.__name__}",
                "give plain values",
            )

    def check_mapping(
        self, node: MappingNode, accepted_types: AcceptedTypes, path: KeyPath, args_entries: ArgsEntries
    ) -> Any:
        """Check a mapping as a plain dict or as a component's arguments, and return the dict or the Call.

        A component's class comes from the first of these: the key `class`, a class name that the mapping
        overrides (`optimizer: Adam`, then `optimizer.lr=0.1`), or the default class of the accepted type.
        """
        if is_ready_made_record(node):
            problem = "this came ready-made from a Python script, so a file cannot build it"
            fix = "run that script again, or write the class and its arguments here"
            return self.report.add(node.origin, path, problem, fix)
        overridden = node.overridden_scalar
        if isinstance(overridden, PythonObject) and not (
            is_class_or_function(overridden.value) or node.get("class")
        ):
            return report_already_built(self.context, overridden, node, path)
        component_types = (
            [ANY_COMPONENT] if ANYTHING in accepted_types else select_types(ComponentType, accepted_types)
        )
        mapping_types = (
            [ANY_MAPPING] if ANYTHING in accepted_types else select_types(MappingType, accepted_types)
        )
        name = node.get("class")
        if name is None and any(expected_type.accepts_db_forms for expected_type in component_types):
            name = node.get("cls")
        if name is None and mapping_types:
            return self.check_plain_dict(node, mapping_types[0], path)
        if not component_types:
            fix = "write a key called `class` as `class_`" if mapping_types else ""
            return report_unexpected(self.context, node, accepted_types, path, fix)
        if (
            name is None
            and node.overridden_scalar
            and self.registry.find(node.overridden_scalar, home_module(component_types))
        ):
            name = node.overridden_scalar
            node.entries = MappingNode(node.origin).put("class", name).entries | node.entries
        if name is not None:
            return self.components.check_component(name, node, component_types, path, args_entries)
        for expected_type in component_types:
            if component := default_component(expected_type, self.registry):
                return self.components.check_call(component, node, expected_type, path, args_entries)
        return report_missing_class(self.context, node, accepted_types, path)

    def check_plain_dict(self, node: MappingNode, value_type: MappingType, path: KeyPath) -> dict[Any, Any]:
        """Check a mapping's keys and values, and return a dict. An entry that a `null` removes is deleted."""
        plan = {}
        for key, entry in list(node.entries.items()):
            if is_unset(entry.node, value_type.values):
                del node.entries[key]
                continue
            name = self.check_value(entry.key, value_type.keys, (*path, key))
            if name == key:  # The key is text, and was not read as a number or the like.
                name = unescape_key(key)
            plan[name] = self.check_value(entry.node, value_type.values, (*path, key))
        return plan
