"""Matching the keys written for one component with its constructor's parameters."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from concern.config.advice import misplaced_key_hint, other_tools_key_hint
from concern.config.compose import ROOT, SECTIONS
from concern.config.context import CheckContext
from concern.config.nodes import (
    Broken,
    Entry,
    KeyPath,
    ListNode,
    MappingNode,
    Node,
    Origin,
    Reference,
    Scalar,
    describe,
    is_null,
)
from concern.config.plan import Call
from concern.config.signature import REQUIRED, Parameter, is_configurable, signature_of
from concern.config.supplied import settable_parameters
from concern.config.syntax import ARGUMENT_SUFFIXES, unescape_key
from concern.config.value_types import ANYTHING, NULL, AcceptedTypes, ComponentType, describe_types
from concern.config.wider_types import is_from_library, is_listed
from concern.errors import nearest, suggest

# A file may give a component's arguments under a sibling key: `model_args` or `model_kwargs` for `model`.
# These are the entries of such keys.
ArgsEntries = tuple[Entry, ...]
# This is `Checker.check_value`, which checks a node against the accepted types and returns its checked value.
CheckValue = Callable[[Node, AcceptedTypes, KeyPath, ArgsEntries], Any]


@dataclass
class WrittenArgument:
    """An argument as written in the file, with its key path and the mapping that contains it, if any."""

    entry: Entry
    path: KeyPath
    mapping: MappingNode | None = None

    def remove_from_tree(self) -> None:
        """Delete the argument from its mapping, so that the saved config.yaml omits this unused value."""
        if self.mapping:
            self.mapping.entries.pop(self.entry.key.text, None)


def is_unset(node: Node, accepted_types: AcceptedTypes) -> bool:
    """Return whether `node` is a `null` that removes an inherited value, rather than the value None.

    If `accepted_types` allow None, a `null` always means the value None.
    """
    return (
        isinstance(node, Scalar)
        and node.removes_value
        and NULL not in accepted_types
        and ANYTHING not in accepted_types
    )


class ArgumentChecker:
    """Checks the arguments written for one component against its constructor, and stores them in `call`.

    The arguments come from the component's mapping, and from sibling keys such as `model_args` for `model`.

    Args:
        check_value: Checks one argument, and returns its checked value.
        expected_type: The type of the parameter that receives the component. It says which arguments, if any,
            labrig supplies itself.
    """

    def __init__(
        self, context: CheckContext, check_value: CheckValue, call: Call, expected_type: ComponentType
    ) -> None:
        """Prepare to check one component's arguments against its constructor. The results go into `call`.

        `check_value` checks one argument. `expected_type` is the type of the parameter that receives the
        component, and says which arguments labrig supplies itself.
        """
        self.context = context
        self.check_value = check_value
        self.report = context.report
        self.call = call
        self.name = call.name
        self.signature = signature_of(call.component)
        self.class_keys = ("class", "cls") if expected_type.accepts_db_forms else ("class",)
        self.supplied_keys = expected_type.supplied.names if expected_type.supplied else ()
        self.parameters = settable_parameters(call.component, expected_type)
        self.component_keys = [key for key, parameter in self.parameters.items() if parameter.takes_component]
        self.arguments: dict[str, WrittenArgument] = {}
        # Another mistake, such as a misspelt key, already explains why these parameters are missing.
        self.explained_keys: set[str] = set()

    def check(self, node: MappingNode, args_entries: ArgsEntries) -> None:
        """Check the component's arguments, report every mistake, and store the checked values in the Call.

        The arguments are the keys of `node` and the contents of `args_entries`, the sibling keys such as
        `model_args`.
        """
        failure_count = self.report.failure_count
        self.collect_mapping(node, self.call.path)
        for entry in args_entries:
            self.collect_args_entry(entry)
        self.drop_keys_of_replaced_class(node)
        self.choose_among_alternatives()
        self.require_unless_replaced()
        inner_args_entries = {key: self.pop_args_entries(key) for key in self.component_keys}
        for key, argument in list(self.arguments.items()):
            parameter = self.parameters.get(key) or self.check_unknown_key(key, argument)
            if parameter is not None:
                self.check_argument(key, argument, parameter, inner_args_entries.get(key, ()))
        if not self.context.allows_incomplete:
            self.report_missing()
            if self.report.failure_count == failure_count and not self.report.is_incomplete:
                self.report_objections()
        self.pass_by_position()

    def check_argument(
        self, key: str, argument: WrittenArgument, parameter: Parameter, args_entries: ArgsEntries
    ) -> None:
        """Check one argument against its parameter's annotation, and store the checked value in the Call.

        An optional argument that a `null` has removed is dropped, so that it gets its default. If the
        argument is a component, `args_entries` are the sibling keys, such as `model_args`, with its
        arguments.
        """
        node = argument.entry.node
        if not parameter.is_required and is_unset(node, parameter.accepted_types):
            argument.remove_from_tree()
            return
        accepted_types = (ANYTHING,) if self.is_unchecked(argument) else parameter.accepted_types
        plan = self.check_value(node, accepted_types, argument.path, args_entries)
        self.call.arguments[key] = plan
        self.call.nodes[key] = node
        if parameter.no_effect and plan:
            problem = f"`{key}` does nothing: {parameter.no_effect.reason}"
            self.report.warn(argument.entry.key.origin, argument.path, problem, "remove it")

    def is_unchecked(self, argument: WrittenArgument) -> bool:
        """Return whether a library's argument is in the list `unchecked`, by its key or its dotted path."""
        root = self.context.definitions.get(ROOT)
        listed = root.get("unchecked") if isinstance(root, MappingNode) else None
        if not (isinstance(listed, ListNode) and is_from_library(self.call.component)):
            return False
        return is_listed(argument.path, [item.text for item in listed.items if isinstance(item, Scalar)])

    def collect_mapping(self, mapping: MappingNode, path: KeyPath) -> None:
        """Record each key of `mapping` as an argument of the component.

        The escaped key `base_` means the parameter `base`. For a parameter that takes a component, such as
        `loss`, `loss_class` is an alias.
        """
        for key, entry in list(mapping.entries.items()):
            if key in self.class_keys and path == self.call.path:
                continue
            name = key if key in self.parameters else unescape_key(key)
            if name not in self.parameters and name.removesuffix("_class") in self.component_keys:
                name = name.removesuffix("_class")
            self.add_argument(name, WrittenArgument(entry, (*path, key), mapping))

    def collect_args_entry(self, entry: Entry) -> None:
        """Collect the arguments under a key such as `model_args`, whose value is a mapping or a list.

        For a component written as a list, `[Name, args…]`, the entry has an empty key and holds `args…`.
        """
        path = (*self.call.path[:-1], entry.key.text) if entry.key.text else self.call.path
        node = entry.node
        if isinstance(node, Reference):
            self.context.used_definitions.add(node.name)
            node = self.context.definitions[node.name]
        if isinstance(node, MappingNode):
            self.collect_mapping(node, path)
        elif isinstance(node, ListNode):
            self.collect_positional(node, path, first_position=0 if entry.key.text else 1)
        elif isinstance(node, Broken):
            self.explained_keys.update(self.parameters)
            self.report.failure_count += 1
        elif not is_null(node):
            self.explained_keys.update(self.parameters)
            problem = f"expected the arguments of {self.name}, found {describe(node)}"
            self.report.add(node.origin, path, problem, "write them as `{name: value}`")

    def collect_positional(self, node: ListNode, path: KeyPath, first_position: int) -> None:
        """Collect the items of a list as the constructor's arguments, in the order of its parameters.

        Args:
            first_position: The index of the first item in error messages. It is 1 for `[Name, args…]`.
        """
        names = [
            key
            for key, parameter in self.parameters.items()
            if parameter.kind is not inspect.Parameter.KEYWORD_ONLY
        ]
        for index, item in enumerate(node.items):
            if index == len(names):
                problem = f"{self.name} takes {len(names)} arguments by position"
                self.report.add(item.origin, path, problem, "name the arguments in a mapping")
                return
            key = Scalar(item.origin, names[index])
            if self.parameters[key.text].kind is inspect.Parameter.VAR_POSITIONAL:
                self.add_argument(
                    key.text, WrittenArgument(Entry(key, ListNode(item.origin, node.items[index:])), path)
                )
                return
            self.add_argument(
                key.text, WrittenArgument(Entry(key, item), (*path, str(index + first_position)))
            )

    def add_argument(self, name: str, argument: WrittenArgument) -> None:
        """Record `argument` for the parameter `name`. If it is given twice, the later source wins."""
        if name in self.arguments:
            argument = self.keep_later(self.arguments[name], argument)
        self.arguments[name] = argument

    def keep_later(self, first: WrittenArgument, second: WrittenArgument) -> WrittenArgument:
        """Return whichever of two conflicting arguments comes from the later file or override.

        The other argument is removed from the saved config. If both come from the same file, the conflict is
        reported as a mistake.
        """
        earlier, later = sorted((first, second), key=lambda argument: argument.entry.priority)
        if earlier.entry.priority == later.entry.priority:
            problem = f"`{later.path[-1]}` clashes with `{earlier.path[-1]}` at {earlier.entry.key.origin}"
            self.report.add(later.entry.key.origin, later.path, problem, "keep one of them")
        earlier.remove_from_tree()
        return later

    def builtin_class_attribute(self, name: str, default: Any) -> Any:
        """Return the component's class attribute `name`, such as `alternatives`, or else `default`.

        labrig's built-in components use such attributes to declare how their keys relate to each other. For a
        class that does not derive from a built-in, the result is always `default`, since an attribute of that
        name would mean something else.
        """
        rule = getattr(self.call.component, name, None)
        if rule is None or not self.context.registry.derives_from_builtin(self.call.component):
            return default
        return rule

    def drop_keys_of_replaced_class(self, node: MappingNode) -> None:
        """Drop inherited keys that applied to an implicit class which this component has replaced.

        For example, a base file describes a DataLoader without writing `class`, and a later file sets `class:
        MixedLoaders`. The inherited keys that only DataLoader accepts are then dropped. MixedLoaders declares
        this with the class attribute `stands_in_for = DataLoader`.
        """
        replaced_class = self.builtin_class_attribute("stands_in_for", None)
        if replaced_class and (class_entry := node.entries.get("class")):
            for key in signature_of(replaced_class).parameters.keys() - self.parameters.keys():
                if key in self.arguments and self.arguments[key].entry.priority < class_entry.priority:
                    self.arguments.pop(key).remove_from_tree()

    def choose_among_alternatives(self) -> None:
        """Of two mutually exclusive keys, such as `epochs` and `steps`, keep the one that was set later.

        The component's class attribute `alternatives` names the two keys.
        """
        keys = self.builtin_class_attribute("alternatives", ())
        conflicting = [self.arguments[key] for key in keys if key in self.arguments]
        if len(conflicting) == 2 and not any(is_null(argument.entry.node) for argument in conflicting):
            winner = self.keep_later(*conflicting)
            losing_key = keys[1] if winner is conflicting[0] else keys[0]
            loser = self.arguments.pop(losing_key)
            if losing_key in self.component_keys and winner.entry.key.origin.source.is_override:
                problem = f"`{winner.path[-1]}` replaces the file's `{loser.path[-1]}`"
                fix = f"to keep that, change its own arguments, under `{'.'.join(loser.path)}`"
                self.report.warn(winner.entry.key.origin, winner.path, problem, fix)

    def require_unless_replaced(self) -> None:
        """Make an optional parameter required if none of its substitutes is given.

        The component's class attribute `required_unless` lists them. For example,
        `{"scheduler": ("trainer",)}` requires `scheduler` unless `trainer` is given, either in the same
        component or at the top level.
        """
        root = self.context.definitions.get(ROOT)
        nodes = (
            {key: entry.node for key, entry in root.entries.items()} if isinstance(root, MappingNode) else {}
        )
        nodes |= {key: argument.entry.node for key, argument in self.arguments.items()}
        present_keys = {key for key, node in nodes.items() if not is_null(node)}
        for key, substitutes in self.builtin_class_attribute("required_unless", {}).items():
            if key in self.parameters and present_keys.isdisjoint(substitutes):
                accepted_types = tuple(
                    value_type for value_type in self.parameters[key].accepted_types if value_type is not NULL
                )
                self.parameters[key] = replace(
                    self.parameters[key], accepted_types=accepted_types, default=REQUIRED
                )

    def pop_args_entries(self, key: str) -> ArgsEntries:
        """Remove and return the entries `KEY_args` and `KEY_kwargs`, with arguments for the component `key`.

        A mistake is reported if they are given while the optional `key` itself is missing.
        """
        names = [key + suffix for suffix in ARGUMENT_SUFFIXES if key + suffix not in self.parameters]
        arguments = [self.arguments.pop(name) for name in names if name in self.arguments]
        if arguments and key not in self.arguments and not self.parameters[key].is_required:
            origin, path = arguments[0].entry.key.origin, arguments[0].path
            self.report.add_missing(origin, path, f"`{path[-1]}` has no class to go to", f"add `{key}: …`")
        return tuple(argument.entry for argument in arguments)

    def check_unknown_key(self, key: str, argument: WrittenArgument) -> Parameter | None:
        """Handle a key that matches none of the constructor's parameters.

        If the constructor takes `**kwargs`, return a Parameter that accepts any value. Otherwise, or if
        labrig supplies that argument itself, report a mistake and return None.
        """
        origin = argument.entry.key.origin
        if key in self.supplied_keys:
            self.report.add(origin, argument.path, f"labrig supplies `{key}` itself", "remove it")
            return None
        if self.signature.open and not is_configurable(self.call.component):
            return Parameter((ANYTHING,))
        match, fix = self.suggest_key(key, origin)
        if self.signature.open:
            if origin.source.name != "flag":  # A flag reaches a Configurable through `cmd`.
                self.report.warn(origin, argument.path, f"{self.name} has no State `{key}`", fix)
            return Parameter((ANYTHING,))
        self.report.add(origin, argument.path, f"unknown key `{key}` for {self.name}", fix)
        if match in self.parameters and match not in self.arguments:
            self.explained_keys.add(match)
            self.check_misspelt_section(argument, self.parameters[match])
        return None

    def suggest_key(self, key: str, origin: Origin) -> tuple[str | None, str]:
        """Return the valid key that an unknown `key` probably misspells (or None), and the fix to show."""
        names = [*self.parameters]
        if not self.call.path:
            if not origin.source.is_override:
                names += SECTIONS
            else:  # An override's path may start at a definition.
                names += self.context.definitions.keys() - {ROOT}
        suffixes = [suffix for suffix in ("_args", "_class") if nearest(key[-len(suffix) :], [suffix])]
        spellings = [name + suffix for name in self.component_keys for suffix in suffixes]
        match = nearest(key, [*names, *spellings, "class", "base"])
        fix = f"did you mean `{match}`?" if match else suggest(key, names)
        if hint := other_tools_key_hint(key, self.call, self.context.registry):
            return (match if match and match in hint else None), hint
        if hint := misplaced_key_hint(key, self.call, self.context.definitions, origin, match):
            return None, hint
        if len(self.call.path) == 1 and not match and key in signature_of(self.context.root).parameters:
            return None, f"move `{key}` to the top level"
        return match, fix

    def check_misspelt_section(self, argument: WrittenArgument, parameter: Parameter) -> None:
        """Check the value of a misspelt key against the intended `parameter`, to report its mistakes too."""
        if isinstance(argument.entry.node, MappingNode) and parameter.takes_component:
            self.check_value(argument.entry.node, parameter.accepted_types, argument.path, ())

    def report_missing(self) -> None:
        """Report each required parameter that has no argument, unless another mistake explains that."""
        for key, parameter in self.parameters.items():
            if parameter.is_required and key not in self.arguments and key not in self.explained_keys:
                fix = f"add `{key}`: {describe_types(parameter.accepted_types)}"
                self.report.add_missing(self.call.origin, self.call.path, f"{self.name} needs `{key}`", fix)

    def report_objections(self) -> None:
        """Report the mistakes that the component's static `objections` method yields, if it has one.

        A component defines that method to validate its arguments together before it is built.
        """
        component: Any = self.call.component
        if not isinstance(inspect.getattr_static(component, "objections", None), staticmethod | classmethod):
            return
        for objection in component.objections(self.call.arguments):
            argument = self.arguments.get(objection.key) if isinstance(objection.key, str) else None
            call = objection.key if isinstance(objection.key, Call) else self.call
            origin = argument.entry.key.origin if argument else call.origin
            path = argument.path if argument else call.path
            if objection.is_warning:
                self.report.warn(origin, path, objection.problem, objection.fix)
            else:
                self.report.add(origin, path, objection.problem, objection.fix)

    def pass_by_position(self) -> None:
        """Move the arguments that must be positional from `call.arguments` to `call.positional`.

        They are the positional-only arguments and `*args`, and every parameter before the last of those.
        """
        arguments: dict[str, Any] = self.call.arguments
        keys = list(self.parameters)
        positional_indices = [
            index
            for index, (key, parameter) in enumerate(self.parameters.items())
            if key in arguments
            and parameter.kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL)
        ]
        for key in keys[: max(positional_indices, default=-1) + 1]:
            value = arguments.pop(key, self.parameters[key].default)
            is_star_args = self.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL and isinstance(
                value, list
            )
            if is_star_args:
                self.call.positional.extend(value)
            else:
                self.call.positional.append(value)
