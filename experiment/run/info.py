"""Reading run.json, which may have been damaged or edited."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, ValidationError

INFO_FILE = "run.json"


class Best(BaseModel):
    metric: str
    mode: Literal["max", "min"] = "max"
    value: float | None
    step: int


class Resumed(BaseModel):
    step: int
    working_directory: str = ""


class Info(BaseModel):
    """The keys that labrig reads back, for their types alone. Any may be missing."""

    status: Literal["running", "finished", "stopped", "pruned", "failed"] = "running"
    stopped_by: str | None = None
    step: int = 0
    best: Best | None = None
    evaluation: dict[str, dict[str, float | None]] = {}
    seconds: dict[str, FiniteFloat] = {}
    resumed: list[Resumed] = []
    command: list[str] = []
    working_directory: str = ""
    hardware: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    model_dir: str = ""


def inspect_info(folder: Path) -> tuple[dict[str, Any], str | None]:
    """The sound values of run.json, and what is wrong with the rest."""
    try:
        info = json.loads((folder / INFO_FILE).read_bytes())
    except OSError as error:
        return {}, f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError) as error:
        return {}, f"is not valid JSON: {error}"
    if not isinstance(info, dict):
        return {}, "holds no JSON object"
    try:
        Info.model_validate(info, strict=True)
    except ValidationError as error:
        wrong = dict.fromkeys(str(one["loc"][0]) for one in error.errors())
        sound = {key: value for key, value in info.items() if key not in wrong}
        return sound, f"has a wrong value for {', '.join(f'`{key}`' for key in wrong)}"
    return info, None


def read_info(folder: Path) -> dict[str, Any]:
    return inspect_info(folder)[0]
