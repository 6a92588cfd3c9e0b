"""Upgrading the metadata of exported files to the current format. This does not import torch.

In the current format, every file has the entry `labrig_model`: a JSON object with a `format` and the name of
its `task`.

In format 1, no file names its task. A detector's ONNX and safetensors files have the entry `labrig_spec` and
no `labrig_model`. A recogniser's ONNX file has the entry `labrig_recognizer` and no `labrig_model`.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from concern.folders import FILE_LIST

FORMAT = 2
# These are all the files that a folder of transformers or peft had before such folders listed their files.
UNLISTED_FOLDER_FILES = re.compile(
    r"(adapter_|generation_)?config\.json|README\.md|model\.safetensors\.index\.json"
    r"|(adapter_model|other_weights|model(-\d+-of-\d+)?)\.safetensors"
)


def is_from_unlisted_export(file: Path) -> bool:
    """Return whether a file may belong to a folder that was exported without a list of its files."""
    if any((folder / FILE_LIST).exists() for folder in file.parents):
        return False
    is_in_model_folder = any(file.with_name(name).exists() for name in ("config.json", "adapter_config.json"))
    has_weights = any(file.parent.glob("*model*.safetensors"))
    return is_in_model_folder and has_weights and bool(UNLISTED_FOLDER_FILES.fullmatch(file.name))


def upgrade_facts(facts: dict[str, Any] | None, entries: Mapping[str, str]) -> dict[str, Any] | None:
    """Return an exported file's `labrig_model` object in the current format, or None for another tool's file.

    Args:
        facts: The object in the file's entry `labrig_model`, or None if it has no such entry.
        entries: All of the file's metadata.
    """
    facts = with_task(facts, entries)
    if facts and facts.get("task") == "recognition":  # See recognizers.py.
        return {"mirrors_brackets": False} | facts
    return facts


def with_task(facts: dict[str, Any] | None, entries: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the `facts` of `upgrade_facts` in format 2. Those of any format but 1 are returned unchanged.

    An old file does not name its task, so the task is inferred from the keys that the file has.
    """
    if facts is None:
        if "labrig_spec" in entries:
            return {"format": FORMAT, "task": "detection"}
        if "labrig_recognizer" in entries:
            return {"format": FORMAT, "task": "recognition", "processes": []}
        return None
    if facts.get("format") != 1:
        return facts
    # In format 1, only these two tasks added keys of their own.
    if "preparation" in facts:
        return facts | {"format": FORMAT, "task": "classification"}
    if "alphabet" in facts:
        return facts | {"format": FORMAT, "task": "recognition", "processes": []}
    return facts | {"format": FORMAT, "task": None}
