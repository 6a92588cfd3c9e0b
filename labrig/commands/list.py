import textwrap
from argparse import Namespace
from collections import defaultdict

from concern.config.nodes import Origin, Scalar, Source
from concern.config.registry import Component, Registry
from concern.config.shapes import in_words
from concern.config.signature import argument_docs, signature_of, summary_of
from concern.config.slot_fit import role_of
from concern.errors import InputError, suggest
from labrig.commands.shared import registry_for

WIDTH = 110


def run(arguments: Namespace) -> int:
    registry, topic = registry_for(arguments.config), arguments.topic
    components = registry.all_components()
    roles: dict[str, dict[str, Component]] = defaultdict(dict)
    for name, component in components.items():
        roles[role_of(component, registry) or "other"][name] = component
    role = topic.lower().replace("-", "_").replace(" ", "_") if topic else ""
    if topic is None:
        print("\n\n".join(f"{role}\n{index(roles[role])}" for role in sorted(roles)))
        print("\n`labrig list ROLE` or `labrig list CLASS` shows the arguments.")
    elif topic not in components and role in roles:
        print("\n\n".join(details(name, component, registry) for name, component in roles[role].items()))
    elif found := find(topic, registry):
        print(details(topic, found, registry))
    else:
        raise InputError(
            f"there is no role or class `{topic}`; {suggest(topic, [*sorted(roles), *components])}"
        )
    return 0


def find(topic: str, registry: Registry) -> Component | None:
    name = Scalar(Origin(Source("argument", topic)), topic)
    return registry.find(name, home="torch.optim") or registry.find(name, home="torch.optim.lr_scheduler")


def index(components: dict[str, Component]) -> str:
    firsts = {name: summary_of(component).partition("\n")[0] for name, component in components.items()}
    return "\n".join(f"  {name:30} {first}".rstrip() for name, first in firsts.items())


def details(name: str, component: Component, registry: Registry) -> str:
    role, signature, docs = role_of(component, registry), signature_of(component), argument_docs(component)
    heading = f"{name} ({role})" if role else name
    lines = [heading, textwrap.indent(summary_of(component), "  ")]
    for key, parameter in signature.parameters.items():
        lines.append(f"    {key}: {in_words(parameter.shapes)}{parameter.default_in_words()}")
        lines += textwrap.wrap(docs.get(key, ""), WIDTH, initial_indent=" " * 8, subsequent_indent=" " * 8)
    if signature.open:
        lines.append("    and any other key")
    return "\n".join(filter(None, lines))
