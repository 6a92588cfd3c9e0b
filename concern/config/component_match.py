"""Checking whether a class is the kind of component that a parameter expects, and explaining why not."""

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
from concern.config.signature import signature_of
from concern.config.value_types import ComponentType, with_article
from concern.errors import nearest, suggest
from concern.extras import missing_library
from concern.roles import ROLES

ProblemAndFix = tuple[str, str]  # the two texts of a reported mistake

TORCH_MODULE_HINTS = {
    "torch.nn": "did you mean `torch.nn.{}`?",
    "torch.optim.lr_scheduler": "name {} directly under `learning_rate`, or inside a SequentialLR there",
}
# Each key is the role of the built-in that was given, and then the role that was expected.
WRONG_ROLE_HINTS = {
    ("process", "device_process"): "it takes one sample, so list it under the dataset's `processes`",
    ("device_process", "process"): "it takes a whole batch, so list it under `train.device_processes`",
}


def matches_type(component: Component, expected_type: ComponentType, registry: Registry) -> bool:
    """Return whether `component` has the role, and the base class or methods, of `expected_type`.

    A role is a kind of component, such as "dataset". Only labrig's built-ins declare one.
    """
    if not inspect.isclass(component) or expected_type.wanted is object:
        return True  # What a function returns is known only once it has run.
    role = registry.role_of(component)
    if role and expected_type.role and role != expected_type.role.name:
        return False
    if expected_type.methods is None:
        return expected_type.wanted in component.__mro__ or issubclass(component, expected_type.wanted)
    return not expected_type.missing_methods(component)


def displayed_role(component: Component, registry: Registry) -> str | None:
    """Return the role under which messages and `labrig list` show a component, or None if it has none.

    A built-in has a declared role. For any other class, a role such as "model" or "dataset" is inferred from
    its bases and methods.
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
        if matches_type(component, ComponentType(protocol), registry):
            return role
    return None


def type_mismatch(
    component: Component, expected_type: ComponentType, registry: Registry
) -> ProblemAndFix | None:
    """Return `(problem, fix)` texts if `component` does not match `expected_type`, or None if it does."""
    if matches_type(component, expected_type, registry):
        return None
    assert inspect.isclass(component)
    if complaint := torch_loader_complaint(component, expected_type):
        return complaint
    name = component.__name__
    role = displayed_role(component, registry)
    verdict = f"is {with_article(role)}" if role and role != "settings" else "is not one"
    home = expected_type.role.home if expected_type.role else None
    if registry.role_of(component) and hasattr(sys.modules.get(home or ""), name):
        fix = f"write `{home}.{name}` for torch's class of that name"
    elif hint := WRONG_ROLE_HINTS.get((registry.role_of(component) or "", expected_type.topic)):
        fix = hint
    elif registry.role_of(component):
        choices = suitable_names(expected_type, registry)
        fix = f"choose from {', '.join(choices)}" if choices else f"name {expected_type}"
    elif component.__module__ == "torch.optim.lr_scheduler":
        fix = TORCH_MODULE_HINTS[component.__module__].format(name)
    elif missing_methods := expected_type.missing_methods(component):
        conjunction = " or " if expected_type.any_method_suffices else " and "
        fix = f"name {expected_type}, or give {name} " + conjunction.join(
            f"`{method}`" for method in missing_methods
        )
    else:
        fix = f"name {expected_type}, or derive {name} from {expected_type.wanted.__name__}"
    return f"expected {expected_type}, but {name} {verdict}", fix


def torch_loader_complaint(
    cls: type, expected_type: ComponentType, loader: Any = None
) -> ProblemAndFix | None:
    """Return `(problem, fix)` if `cls` is torch's DataLoader where labrig's is expected, or else None.

    Args:
        loader: The instance of `cls`, if Python code gave a ready-made one.
    """
    if not (
        derives_from(cls, "torch.utils.data", "DataLoader") and expected_type.wanted.__name__ == "DataLoader"
    ):
        return None
    problem = "labrig makes the batches itself, so that it can resume them, and takes no torch DataLoader"
    if loader is None:
        return problem, f"remove `class` and keep the other keys; {TORCH_LOADER_ADVICE}"
    return problem, f"give a dict of its arguments: {torch_loader_as_dict(loader)}"


def suitable_names(expected_type: ComponentType, registry: Registry) -> list[str]:
    """Return up to twelve names of components to suggest for `expected_type`, with the user's first."""
    user_names = [
        name
        for name, component in registry.user_components().items()
        if matches_type(component, expected_type, registry)
    ]
    role = expected_type.role.name if expected_type.role else None
    builtin_names = [
        name
        for name, builtin in registry.builtins.items()
        if builtin.role == role or name == expected_type.wanted.__name__
    ]
    return [*user_names, *builtin_names][:12]


def explain_unknown_class(
    name: Scalar, expected_type: ComponentType, registry: Registry, definitions: Collection[str]
) -> ProblemAndFix:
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
    role = expected_type.role.name if expected_type.role else None
    home = expected_type.role.home if expected_type.role else None
    if match := nearest(name.text, registry.names(role, home)):
        return problem, f"did you mean `{match}`?"
    fix = "add the file that defines it to `package`"
    if role and (choices := suitable_names(expected_type, registry)):
        fix = f"choose from {', '.join(choices)}, or {fix}"
    return problem, fix


def missing_file_fix(file_path: str, folder: Path) -> str:
    """Return advice for a `file.py:Class` whose `file_path` does not exist relative to `folder`.

    `folder` is the experiment file's folder.
    """
    if is_file(Path(file_path)):
        return f"the path starts at this file's folder, so write `{os.path.relpath(file_path, folder)}`"
    nearby_names = [file.name for file in sibling_files(folder / file_path) if file.suffix == ".py"]
    return suggest(Path(file_path).name, nearby_names, "give its path from this file's folder")


def default_component(expected_type: ComponentType, registry: Registry) -> Component | None:
    """Return the class to build when a component's mapping has no `class` key, or None if there is none.

    That is the default of the parameter's Role marker, or else the annotated class itself. A protocol, an
    abstract class or one of torch's classes is never a default, nor is a class that declares only `**kwargs`.
    """
    if expected_type.role and expected_type.role.default:
        return registry.find_plain(expected_type.role.default)
    is_abstract = (
        expected_type.wanted is object
        or expected_type.methods is not None
        or inspect.isabstract(expected_type.wanted)
    )
    if is_abstract or expected_type.takes_class or is_from_torch(expected_type.wanted):
        return None
    signature = signature_of(expected_type.wanted)
    if signature.open and not signature.parameters:
        return None
    return expected_type.wanted
