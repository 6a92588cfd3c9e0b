"""`labrig list`: show the components that an experiment can name, and their arguments."""

import inspect
import textwrap
from argparse import Namespace
from collections import defaultdict

from concern.config.component_match import displayed_role
from concern.config.nodes import Origin, Scalar, Source
from concern.config.registry import Component, Registry
from concern.config.signature import argument_docs, signature_of, summary_of
from concern.config.value_types import describe_types
from concern.errors import InputError, suggest
from concern.stdio import print_result
from experiment.task import Task
from experiment.task_table import installed_task_classes
from labrig.commands.shared import registry_for

WIDTH = 110


def run(arguments: Namespace) -> int:
    """Print all components grouped by role (such as `dataset`), or the arguments of those that `topic` names.

    The command's `topic` is a role or a class.
    """
    registry, topic = registry_for(arguments.config), arguments.topic
    role = (topic or "").lower().replace("-", "_").replace(" ", "_")
    components = registry.all_components()
    if topic is None or role == "task":  # Importing other packages' tasks may be slow.
        components |= {name: cls for name, cls in installed_task_classes().items() if name not in components}
    by_role: dict[str, dict[str, Component]] = defaultdict(dict)
    for name, component in components.items():
        by_role[listed_role(component, registry) or "other"][name] = component
    if topic is None:
        print_result("\n\n".join(f"{role}\n{summary_lines(by_role[role])}" for role in sorted(by_role)))
        print_result("\n`labrig list ROLE` or `labrig list CLASS` shows the arguments.")
        return 0
    if topic not in components and role in by_role:
        print_result(
            "\n\n".join(describe(name, component, registry) for name, component in by_role[role].items())
        )
    elif named_component := find_component(topic, registry):
        print_result(describe(topic, named_component, registry))
    else:
        raise InputError(
            f"there is no role or class `{topic}`; {suggest(topic, [*sorted(by_role), *components])}"
        )
    return 0


def listed_role(component: Component, registry: Registry) -> str | None:
    """Return the role, such as "dataset" or "task", that a component is listed under, or None."""
    if inspect.isclass(component) and issubclass(component, Task):
        return "task"
    return displayed_role(component, registry)


def find_component(topic: str, registry: Registry) -> Component | None:
    """Return the component named `topic`, or None. torch's optimizers and schedulers are searched too."""
    name = Scalar(Origin(Source("argument", topic)), topic)
    return registry.find(name, home="torch.optim") or registry.find(name, home="torch.optim.lr_scheduler")


def summary_lines(components: dict[str, Component]) -> str:
    """Return a line for each component, with its name and the first line of its docstring."""
    first_lines = {name: summary_of(component).partition("\n")[0] for name, component in components.items()}
    return "\n".join(f"  {name:30} {first_line}".rstrip() for name, first_line in first_lines.items())


def describe(name: str, component: Component, registry: Registry) -> str:
    """Return a component's role and docstring, and the type, default and meaning of each of its arguments."""
    role = listed_role(component, registry)
    signature = signature_of(component)
    docs = argument_docs(component)
    heading = f"{name} ({role})" if role else name
    lines = [heading, textwrap.indent(summary_of(component), "  ")]
    for key, parameter in signature.parameters.items():
        lines.append(f"    {key}: {describe_types(parameter.accepted_types)}{parameter.default_in_words()}")
        lines += textwrap.wrap(docs.get(key, ""), WIDTH, initial_indent=" " * 8, subsequent_indent=" " * 8)
    if signature.open:  # The component takes **kwargs.
        lines.append("    and any other key")
    return "\n".join(line for line in lines if line)
