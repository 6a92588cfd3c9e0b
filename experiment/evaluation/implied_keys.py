"""Giving a representer the setting of the data process whose effect it undoes.

A representer declares this with the class attribute `undoes`: the name of a built-in data process, and a key
that both have. Its `alternatives` are the keys that would make the representer independent of that process.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from concern.code_origin import is_labrig_class
from concern.config.compose import ROOT
from concern.config.document import Document
from concern.config.nodes import MappingNode
from concern.config.plan import Call, calls_in
from concern.config.signature import signature_of
from concern.errors import InputError
from experiment.run.folder import saved_value
from experiment.run.home import run_of_config_file


def implied_representer_key(
    document: Document, representer: Call, loader: Call | None, run: Path | None
) -> tuple[str, Any] | None:
    """Return `(key, value)` if the representer lacks a key that the training loader's data processes imply.

    Nothing is implied in a run's config.yaml, which holds all that the run was scored with, or in a file
    written for DB (the DBNet authors' project), which names the class `Experiment`. Raise InputError if the
    training data's processes disagree.

    `run` is the run that is being opened, if any. A run that was scored without the key stays without it.
    """
    component: Any = representer.component
    if not (hasattr(component, "undoes") and built_in_bases(component)):
        return None
    process_name, key = component.undoes
    if key not in signature_of(component).parameters or key in representer.arguments:
        return None
    if any(setting_of(representer, alternative) for alternative in component.alternatives):
        return None
    root, file = document.definitions[ROOT], representer.origin.source.path
    if (isinstance(root, MappingNode) and root.get("class")) or (file and run_of_config_file(file)):
        return None
    if run and not any(saved_value(run, f"structure.representer.{name}") for name in component.alternatives):
        return None
    values = set(process_settings(loader, process_name, key))
    if len(values) > 1:
        raise InputError(
            f"the training data has several values of {process_name}'s `{key}`, so labrig cannot tell which "
            f"one {representer.name} should undo; set `structure.representer.{key}`"
        )
    return (key, values.pop()) if values else None


def built_in_bases(component: Any) -> list[str]:
    """Return the names of labrig's own classes among a component and its base classes."""
    return [base.__name__ for base in getattr(component, "__mro__", ()) if is_labrig_class(base)]


def setting_of(call: Call, key: str) -> Any:
    """Return the value that a planned or ready-made component has for a key, or None if it has none."""
    if call.ready_made is not None:
        return getattr(call.ready_made, key, None)
    return call.arguments.get(key, getattr(signature_of(call.component).parameters.get(key), "default", None))


def process_settings(loader: Call | None, process_name: str, key: str) -> Iterator[Any]:
    """Yield the value of `key` for each of a loader's data processes that is the named built-in one."""
    for call in calls_in(loader):
        if process_name in built_in_bases(call.component) and (value := setting_of(call, key)):
            yield value
        processes = getattr(call.ready_made, "processes", None)
        for process in processes if isinstance(processes, list | tuple) else ():
            if process_name in built_in_bases(type(process)):
                yield getattr(process, key)
