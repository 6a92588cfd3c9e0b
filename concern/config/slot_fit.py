"""Deciding whether a class suits a slot, and wording the message when it does not."""

import inspect
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from concern.config.advice import TORCH_LOADER_ADVICE, syntax_hint, torch_loader_as_dict
from concern.config.compose import is_file, sibling_files
from concern.config.libraries import derives_from, imported_member, is_from_torch
from concern.config.nodes import Scalar, describe
from concern.config.registry import Component, Registry
from concern.config.shapes import Slot, with_article
from concern.config.signature import signature_of
from concern.errors import nearest, suggest
from concern.extras import missing_library
from concern.roles import ROLES

Complaint = tuple[str, str]  # These are the problem and its fix.

TORCH_MODULE_HINTS = {
    "torch.nn": "did you mean `torch.nn.{}`?",
    "torch.optim.lr_scheduler": "name {} directly under `learning_rate`, or inside a SequentialLR there",
}
# Each hint is for a built-in of the first role that stands in a slot of the second role.
WRONG_ROLE_HINTS = {
    ("process", "device_process"): "it takes one sample, so list it under the dataset's `processes`",
    ("device_process", "process"): "it takes a whole batch, so list it under `train.device_processes`",
}


def fits_slot(component: Component, slot: Slot, registry: Registry) -> bool:
    """Return whether `component` has the role, and the base class or methods, that `slot` requires."""
    if not inspect.isclass(component) or slot.wanted is object:
        return True  # What a function returns is known only once it has run.
    role = registry.role_of(component)
    if role and slot.role and role != slot.role.name:
        return False
    if slot.methods is None:
        return slot.wanted in component.__mro__ or issubclass(component, slot.wanted)
    return not slot.missing_methods(component)


def role_of(component: Component, registry: Registry) -> str | None:
    """Return the role under which messages and `labrig list` show a component, or None if it has none.

    A built-in has a declared role. For another class, the role is the one that its bases and methods suggest.
    """
    if role := registry.role_of(component):
        return role
    if not inspect.isclass(component):
        return None
    if derives_from(component, "torch.nn", "Module"):
        return "model"
    for base in component.__mro__:
        if role := registry.role_of(base):
            return role
    for role, protocol in ROLES.items():
        if fits_slot(component, Slot(protocol), registry):
            return role
    return None


def slot_mismatch(component: Component, slot: Slot, registry: Registry) -> Complaint | None:
    """Return the problem and its fix if `component` does not suit `slot`, and None if it does."""
    if fits_slot(component, slot, registry):
        return None
    assert inspect.isclass(component)
    if complaint := torch_loader_complaint(component, slot):
        return complaint
    name = component.__name__
    role = role_of(component, registry)
    verdict = f"is {with_article(role)}" if role and role != "settings" else "is not one"
    home = slot.role.home if slot.role else None
    if registry.role_of(component) and hasattr(sys.modules.get(home or ""), name):
        fix = f"write `{home}.{name}` for torch's class of that name"
    elif hint := WRONG_ROLE_HINTS.get((registry.role_of(component) or "", slot.topic)):
        fix = hint
    elif registry.role_of(component):
        choices = suitable_names(slot, registry)
        fix = f"choose from {', '.join(choices)}" if choices else f"name {slot}"
    elif component.__module__ == "torch.optim.lr_scheduler":
        fix = TORCH_MODULE_HINTS[component.__module__].format(name)
    elif missing_methods := slot.missing_methods(component):
        conjunction = " or " if slot.any_method_suffices else " and "
        fix = f"name {slot}, or give {name} " + conjunction.join(f"`{method}`" for method in missing_methods)
    else:
        fix = f"name {slot}, or derive {name} from {slot.wanted.__name__}"
    return f"expected {slot}, but {name} {verdict}", fix


def torch_loader_complaint(cls: type, slot: Slot, loader: Any = None) -> Complaint | None:
    """Return the problem and its fix if `cls` is torch's DataLoader in the place of labrig's, or else None.

    Args:
        loader: The instance of `cls`, if Python code gave a ready-made one.
    """
    if not (derives_from(cls, "torch.utils.data", "DataLoader") and slot.wanted.__name__ == "DataLoader"):
        return None
    problem = "labrig makes the batches itself, so that it can resume them, and takes no torch DataLoader"
    if loader is None:
        return problem, f"remove `class` and keep the other keys; {TORCH_LOADER_ADVICE}"
    return problem, f"give a dict of its arguments: {torch_loader_as_dict(loader)}"


def suitable_names(slot: Slot, registry: Registry) -> list[str]:
    """Return the names of up to twelve components that suit `slot`, starting with the user's."""
    user_names = [
        name for name, component in registry.user_components().items() if fits_slot(component, slot, registry)
    ]
    role = slot.role.name if slot.role else None
    builtin_names = [
        name
        for name, builtin in registry.builtins.items()
        if builtin.role == role or name == slot.wanted.__name__
    ]
    return [*user_names, *builtin_names][:12]


def unknown_class(name: Scalar, slot: Slot, registry: Registry, definitions: Collection[str]) -> Complaint:
    """Return the problem and the most specific fix for a class name that the registry does not find."""
    problem = f"unknown class {describe(name)}"
    if hint := syntax_hint(name):
        return problem, hint
    if name.text in definitions:
        return problem, f"write `^{name.text}` to use the definition, or `base: {name.text}` to start from it"
    file_path = name.text.rpartition(":")[0]
    if file_path.endswith(".py") and not is_file(file := name.origin.source.folder / file_path):
        return f"there is no Python file {file}", missing_file_fix(file_path, name.origin.source.folder)
    if "." in name.text and (library_advice := missing_library(name.text)):
        return f"cannot use {describe(name)}: {library_advice[0]}", library_advice[1]
    last_part = name.text.rpartition(".")[2]
    for module in TORCH_MODULE_HINTS:
        if inspect.isclass(imported_member(module, last_part)):
            return problem, TORCH_MODULE_HINTS[module].format(last_part)
    if "." in name.text:
        return problem, suggest(name.text, registry.sibling_names(name), "check that its module is installed")
    role = slot.role.name if slot.role else None
    home = slot.role.home if slot.role else None
    if match := nearest(name.text, registry.names(role, home)):
        return problem, f"did you mean `{match}`?"
    fix = "add the file that defines it to `package`"
    if role and (choices := suitable_names(slot, registry)):
        fix = f"choose from {', '.join(choices)}, or {fix}"
    return problem, fix


def missing_file_fix(file_path: str, folder: Path) -> str:
    """Return advice for the `file_path` of a `file.py:Class` that does not exist when taken from `folder`."""
    if is_file(Path(file_path)):
        return f"the path starts at this file's folder, so write `{os.path.relpath(file_path, folder)}`"
    nearby_names = [file.name for file in sibling_files(folder / file_path) if file.suffix == ".py"]
    return suggest(Path(file_path).name, nearby_names, "give its path from this file's folder")


def default_component(slot: Slot, registry: Registry) -> Component | None:
    """Return the class that a mapping without `class` stands for in `slot`, or None if there is no default.

    The default is the one that the slot's role names, or else the slot's own class. A protocol, an abstract
    class or one of torch's base classes is no default.
    """
    if slot.role and slot.role.default:
        return registry.find_plain(slot.role.default)
    is_abstract = slot.wanted is object or slot.methods is not None or inspect.isabstract(slot.wanted)
    if is_abstract or slot.takes_class or is_from_torch(slot.wanted):
        return None
    signature = signature_of(slot.wanted)
    if signature.open and not signature.parameters:
        return None
    return slot.wanted
