"""Comparing resolved experiments, setting by setting."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from concern.config.flattening import flatten_settings
from concern.config.secret_values import SECRET_PLACEHOLDER, hide_stored_secrets
from concern.masking import MASK

# The command-line flags that labrig copies into `cmd`, for components written for DB (the DBNet authors'
# project). A flag that affects results also sets another key, which is compared instead.
FLAG_KEYS = """
    batch_size box_thresh cudnn debug dest device epochs fast_dev_run load_root lr name num_workers optimizer
    polygon resume save_root seed start_epoch start_iter steps tag thresh trace validate verbose version
    visualize wandb_upload weights
""".split()  # noqa: SIM905 - A list would take a line for each.
# The settings that change no result.
INCIDENTAL_PATH = re.compile(
    rf"""train\.time_limit
    | logger\..*
    | cmd\.({"|".join(FLAG_KEYS)})
    | (train\.data_loader | (validation|evaluation)\.data_loaders\.[^.]+)
      (\. (?! (dataset|collect_fn|sampler|batch_sampler)\. ) [^.]+)*  # This may lead to an inner loader.
      \.num_workers""",
    re.VERBOSE,
)


def settings_of(config_text: str, relocate: Callable[[str], str] = str) -> dict[str, str]:
    """Flatten an experiment's YAML to a dict of strings by dotted path, such as `{"train.epochs": "10"}`.

    `relocate` is applied to every string value first, and may replace the path of a file that has moved.
    """

    def relocate_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(relocate_value, value))
        return relocate(value) if isinstance(value, str) else value

    experiment = hide_stored_secrets(yaml.safe_load(config_text))
    return {path: str(relocate_value(value)) for path, value in flatten_settings(experiment, "")}


def essential_settings(config_text: str, relocate: Callable[[str], str] = str) -> list[tuple[str, str]]:
    """Return the dotted key and the value of each setting that can change a result, sorted by key.

    Two experiments count as the same if these lists are equal. `relocate` is applied to every string value,
    and may replace the path of a file that has moved.
    """
    settings = settings_of(config_text, relocate)
    return sorted((path, value) for path, value in settings.items() if not is_incidental(path, settings))


def is_incidental(path: str, settings: Mapping[str, Any]) -> bool:
    """Return whether the setting at this dotted path changes no result, wherever the experiment uses it.

    That holds for a DataLoader's `num_workers`, but not for an argument of that name in a user's component.
    It holds for the `logger` section, but not for a user's definition named `logger`. `settings` has all the
    experiment's values by dotted path.
    """
    if not (path.endswith(".num_workers") or INCIDENTAL_PATH.fullmatch(path)):
        return False
    return all(map(INCIDENTAL_PATH.fullmatch, paths_of_use(path, settings)))


def paths_of_use(path: str, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the key paths at which a setting takes effect.

    A setting of a definition, such as `loader.batch_size`, takes effect wherever `^loader` refers to the
    definition, as in `train.data_loader.batch_size`. Any other setting takes effect at its own path.
    """
    definition, _, inner_path = path.partition(".")
    referring_paths = [place for place, value in settings.items() if value == f"^{definition}"]
    if not referring_paths:
        yield path
    for referring_path in referring_paths:
        # Leaving the reference out ends the search even in an edited file whose references form a cycle.
        other_settings = {place: value for place, value in settings.items() if place != referring_path}
        yield from paths_of_use(f"{referring_path}.{inner_path}", other_settings)


def changed_settings(
    old_config_text: str, new_config_text: str, relocate: Callable[[str], str] | None = None
) -> list[str]:
    """Return the key paths at which changed settings take effect, without those that change no result.

    A project may be moved, so a path has changed only if `relocate`, which gives the present place of an old
    path, does not explain it. Without `relocate`, no path counts, and a fingerprint must judge its files.
    """
    before, after = settings_of(old_config_text), settings_of(new_config_text)
    relocated = settings_of(old_config_text, relocate) if relocate else before
    paths: list[str] = []
    for path in before | after:
        old, new = before.get(path), after.get(path)
        if new in (old, relocated.get(path)) or (not relocate and old and new and is_file_path(old, new)):
            continue
        if old and new and SECRET_PLACEHOLDER.sub("", old) == SECRET_PLACEHOLDER.sub("", new):
            continue  # Only the variable that a secret comes from has changed.
        settings = after if path in after else before
        if not is_incidental(path, settings):
            paths += paths_of_use(path, settings)
    return paths


def is_file_path(old: str, new: str) -> bool:
    """Return whether a setting that changed from `old` to `new` is a path, or a list of paths."""
    return os.path.exists(new) or all(value.lstrip("['").startswith("/") for value in (old, new))  # noqa: PTH110


def differences(old_config_text: str, new_config_text: str) -> list[str]:
    """Return a line `dotted.key: old → new` for each setting that differs between two experiments."""
    before, after = settings_of(old_config_text), settings_of(new_config_text)
    for path, value in after.items():
        # The earlier value was most likely the secret itself.
        if (
            SECRET_PLACEHOLDER.search(value)
            and path in before
            and not SECRET_PLACEHOLDER.search(before[path])
        ):
            before[path] = MASK
    return [
        f"{path}: {before.get(path, '(not set)')} → {after.get(path, '(not set)')}"
        for path in before | after
        if before.get(path) != after.get(path)
    ]
