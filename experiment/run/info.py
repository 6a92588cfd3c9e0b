"""Reading run.json, which may have been damaged or edited."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from concern.config.secret_values import hide_stored_secrets
from concern.masking import mask, mask_command
from experiment.migrations.runs import NewerRunInfo, upgrade_run_info

INFO_FILE = "run.json"


class LazyModel(BaseModel):
    """A model whose validator is built on its first use, since many commands read no run.json."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())  # A key is named `model_dir`.


class BestInfo(LazyModel):
    """The key `best` of run.json: the best validation score so far."""

    metric: str
    mode: Literal["max", "min"] = "max"
    value: float | None
    step: int


class ResumeInfo(LazyModel):
    """An item under the key `resumed` of run.json: one later start of the run."""

    step: int
    working_directory: str = ""


class RunInfo(LazyModel):
    """The keys of run.json that labrig reads back. This only checks their types, and any may be missing."""

    status: Literal["running", "finished", "stopped", "pruned", "failed"] = "running"
    stopped_by: str | None = None
    step: int = 0
    best: BestInfo | None = None
    evaluation: dict[str, dict[str, float | None]] = {}
    seconds: dict[str, FiniteFloat] = {}
    resumed: list[ResumeInfo] = []
    command: list[str] = []
    working_directory: str = ""
    hardware: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    model_dir: str = ""
    fold_settings: list[str] = []
    defaults: dict[str, Any] = {}


def inspect_info(folder: Path, refuse_newer: bool = False) -> tuple[dict[str, Any], str | None]:
    """Read a run's run.json, and return `(valid values, problem)`. The problem is a message, or None.

    A file from a newer labrig gives no values. With `refuse_newer`, it raises InputError instead.
    """
    file = folder / INFO_FILE
    try:
        info = json.loads(file.read_bytes().decode("utf-8-sig"))
    except OSError as error:
        return {}, f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError) as error:
        return {}, f"is not valid JSON: {error}"
    if not isinstance(info, dict):
        return {}, "holds no JSON object"
    if info.get("error"):  # It may quote a secret that an earlier release has stored in config.yaml.
        with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
            hide_stored_secrets(yaml.safe_load((folder / "config.yaml").read_bytes()))
    try:
        info = upgrade_run_info(info, file)
        RunInfo.model_validate(info, strict=True)
    except NewerRunInfo:
        if refuse_newer:
            raise
        return {}, "is from a newer labrig"
    except ValidationError as error:
        wrong_keys = dict.fromkeys(str(mistake["loc"][0]) for mistake in error.errors())
        valid_values = {key: value for key, value in info.items() if key not in wrong_keys}
        return without_secrets(
            valid_values
        ), f"has a wrong value for {', '.join(f'`{key}`' for key in wrong_keys)}"
    return without_secrets(info), None


def without_secrets(info: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a run.json, or of an entry of its `resumed`, with any secrets masked."""
    masked = dict(info)
    if isinstance(info.get("command"), list):
        masked["command"] = mask_command(map(str, info["command"]))
    if isinstance(info.get("error"), str):
        masked["error"] = mask(info["error"])
    if isinstance(starts := info.get("resumed"), list):
        masked["resumed"] = [without_secrets(start) if isinstance(start, dict) else start for start in starts]
    return masked


def read_info(folder: Path, refuse_newer: bool = False) -> dict[str, Any]:
    """Return the valid values of a run's run.json. Any key may be missing, since damaged values are dropped.

    A file from a newer labrig gives no values. With `refuse_newer`, it raises InputError instead.
    """
    values, _problem = inspect_info(folder, refuse_newer)
    return values
