"""Checking the resolved nodes against the constructors' annotations. Nothing is constructed.

The check reports every mistake and returns a plan: plain values, with a Call for each component.
"""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from concern.config.advice import sweep_hint, syntax_hint
from concern.config.arguments import ArgsEntries, ArgumentChecker, is_unset
from concern.config.component_match import (
    default_component,
    explain_unknown_class,
    torch_loader_complaint,
    type_mismatch,
)
from concern.config.compose import ROOT
from concern.config.context import CheckContext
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
    describe,
    is_null,
)
from concern.config.plan import Call
from concern.config.python_reader import PythonReader, is_class_or_function
from concern.config.ready_made import as_plain_value, is_accepted, is_ready_made_record, ready_made_record
from concern.config.registry import Component
from concern.config.resolve import definition_path
from concern.config.scalars import ScalarMismatch, read_scalar
from concern.config.signature import signature_of
from concern.config.syntax import unescape_key
from concern.config.value_types import (
    ANYTHING,
    NULL,
    AcceptedTypes,
    ComponentType,
    ListType,
    MappingType,
    ScalarType,
    describe_types,
)
from concern.errors import nearest
from concern.interval import Interval
from concern.other_tools import HYDRA_KEYS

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
        # A definition that is used in several places is one Call. The flag says whether the call is partial.
        self.calls: dict[tuple[Node, Component, bool], Call] = {}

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
            self.report_unexpected(reference, accepted_types, path)
            return False
        component = (
            self.registry.find(name, home_module(component_types)) if isinstance(name, Scalar) else None
        )
        return (
            component is None
            or self.choose_component_type(component, component_types, reference, path) is not None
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
                return self.report_unexpected(node, accepted_types, path, fix)
            component_types = select_types(ComponentType, accepted_types)
            may_be_class_name = isinstance(node.natural_value, str) and bool(component_types)
            if may_be_class_name and (
                self.registry.find(node, home_module(component_types)) or not scalar_types(accepted_types)
            ):
                return self.check_component(
                    node, MappingNode(node.origin), component_types, path, args_entries, is_bare_name=True
                )
            return self.report_unexpected(node, accepted_types, path, str(reason))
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
            return self.check_component(
                node, MappingNode(node.origin), component_types, path, args_entries, is_bare_name=True
            )
        if arguments := [entry for entry in args_entries if not is_null(entry.node)]:
            return self.report_already_built(node, arguments[0].key, path)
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
        return self.report_wrong_object(node, accepted_types, path)

    def report_wrong_object(self, node: PythonObject, accepted_types: AcceptedTypes, path: KeyPath) -> Broken:
        """Report that an object given from Python has the wrong type, with the most specific advice."""
        value = node.value
        component_types = select_types(ComponentType, accepted_types)
        if not component_types:
            return self.report_unexpected(node, accepted_types, path)
        if complaint := torch_loader_complaint(type(value), component_types[0], value):
            return self.report.add(node.origin, path, *complaint)
        if self.registry.is_settings(component_types[0].wanted):
            problem = f"expected the settings of labrig's {component_types[0].topic}, found {describe(node)}"
            fix = f"give a dict of its arguments; see `labrig list {component_types[0].topic}`"
            return self.report.add(node.origin, path, problem, fix)
        if complaint := type_mismatch(type(value), component_types[0], self.registry):
            return self.report.add(node.origin, path, *complaint)
        return self.report_unexpected(node, accepted_types, path)

    def report_already_built(self, ready_made: PythonObject, culprit: Node, path: KeyPath) -> Broken:
        """Report that arguments were given for an instance that Python code has already built.

        The message points to where the node `culprit` was written.
        """
        problem = f"{describe(ready_made)} is already built, so it takes no arguments"
        return self.report.add(
            culprit.origin, path, problem, "pass them where the object is made, or give its class"
        )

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
            return self.check_component(
                node.items[0], MappingNode(node.origin), component_types, path, (arguments,)
            )
        list_types = [ANY_LIST] if ANYTHING in accepted_types else select_types(ListType, accepted_types)
        candidates = [
            value_type
            for value_type in list_types
            if not value_type.has_fixed_length or len(value_type.items) == len(node.items)
        ]
        if not candidates:
            return self.report_unexpected(node, accepted_types, path)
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
            return self.report_already_built(overridden, node, path)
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
            return self.report_unexpected(node, accepted_types, path, fix)
        if (
            name is None
            and node.overridden_scalar
            and self.registry.find(node.overridden_scalar, home_module(component_types))
        ):
            name = node.overridden_scalar
            node.entries = MappingNode(node.origin).put("class", name).entries | node.entries
        if name is not None:
            return self.check_component(name, node, component_types, path, args_entries)
        for expected_type in component_types:
            if component := default_component(expected_type, self.registry):
                return self.check_call(component, node, expected_type, path, args_entries)
        return self.report_missing_class(node, accepted_types, path)

    def report_missing_class(self, node: MappingNode, accepted_types: AcceptedTypes, path: KeyPath) -> Broken:
        """Report that a component's mapping has no `class` key, where there is no default class."""
        if misspelt_key := nearest("class", node.entries):
            key = node.entries[misspelt_key].key
            return self.report.add(
                key.origin, (*path, misspelt_key), f"unknown key `{misspelt_key}`", "did you mean `class`?"
            )
        fix = HYDRA_KEYS["_target_"] if "_target_" in node.entries else "add `class: …`"
        if len(path) == 1 and path[0] in self.definitions:
            fix += f", or `base: {path[0]}` to extend an earlier definition"
        return self.report.add_missing(
            node.origin, path, f"expected {describe_types(accepted_types)}, but no `class` is named", fix
        )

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

    def check_component(
        self,
        name: Node,
        node: MappingNode,
        component_types: list[ComponentType],
        path: KeyPath,
        args_entries: ArgsEntries,
        is_bare_name: bool = False,
    ) -> Any:
        """Look up the class or function `name`, check its arguments, and return its Call.

        If no argument is given and the parameter wants the class or function itself, as with `type[X]` or a
        Callable, that is returned instead of a Call.

        Args:
            node: The mapping with the arguments.
            component_types: The kinds of component that the receiving parameter accepts.
            args_entries: Sibling keys, such as `model_args` for `model`, with further arguments.
            is_bare_name: Whether the name was written alone, and not as the `class` of a mapping.
        """
        component = self.find_component(name, component_types, path)
        if component is None:
            for key, entry in node.entries.items():  # The components inside it can still be checked.
                self.check_value(entry.node, (ANYTHING,), (*path, key))
            self.report.failure_count += 1
            return Broken(name.origin)
        expected_type = self.choose_component_type(component, component_types, name, path)
        if expected_type is None:
            return Broken(name.origin)
        is_the_callable = (
            is_bare_name and inspect.isroutine(component) and expected_type.methods == ["__call__"]
        )
        if (
            (expected_type.takes_class or is_the_callable)
            and not args_entries
            and not node.without("class").entries
        ):
            return component
        return self.check_call(component, node, expected_type, path, args_entries)

    def find_component(
        self, name: Node, component_types: list[ComponentType], path: KeyPath
    ) -> Component | None:
        """Return the class or function that `name` refers to, or report a mistake and return None."""
        if isinstance(name, PythonObject):
            if not is_class_or_function(name.value):
                self.report_already_built(name, name, path)
                return None
            # config.yaml names a built-in without its module, which may change between releases.
            text = name.value.__name__ if self.registry.role_of(name.value) else name.text
            name.written_as = Scalar(name.origin, text, quoted=True)
        if not isinstance(name, Scalar) or name.is_null:
            if not isinstance(name, Broken):
                problem = f"expected the name of a class, found {describe(name)}"
                self.report.add(name.origin, path, problem, "write an argument called `class` as `class_`")
            return None
        # Where no task fits, a word such as `detection` is more likely a definition that lacks its `^`.
        may_be_task = any(
            expected.wanted is object or expected.topic == "task" for expected in component_types
        )
        find = self.registry.find if may_be_task else self.registry.find_by_class_name
        component = find(name, home_module(component_types)) or self.registry.find_added_since(name)
        if component is None and not self.registry.is_incomplete:
            self.report.add_missing(
                name.origin,
                path,
                *explain_unknown_class(name, component_types[0], self.registry, self.definitions),
            )
        return component

    def choose_component_type(
        self, component: Component, component_types: list[ComponentType], name_node: Node, path: KeyPath
    ) -> ComponentType | None:
        """Return the type in `component_types` that `component` matches. If none does, report that.

        The result is then None. The mistake points to `name_node`, where the component was named.
        """
        matching_types = []
        complaints = []
        for expected_type in component_types:
            if complaint := type_mismatch(component, expected_type, self.registry):
                complaints.append(complaint)
            else:
                matching_types.append(expected_type)
        if not matching_types:
            self.report.add(name_node.origin, path, *complaints[0])
            return None
        # A function matches every type, since its result is unknown. So prefer a type whose supplied
        # arguments, such as a scheduler's `optimizer`, are among the function's parameters.
        parameter_names = signature_of(component).parameters.keys()
        for expected_type in matching_types:
            if expected_type.supplied and parameter_names >= set(expected_type.supplied.names):
                return expected_type
        return matching_types[0]

    def check_call(
        self,
        component: Component,
        node: MappingNode,
        expected_type: ComponentType,
        path: KeyPath,
        args_entries: ArgsEntries,
    ) -> Call:
        """Check the arguments in `node` against the signature of `component`, and return the Call.

        The Call is cached for each node, so a definition that is used twice builds one object. It is marked
        as partial if labrig supplies further arguments later, such as an optimizer's `params`.
        """
        if expected_type.supplied and expected_type.supplied.if_missing:
            parameters = signature_of(component).parameters
            required_keys = [
                key
                for key in expected_type.supplied.names
                if key in parameters and parameters[key].is_required
            ]
            if all(node.get(key) is not None for key in required_keys):
                expected_type = replace(expected_type, supplied=None)
        is_partial = expected_type.supplied is not None or expected_type.takes_class
        if (node, component, is_partial) not in self.calls:
            call = Call(component, (node.get("class") or node).origin, path, partial=is_partial)
            ArgumentChecker(self.context, self.check_value, call, expected_type).check(node, args_entries)
            self.calls[node, component, is_partial] = call
        return self.calls[node, component, is_partial]

    def report_unexpected(
        self, node: Node, accepted_types: AcceptedTypes, path: KeyPath, fix: str = ""
    ) -> Broken:
        """Report that `node` matches none of `accepted_types`. If `fix` is empty, a fix is suggested."""
        expected = describe_types(accepted_types)
        if fix and isinstance(node, Scalar):  # The caller knows the specific reason, such as a validator's.
            return self.report.add(node.origin, path, f"{describe(node)} is not allowed here", fix)
        if isinstance(node, Scalar):
            fix = scalar_fix(node, accepted_types)
        elif not fix:
            fix = f"give {expected}"
        return self.report.add(node.origin, path, f"expected {expected}, found {describe(node)}", fix)


def scalar_fix(node: Scalar, accepted_types: AcceptedTypes) -> str:
    """Return the most specific advice for a scalar that fits none of `accepted_types`."""
    if fix := syntax_hint(node):
        return fix
    choices = [
        str(choice)
        for value_type in scalar_types(accepted_types)
        for choice in value_type.schema.get("enum", ())
    ]
    if match := nearest(node.text, choices):
        return f"did you mean `{match}`?"
    if not scalar_types(accepted_types):
        if component_types := select_types(ComponentType, accepted_types):
            return f"give a class or a mapping of its arguments; see `labrig list {component_types[0].topic}`"
        if select_types(ListType, accepted_types):
            return "write a list in brackets: `[first, second]`"
    return f"give {describe_types(accepted_types)}"


def select_types(kind: Any, accepted_types: AcceptedTypes) -> list[Any]:
    """Return the members of `accepted_types` that are instances of `kind`, such as ListType."""
    return [value_type for value_type in accepted_types if isinstance(value_type, kind)]


def scalar_types(accepted_types: AcceptedTypes) -> list[ScalarType]:
    """Return the scalar types among `accepted_types`, except for the type of null."""
    return [value_type for value_type in select_types(ScalarType, accepted_types) if value_type is not NULL]


def home_module(component_types: list[ComponentType]) -> str | None:
    """Return the module, such as `torch.optim`, whose classes may be named without a prefix, or None."""
    return next(
        (
            expected_type.role.home
            for expected_type in component_types
            if expected_type.role and expected_type.role.home
        ),
        None,
    )
