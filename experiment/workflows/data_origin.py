"""Recording why a dataset may differ from run to run: by its settings, by the seed, or by its fold."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import Any

from concern.config.nodes import Scalar
from concern.config.plan import Call, calls_in
from concern.config.python_reader import is_class_or_function
from concern.nested import leaves
from data.fingerprints.reading import Fingerprinter
from data.splitting import SplitDataset
from experiment.config import ExperimentConfig


def describe_origin(
    config: ExperimentConfig, dataset: Any, parts_of: Callable[..., Iterator[Any]], fingerprint: Fingerprinter
) -> dict[str, Any]:
    """Return the facts that can explain why a dataset differs between runs: its settings, seed and folds.

    Comparing runs needs them to distinguish such differences from a change to the data itself. They are
    stored as `origin` in the loader's entry of `made_from.data`, and `DataVersion` explains the keys.
    `parts_of(dataset)` yields a dataset and the objects that it was built from, and `fingerprint(dataset)`
    hashes a dataset.
    """
    part_ids = set(map(id, parts_of(dataset, enters_splits=True)))
    roots = [call for call, component in config.construction.built.items() if id(component) in part_ids]
    calls = sorted(set(calls_in(roots)), key=lambda call: call.path)
    seed_settings = [(call, key) for call in calls for key in call.arguments if is_seed(config, call, key)]
    folds = [
        (call, "fold") for call in calls if isinstance(config.construction.built.get(call), SplitDataset)
    ]

    settings = [(call.name, plain_arguments(call, [*seed_settings, *folds])) for call in calls]
    origin: dict[str, Any] = {"settings": digest_of(settings)}
    if seed_settings or config.construction.random_calls.intersection(calls):
        origin["seed"] = config.seed
        origin["files"] = digest_of(fingerprint(dataset).files.values())
    if seed_settings:
        origin["seed_settings"] = [".".join([*call.path, key]) for call, key in seed_settings]
    if any(call.arguments.get(key) is not None for call, key in folds):
        origin["folds"] = [call.arguments.get(key) for call, key in folds]
        origin["unsplit"] = digest_of(
            fingerprint(part).digest
            for part in parts_of(dataset, enters_splits=True)
            if id(part) in fingerprint.taken
            and not any(isinstance(inner, SplitDataset) for inner in parts_of(part))
        )
    return origin


def is_seed(config: ExperimentConfig, call: Call, key: str) -> bool:
    """Return whether the argument `key` of a constructor call in the config took its value from `${seed}`."""
    node, seed = call.nodes.get(key), config.document.plan.nodes.get("seed")
    return isinstance(node, Scalar) and seed is not None and seed.origin in node.filled_from


def plain_arguments(call: Call, excluded: list[tuple[Call, str]]) -> list[str]:
    """Return a constructor call's simple arguments as sorted strings, to hash a dataset's settings.

    Numbers, strings, enums, classes and functions are included, except for the `(call, key)` pairs in
    `excluded`. Paths and URLs are left out: they select other data, whereas a setting gives another view of
    the same data. Subclasses of str, such as secrets, are left out too.
    """
    arguments = {key: value for key, value in call.arguments.items() if (call, key) not in excluded}
    values = leaves([arguments, call.positional], lambda value: not isinstance(value, dict | list | tuple))
    return sorted(
        repr((keys, value.__qualname__ if is_class_or_function(value) else value))
        for keys, value in values
        if isinstance(value, int | float | Enum)
        or is_class_or_function(value)
        or (type(value) is str and not is_location(value))
    )


def is_location(value: str) -> bool:
    """Return whether a string is a URL, or the path of an existing file or folder."""
    return "://" in value or os.path.exists(value)  # noqa: PTH110 - pathlib fails on very long names.


def digest_of(values: Iterable[Any]) -> str:
    """Return a short hash of plain values, whatever their order."""
    return hashlib.sha256(repr(sorted(map(repr, values))).encode()).hexdigest()[:16]
