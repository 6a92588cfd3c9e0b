"""Checking a component: looking up its class, matching it to the accepted types, and making its Call."""

import inspect
from dataclasses import replace
from typing import Any

from concern.config.arguments import ArgsEntries, ArgumentChecker, CheckValue
from concern.config.component_match import explain_unknown_class, type_mismatch
from concern.config.context import CheckContext
from concern.config.mismatches import report_already_built
from concern.config.nodes import Broken, KeyPath, MappingNode, Node, PythonObject, Scalar, describe
from concern.config.plan import Call
from concern.config.python_reader import is_class_or_function
from concern.config.registry import Component
from concern.config.signature import signature_of
from concern.config.value_types import ANYTHING, ComponentType


class ComponentChecker:
    """Validates the components of an experiment, and keeps one Call for each."""

    def __init__(self, context: CheckContext, check_value: CheckValue) -> None:
        """Prepare to validate components. `check_value` checks each node that a component holds."""
        self.context = context
        self.check_value = check_value
        self.definitions = context.definitions
        self.registry = context.registry
        self.report = context.report
        # A definition that is used in several places is one Call. The flag says whether the call is partial.
        self.calls: dict[tuple[Node, Component, bool], Call] = {}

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
                self.check_value(entry.node, (ANYTHING,), (*path, key), ())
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
                report_already_built(self.context, name, name, path)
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
