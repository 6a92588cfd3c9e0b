"""Describing all that a score came from, so that it can be traced and repeated."""

import hashlib
import logging
import platform
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from data.fingerprints.manifest import Manifest
from experiment.config import ExperimentConfig
from experiment.experiment import Experiment
from experiment.inference.overrides import overridden_values
from experiment.provenance.record import MadeFrom
from experiment.provenance.start import user_name
from experiment.reporting.status import utc_timestamp
from experiment.run.folder import INDEX
from experiment.workflows.run_data import RunData

log = logging.getLogger("labrig")


def describe_checkpoint(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the step, the path and the SHA-256 of the checkpoint that was read from `path`."""
    with (path / INDEX if path.is_dir() else path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"step": checkpoint.get("progress", {}).get("step"), "checkpoint": str(path), "sha256": digest}


def check_data(data: RunData, manifest: Manifest | None) -> dict[str, dict[str, Any]]:
    """Log how the scored data has changed since a run, and how much of it was trained on. Return its record.

    `manifest` is the run's, if it has one. A loader whose data has changed has the words under `changed`.
    """
    record = data.record(manifest)
    if manifest:
        for name, change in data.changes_since(manifest).items():
            log.warning(f"the data of `{name.partition('.')[2]}` is not what the run was scored on: {change}")
            record[name]["changed"] = change
        data.log_overlaps(manifest)
    return record


def describe_conditions(
    config: ExperimentConfig,
    experiment: Experiment,
    model: nn.Module,
    data_record: dict[str, Any],
    checkpoint: dict[str, Any],
) -> dict[str, Any]:
    """Return the facts about a score other than its checkpoint. `data_record` is from `check_data`.

    They include the measurer's protocol, and the representer's settings with the defaults that the experiment
    file omits. The parent is that of the run which saved the `checkpoint`.
    """
    structure = experiment.structure
    settings = getattr(structure.representer, "__dict__", {})
    made_from = config.made_from(config.sources(), model)
    return {
        "protocol": str(getattr(structure.measurer, "protocol", type(structure.measurer).__name__)),
        "representer": {
            key: value for key, value in settings.items() if type(value) in (bool, int, float, str)
        },
        "date": utc_timestamp(),
        "host": platform.node(),
        "user": user_name(),
        "overrides": overridden_values(config),
        **replace(made_from, data=data_record, parent=MadeFrom.read(checkpoint).parent).as_entry(),
        "config": config.yaml(),
    }
