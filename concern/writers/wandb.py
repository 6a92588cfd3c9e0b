"""A writer for Weights & Biases."""

import os
import re
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from concern.config.markers import Objection
from concern.extras import missing_library, require
from concern.masking import mask_command, mask_stdio


class WandbWriter:
    """Send values, pictures and the configuration to Weights & Biases.

    Each start or resume creates a new W&B run, because W&B cannot delete the steps that an interrupted run
    logged after its last checkpoint. These W&B runs are grouped under the run folder's name.

    Args:
        project: The W&B project; by default the one in W&B's settings, as by WANDB_PROJECT, or else `labrig`.
        entity: The user or team that owns the project.
    """

    def __init__(self, project: str | None = None, entity: str | None = None) -> None:
        self.project = project
        self.entity = entity

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an Objection, which fails the config check, if wandb is not installed."""
        if missing := missing_library("wandb"):
            yield Objection(None, *missing)

    def open(self, folder: Path, step: int) -> None:
        """Start a W&B run for a labrig run that starts or resumes at `step`, and send it config.yaml."""
        self.wandb = require("wandb")
        command, sys.argv = sys.argv, mask_command(sys.argv)  # W&B records the command line.
        try:
            defaults = self.wandb.setup().settings
            folder_name = f"{folder.parent.name}/{folder.name}"
            name = defaults.run_name or folder_name
            # W&B would hand out a run that the user's script has open, and `close` would then end that run.
            own_run = {"reinit": "create_new", "id": uuid.uuid4().hex[:8]}
            self.run = self.wandb.init(
                **own_run if self.wandb.run else {},
                project=self.project or defaults.project or "labrig",
                entity=self.entity,
                group=defaults.run_group or folder_name,
                name=f"{name} from step {step}" if step else name,
                dir=os.environ.get("WANDB_DIR") or folder,
                config=yaml.safe_load((folder / "config.yaml").read_bytes()),
                save_code=False,  # W&B would upload git's diff as it is, with any secrets.
                settings=git_remote_settings(),
            )
        finally:
            sys.argv = command
        # W&B records what is printed, so secrets must be masked before its own wrapper of the streams.
        self.masking = mask_stdio()

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        """Log each value as `split/name`."""
        self.run.log({f"{split}/{name}": value for name, value in values.items()}, step=step)

    def write_picture(self, split: str, step: int, file: Path) -> None:
        """Log a saved PNG file as an image, or a saved `.txt` file as text."""
        content = file.read_text(encoding="utf-8") if file.suffix == ".txt" else self.wandb.Image(str(file))
        self.run.log({f"{split}/{file.stem}": content}, step=step)

    def fail(self) -> None:
        """End the W&B run as failed.

        This also sends the last step's row, which W&B holds back until a later step is logged.
        """
        self.run.finish(exit_code=1)

    def close(self) -> None:
        """End the W&B run."""
        with self.masking:
            self.run.finish()


def git_remote_settings() -> dict[str, str]:
    """Return W&B settings with the git remote's URL stripped of its login, or {} if it has no login.

    W&B removes a password itself, but keeps the user name, which may be a token.
    """
    try:
        command = ["git", "config", "--get", "remote.origin.url"]
        url = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    public_url = re.sub(r"(?<=://)[^/]*@", "", url)
    return {} if public_url == url else {"git_remote_url": public_url}
