"""Whether a class suits a slot, and what to say when it does not."""

import inspect
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from concern.config.advice import TORCH_LOADER, TORCH_LOADER_KEYS, syntax_hint, torch_loader_as_dict
from concern.config.compose import files_beside, is_file
from concern.config.nodes import Scalar, describe
from concern.config.registry import Component, Registry
from concern.config.shapes import Slot, with_article
from concern.config.signature import signature_of
from concern.errors import nearest, suggest
from concern.extras import missing_library
from concern.roles import ROLES

Complaint = tuple[str, str]  # the problem and its fix

TORCH_HOMES = {
    "torch.nn": "did you mean `torch.nn.{}`?",
    "torch.optim.lr_scheduler": "name {} directly under `learning_rate`, or inside a SequentialLR there",
}
# For a built-in of the first role in a slot of the second.
OTHER_PLACES = {
    ("process", "device_process"): "it takes one sample, so list it under the dataset's `processes`",
    ("device_process", "process"): "it takes a whole batch, so list it under `train.device_processes`",
}


def fits(component: Component, slot: Slot, registry: Registry) -> bool:
    if not inspect.isclass(component) or slot.wanted is object:
        return True  # what a function returns is known only once it has run
    role = registry.role_of(component)
    if role and slot.role and role != slot.role.name:
        return False
    if slot.methods is None:
        return slot.wanted in component.__mro__ or issubclass(component, slot.wanted)
    return not slot.lacking(component)


def role_of(component: Component, registry: Registry) -> str | None:
    """A built-in's role, or else the one that the class's bases and methods suggest."""
    if role := registry.role_of(component):
        return role
    bases = getattr(component, "__mro__", ())
    if any(base.__name__ == "Module" and base.__module__.startswith("torch.") for base in bases):
        return "model"
    inherited = (registry.role_of(base) for base in bases)
    shown = (name for name, protocol in ROLES.items() if bases and fits(component, Slot(protocol), registry))
    return next(filter(None, inherited), None) or next(shown, None)


def misfit(component: Component, slot: Slot, registry: Registry) -> Complaint | None:
    if fits(component, slot, registry):
        return None
    assert inspect.isclass(component)
    if complaint := torch_loader_complaint(component, slot):
        return complaint
    name, role = component.__name__, role_of(component, registry)
    found = f"is {with_article(role)}" if role and role != "settings" else "is not one"
    home = slot.role.home if slot.role else None
    if registry.role_of(component) and hasattr(sys.modules.get(home or ""), name):
        fix = f"write `{home}.{name}` for torch's class of that name"
    elif place := OTHER_PLACES.get((registry.role_of(component) or "", slot.topic)):
        fix = place
    elif registry.role_of(component):
        choices = suitable(slot, registry)
        fix = f"choose from {', '.join(choices)}" if choices else f"name {slot}"
    elif component.__module__ == "torch.optim.lr_scheduler":
        fix = TORCH_HOMES[component.__module__].format(name)
    elif lacking := slot.lacking(component):
        joint = " or " if slot.any_method_suffices else " and "
        fix = f"name {slot}, or give {name} " + joint.join(f"`{method}`" for method in lacking)
    else:
        fix = f"name {slot}, or derive {name} from {slot.wanted.__name__}"
    return f"expected {slot}, but {name} {found}", fix


def torch_loader_complaint(kind: type, slot: Slot, ready: Any = None) -> Complaint | None:
    """For torch's DataLoader, or a ready one, in the place of labrig's."""
    is_torchs = any((base.__module__, base.__name__) == TORCH_LOADER for base in kind.__mro__)
    if not (is_torchs and slot.wanted.__name__ == "DataLoader"):
        return None
    problem = "labrig makes the batches itself, so that it can resume them, and takes no torch DataLoader"
    if ready is None:
        return problem, f"remove `class` and keep the other keys; {TORCH_LOADER_KEYS}"
    return problem, f"give a dict of its arguments: {torch_loader_as_dict(ready)}"


def suitable(slot: Slot, registry: Registry) -> list[str]:
    own = [name for name, component in registry.own_components().items() if fits(component, slot, registry)]
    role = slot.role.name if slot.role else None
    built_in = [
        name for name, one in registry.builtins.items() if one.role == role or name == slot.wanted.__name__
    ]
    return [*own, *built_in][:12]


def unknown_class(name: Scalar, slot: Slot, registry: Registry, definitions: Collection[str]) -> Complaint:
    problem = f"unknown class {describe(name)}"
    if slip := syntax_hint(name):
        return problem, slip
    if name.text in definitions:
        return problem, f"write `^{name.text}` to use the definition, or `base: {name.text}` to start from it"
    place = name.text.rpartition(":")[0]
    if place.endswith(".py") and not is_file(file := name.origin.source.folder / place):
        return f"there is no Python file {file}", missing_file_fix(place, name.origin.source.folder)
    if "." in name.text and (missing := missing_library(name.text)):
        return f"cannot use {describe(name)}: {missing[0]}", missing[1]
    for module in TORCH_HOMES:
        if inspect.isclass(getattr(sys.modules.get(module), name.text.rpartition(".")[2], None)):
            return problem, TORCH_HOMES[module].format(name.text.rpartition(".")[2])
    if "." in name.text:
        return problem, suggest(name.text, registry.names_beside(name), "check that its module is installed")
    role, home = (slot.role.name, slot.role.home) if slot.role else (None, None)
    if match := nearest(name.text, registry.names(role, home)):
        return problem, f"did you mean `{match}`?"
    fix = "add the file that defines it to `package`"
    if role and (choices := suitable(slot, registry)):
        fix = f"choose from {', '.join(choices)}, or {fix}"
    return problem, fix


def missing_file_fix(place: str, folder: Path) -> str:
    if is_file(Path(place)):
        return f"the path starts at this file's folder, so write `{os.path.relpath(place, folder)}`"
    nearby = [one.name for one in files_beside(folder / place) if one.suffix == ".py"]
    return suggest(Path(place).name, nearby, "give its path from this file's folder")


def default_component(slot: Slot, registry: Registry) -> Component | None:
    """The class that a mapping without `class` stands for, where the slot settles it."""
    if slot.role and slot.role.default:
        return registry.find_plain(slot.role.default)
    vague = slot.wanted is object or slot.methods is not None or inspect.isabstract(slot.wanted)
    if vague or slot.uncalled or slot.wanted.__module__.startswith("torch"):
        return None
    signature = signature_of(slot.wanted)
    if signature.open and not signature.parameters:
        return None
    return slot.wanted
