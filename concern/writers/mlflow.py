"""A writer for MLflow's tracking store."""

import json
import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from concern.config.flattening import flatten_settings
from concern.config.markers import Objection
from concern.errors import InputError, RunError
from concern.extras import missing_library, require
from concern.files import write_text
from concern.masking import mask
from concern.stores import sqlite_folder, taking_turns

log = logging.getLogger("labrig")

# The id is kept in a file rather than in checkpoints, since a run may be killed before its first checkpoint.
ID_FILE = "mlflow_run_id"
FOLDER_TAG = "labrig.folder"
STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "pruned": "KILLED"}
MAX_KEY_CHARACTERS, MAX_VALUE_CHARACTERS = 240, 6000


class MLflowWriter:
    """Send the settings, values and pictures to MLflow. A resume continues the same MLflow run.

    Args:
        tracking_uri: The store, such as `sqlite:///mlflow.db` or a server's address. By default MLflow
            chooses, following MLFLOW_TRACKING_URI.
        experiment_name: The MLflow experiment; by default that of MLFLOW_EXPERIMENT_ID or
            MLFLOW_EXPERIMENT_NAME, or else `labrig`.
        run_name: The MLflow run's name; by default the run folder's, such as `digits/version_0`.
        tags: Tags to set on the MLflow run.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        self.tracking_uri = tracking_uri
        self.experiment_name = experiment_name
        self.run_name = run_name
        self.tags = tags or {}

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an Objection, which fails the config check, if MLflow is not installed."""
        if missing := missing_library("mlflow"):
            yield Objection(None, *missing)

    def open(self, folder: Path, step: int) -> None:
        """Continue the MLflow run that belongs to this run folder, or start one, and send the settings."""
        self.mlflow = require("mlflow")
        self.folder = folder
        self.keys = LegalKeys()
        self.has_warned = False
        with explaining_errors(InputError, "cannot open its store"):
            with taking_turns(self.folder_to_lock()):
                self.client = self.mlflow.MlflowClient(self.tracking_uri)
                run = self.find_earlier_run() or self.find_assigned_run() or self.start_new_run()
                self.run_id = run.info.run_id
                write_text(folder / ID_FILE, self.run_id + "\n")
                self.client.set_tag(self.run_id, FOLDER_TAG, mask(str(folder)))
            self.client.update_run(self.run_id, status="RUNNING")
            self.write_settings(run.data.params, step, is_resumed=FOLDER_TAG in run.data.tags)
            # MLflow cannot delete the values that an interrupted run logged after its last checkpoint. They
            # are read here so that the resumed run does not log those steps again.
            self.earlier_curves = {key: self.read_curve(key) for key in run.data.metrics}
        self.last_steps = {key: max(curve, default=-1) for key, curve in self.earlier_curves.items()}

    def folder_to_lock(self) -> Path | None:
        """Return the folder whose lock makes runs open the store in turn, or None for a server."""
        uri = self.tracking_uri or self.mlflow.get_tracking_uri()
        if folder := sqlite_folder(uri):
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        return None if uri.startswith(("http:", "https:", "databricks")) else self.folder.parent.parent

    def find_earlier_run(self) -> Any:
        """Return the MLflow run whose id is in the run folder, or None if there is none or it was deleted."""
        file = self.folder / ID_FILE
        if not file.is_file():
            return None
        run_id = file.read_text(encoding="utf-8", errors="replace").strip()
        try:
            if (run := self.client.get_run(run_id)).info.lifecycle_stage == "active":
                return run
        except self.mlflow.MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
        log.warning(f"the MLflow run {run_id} was deleted or is in another store, so a new one starts")
        return None

    def find_assigned_run(self) -> Any:
        """Return the MLflow run in MLFLOW_RUN_ID, as `mlflow run` sets it, unless a run folder has it."""
        if not (run_id := os.environ.get("MLFLOW_RUN_ID")):
            return None
        run = self.client.get_run(run_id)
        return None if FOLDER_TAG in run.data.tags else run

    def start_new_run(self) -> Any:
        """Create and return an MLflow run."""
        name = self.run_name or f"{self.folder.parent.name}/{self.folder.name}"
        return self.client.create_run(self.choose_experiment(), run_name=mask(name))

    def choose_experiment(self) -> str:
        """Return the id of the MLflow experiment for a new run.

        A deleted experiment keeps its name and takes no runs, so `NAME (2)` and so on stand in for it.
        """
        if self.experiment_name:
            name = self.experiment_name
        elif experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # `mlflow.set_experiment` sets it too.
            name = self.client.get_experiment(experiment_id).name
        else:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "labrig"
        experiment = self.find_or_create_experiment(name)
        numbers = count(2)
        while experiment.lifecycle_stage != "active":
            experiment = self.find_or_create_experiment(f"{name} ({next(numbers)})")
        if experiment.name != name:
            log.warning(f"the MLflow experiment `{name}` was deleted, so this run is in `{experiment.name}`")
        return experiment.experiment_id

    def find_or_create_experiment(self, name: str) -> Any:
        """Return the MLflow experiment of this name, which is created if it is missing."""
        if self.client.get_experiment_by_name(name) is None:
            try:
                self.client.create_experiment(name)
            except self.mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run may have just created it.
                    raise
        return self.client.get_experiment_by_name(name)

    def read_curve(self, key: str) -> dict[int, float]:
        """Return the values that MLflow holds for one metric of this run, by step."""
        return {point.step: point.value for point in self.client.get_metric_history(self.run_id, key)}

    def write_settings(self, logged_parameters: Mapping[str, str], step: int, is_resumed: bool) -> None:
        """Send config.yaml to MLflow, and its settings as the run's parameters.

        MLflow's parameters are immutable. So if a resumed run already has `logged_parameters`, each changed
        setting is logged as a tag instead, named `from step {step}/{key}`.
        """
        config_text = (self.folder / "config.yaml").read_text(encoding="utf-8")
        keys = LegalKeys()
        settings = {
            keys[path]: str(value)[:MAX_VALUE_CHARACTERS]
            for path, value in flatten_settings(yaml.safe_load(config_text), "")
        }
        entities = self.mlflow.entities
        tags = dict(self.tags)
        if is_resumed and logged_parameters:
            new_keys = []
            settings = dict.fromkeys(logged_parameters, "(not set)") | settings
        else:
            new_keys = [key for key in settings if key not in logged_parameters]
        for key, value in settings.items():
            if key not in new_keys and logged_parameters.get(key) != value:
                tags[f"from step {step}/{key}"[:MAX_KEY_CHARACTERS]] = value
        self.client.log_batch(
            self.run_id,
            params=[entities.Param(key, settings[key]) for key in new_keys],
            tags=[entities.RunTag(key, mask(value)) for key, value in tags.items()],
            synchronous=True,
        )
        self.client.log_text(self.run_id, config_text, "config.yaml")

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        """Log each value as `split/name`, unless MLflow already has that metric up to this step.

        That happens when a resumed run repeats the steps after its last checkpoint.
        """
        milliseconds = int(time.time() * 1000)
        points = []
        for name, value in values.items():
            key = self.keys[f"{split}/{name}"]
            if step > self.last_steps.get(key, -1):
                points.append(self.mlflow.entities.Metric(key, value, milliseconds, step))
            else:
                self.warn_if_different(key, step, value)
        if points:
            with explaining_errors(RunError, "could not log"):
                self.client.log_batch(self.run_id, metrics=points, synchronous=True)

    def warn_if_different(self, key: str, step: int, value: float) -> None:
        """Warn, only once, if a resumed run gets a different value than MLflow has for this step."""
        earlier_value = self.earlier_curves[key].get(step, value)
        if math.isfinite(value) and earlier_value != value and not self.has_warned:
            self.has_warned = True
            log.warning(
                f"MLflow keeps an earlier attempt's {key} up to step {self.last_steps[key]}, "
                "which differs from this one's; metrics.jsonl has the new values"
            )

    def write_picture(self, split: str, step: int, file: Path) -> None:
        """Upload a picture that the run has saved, as an artifact under `pictures/`."""
        with explaining_errors(RunError, "could not save a picture"):
            self.client.log_artifact(self.run_id, str(file), f"pictures/{legal_key(split)}/step_{step}")

    def fail(self) -> None:
        """Mark the MLflow run as failed."""
        # The store may be what failed, and the first error must be the one that is shown.
        with suppress(Exception):
            self.client.set_terminated(self.run_id, "FAILED")

    def close(self) -> None:
        """End the MLflow run with the status in run.json, or as failed if that is not in STATUSES."""
        status = None
        with suppress(OSError, ValueError):
            status = json.loads((self.folder / "run.json").read_bytes()).get("status")
        if status not in STATUSES:
            self.fail()
            return
        with explaining_errors(RunError, f"could not mark the run as {status}"):
            self.client.set_terminated(self.run_id, STATUSES[status])


class LegalKeys(dict[str, str]):
    """A mapping that gives any name a key which MLflow accepts. Two names never get the same key."""

    def __missing__(self, name: str) -> str:
        """Make, remember and return the key for a new name, with `_` added until it is unique."""
        key = legal_key(name)
        while key in self.values():
            key += "_"
        self[name] = key
        return key


def legal_key(name: str) -> str:
    """Return the name with `_` replacing each character that is invalid in an MLflow key or in a path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:MAX_KEY_CHARACTERS].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


@contextmanager
def explaining_errors(error_type: type[Exception], problem: str) -> Iterator[None]:
    """Re-raise any error from the block as `error_type`, with `problem` added and any secrets masked."""
    try:
        yield
    except Exception as error:  # A store's errors come from MLflow, its database or its file system.
        raise error_type(mask(f"MLflowWriter {problem}: {error}")) from None
