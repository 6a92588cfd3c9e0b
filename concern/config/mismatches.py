"""Reporting a node that fits none of the types that its parameter accepts, with the most specific advice."""

from concern.config.advice import syntax_hint
from concern.config.component_match import torch_loader_complaint, type_mismatch
from concern.config.context import CheckContext
from concern.config.nodes import Broken, KeyPath, MappingNode, Node, PythonObject, Scalar, describe
from concern.config.value_types import (
    AcceptedTypes,
    ComponentType,
    ListType,
    describe_types,
    scalar_types,
    select_types,
)
from concern.errors import nearest
from concern.other_tools import HYDRA_KEYS


def report_unexpected(
    context: CheckContext, node: Node, accepted_types: AcceptedTypes, path: KeyPath, fix: str = ""
) -> Broken:
    """Report that `node` matches none of `accepted_types`. If `fix` is empty, a fix is suggested."""
    expected = describe_types(accepted_types)
    if fix and isinstance(node, Scalar):  # The caller knows the specific reason, such as a validator's.
        return context.report.add(node.origin, path, f"{describe(node)} is not allowed here", fix)
    if isinstance(node, Scalar):
        fix = scalar_fix(node, accepted_types)
    elif not fix:
        fix = f"give {expected}"
    return context.report.add(node.origin, path, f"expected {expected}, found {describe(node)}", fix)


def report_missing_class(
    context: CheckContext, node: MappingNode, accepted_types: AcceptedTypes, path: KeyPath
) -> Broken:
    """Report that a component's mapping has no `class` key, where there is no default class."""
    if misspelt_key := nearest("class", node.entries):
        key = node.entries[misspelt_key].key
        return context.report.add(
            key.origin, (*path, misspelt_key), f"unknown key `{misspelt_key}`", "did you mean `class`?"
        )
    fix = HYDRA_KEYS["_target_"] if "_target_" in node.entries else "add `class: …`"
    if len(path) == 1 and path[0] in context.definitions:
        fix += f", or `base: {path[0]}` to extend an earlier definition"
    return context.report.add_missing(
        node.origin, path, f"expected {describe_types(accepted_types)}, but no `class` is named", fix
    )


def report_wrong_object(
    context: CheckContext, node: PythonObject, accepted_types: AcceptedTypes, path: KeyPath
) -> Broken:
    """Report that an object given from Python has the wrong type, with the most specific advice."""
    value = node.value
    component_types = select_types(ComponentType, accepted_types)
    if not component_types:
        return report_unexpected(context, node, accepted_types, path)
    if complaint := torch_loader_complaint(type(value), component_types[0], value):
        return context.report.add(node.origin, path, *complaint)
    if context.registry.is_settings(component_types[0].wanted):
        problem = f"expected the settings of labrig's {component_types[0].topic}, found {describe(node)}"
        fix = f"give a dict of its arguments; see `labrig list {component_types[0].topic}`"
        return context.report.add(node.origin, path, problem, fix)
    if complaint := type_mismatch(type(value), component_types[0], context.registry):
        return context.report.add(node.origin, path, *complaint)
    return report_unexpected(context, node, accepted_types, path)


def report_already_built(
    context: CheckContext, ready_made: PythonObject, culprit: Node, path: KeyPath
) -> Broken:
    """Report that arguments were given for an instance that Python code has already built.

    The message points to where the node `culprit` was written.
    """
    problem = f"{describe(ready_made)} is already built, so it takes no arguments"
    return context.report.add(
        culprit.origin, path, problem, "pass them where the object is made, or give its class"
    )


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
