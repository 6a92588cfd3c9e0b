"""MLflow's tracking store."""

import json
import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from concern.config.flattening import flattened
from concern.config.slots import Objection
from concern.errors import InputError, RunError
from concern.extras import missing_library, require
from concern.files import write_text

log = logging.getLogger("labrig")

ID_FILE = "mlflow_run_id"  # not in a checkpoint, since a run may be killed before its first
STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "pruned": "KILLED"}
LONGEST_KEY, LONGEST_VALUE = 240, 6000
CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


class MLflowWriter:
    """Send the settings, values and pictures to MLflow. A resume continues the same MLflow run.

    Args:
        tracking_uri: Such as `sqlite:///mlflow.db` or a server's address; by default MLflow's own choice,
            which follows MLFLOW_TRACKING_URI.
        experiment_name: By default MLFLOW_EXPERIMENT_NAME, or else `labrig`.
        run_name: By default the run folder's, such as `digits/version_0`.
        tags: For the MLflow run.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        self.tracking_uri = tracking_uri
        self.experiment_name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "labrig"
        self.run_name = run_name
        self.tags = tags or {}

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if missing := missing_library("mlflow"):
            yield Objection(None, *missing)

    def open(self, folder: Path, step: int) -> None:
        self.mlflow, self.folder = require("mlflow"), folder
        self.keys = Keys()
        self.has_warned = False
        with explaining(InputError, "cannot open its store"):
            self.client = self.mlflow.MlflowClient(self.tracking_uri)
            run = self.earlier_run() or self.new_run()
            self.run_id = run.info.run_id
            self.client.update_run(self.run_id, status="RUNNING")
            self.write_settings(run.data.params, step)
            # MLflow cannot take back what an attempt logged beyond its last checkpoint.
            self.earlier = {key: self.curve(key) for key in run.data.metrics}
        self.last_steps = {key: max(curve, default=-1) for key, curve in self.earlier.items()}

    def earlier_run(self) -> Any:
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

    def new_run(self) -> Any:
        name = self.run_name or f"{self.folder.parent.name}/{self.folder.name}"
        run = self.client.create_run(self.experiment_id(), run_name=name)
        write_text(self.folder / ID_FILE, run.info.run_id + "\n")
        return run

    def experiment_id(self) -> str:
        if self.client.get_experiment_by_name(self.experiment_name) is None:
            try:
                return self.client.create_experiment(self.experiment_name)
            except self.mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was quicker
                    raise
        return self.client.get_experiment_by_name(self.experiment_name).experiment_id

    def curve(self, key: str) -> dict[int, float]:
        return {point.step: point.value for point in self.client.get_metric_history(self.run_id, key)}

    def write_settings(self, logged: Mapping[str, str], step: int) -> None:
        """A parameter can never change in MLflow, so a value that a resume changes becomes a tag."""
        config = CREDENTIALS.sub("", (self.folder / "config.yaml").read_text(encoding="utf-8"))
        keys, entities = Keys(), self.mlflow.entities
        settings = {
            keys[path]: str(one)[:LONGEST_VALUE] for path, one in flattened(yaml.safe_load(config), "")
        }
        tags = self.tags | {"labrig.folder": str(self.folder)}
        for key, value in (dict.fromkeys(logged, "(not set)") | settings).items():
            if logged and logged.get(key) != value:
                tags[f"from step {step}/{key}"[:LONGEST_KEY]] = value
        self.client.log_batch(
            self.run_id,
            params=[] if logged else [entities.Param(*setting) for setting in settings.items()],
            tags=[entities.RunTag(*tag) for tag in tags.items()],
            synchronous=True,
        )
        self.client.log_text(self.run_id, config, "config.yaml")

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        points, now = [], int(time.time() * 1000)
        for name, value in values.items():
            key = self.keys[f"{split}/{name}"]
            if step > self.last_steps.get(key, -1):
                points.append(self.mlflow.entities.Metric(key, value, now, step))
            elif math.isfinite(value) and self.earlier[key].get(step, value) != value and not self.has_warned:
                self.has_warned = True
                log.warning(
                    f"MLflow keeps an earlier attempt's {key} up to step {self.last_steps[key]}, "
                    "which differs from this one's; metrics.jsonl has the new values"
                )
        if points:
            with explaining(RunError, "could not log"):
                self.client.log_batch(self.run_id, metrics=points, synchronous=True)

    def write_picture(self, split: str, step: int, file: Path) -> None:
        with explaining(RunError, "could not save a picture"):
            self.client.log_artifact(self.run_id, str(file), f"pictures/{legal(split)}/step_{step}")

    def fail(self) -> None:
        with suppress(Exception):  # the store may be what failed, and the first error must be the one shown
            self.client.set_terminated(self.run_id, "FAILED")

    def close(self) -> None:
        status = None
        with suppress(OSError, ValueError):
            status = json.loads((self.folder / "run.json").read_bytes()).get("status")
        if status not in STATUSES:
            self.fail()
            return
        with explaining(RunError, f"could not mark the run as {status}"):
            self.client.set_terminated(self.run_id, STATUSES[status])


class Keys(dict[str, str]):
    """MLflow's key for each name. Two names never share one."""

    def __missing__(self, name: str) -> str:
        key = legal(name)
        while key in self.values():
            key += "_"
        self[name] = key
        return key


def legal(name: str) -> str:
    """MLflow admits few characters, and a name must also do as a path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:LONGEST_KEY].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


@contextmanager
def explaining(kind: type[Exception], problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a store's errors come from MLflow, its database or its file system
        raise kind(CREDENTIALS.sub("", f"MLflowWriter {problem}: {error}")) from None
