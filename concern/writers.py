"""Places that a run's values go.

A writer needs only `write_scalars`. It may also have `open(folder, step)`, told the step that the run
starts from, `write_picture(split, step, file)`, `close()` and `fail()`. That is called when the run fails,
before `close()`; if the failure is another process's, it is called from a thread, and nothing follows it.
"""

import importlib.util
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from PIL import Image

from concern.config.slots import Objection


class TensorBoardWriter:
    """Writes each event at once: a kill loses SummaryWriter's queue, and its flush waits for the disk."""

    def open(self, folder: Path, step: int) -> None:
        from tensorboardX.proto import event_pb2
        from tensorboardX.record_writer import masked_crc32c

        self.event, self.checksum = event_pb2.Event, masked_crc32c
        (folder / "summaries").mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        self.file = (folder / "summaries" / name).open("wb")
        self.write(0, file_version="brain.Event:2")
        # This makes TensorBoard forget what an earlier attempt logged beyond the step.
        self.write(step + 1, session_log={"status": event_pb2.SessionLog.START})

    def write(self, step: int, **content: Any) -> None:
        """One TFRecord: the event's length and then its bytes, each followed by a checksum."""
        event = self.event(wall_time=time.time(), step=step, **content).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):
            self.file.write(part + struct.pack("<I", self.checksum(part)))
        self.file.flush()

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        curves = [{"tag": f"{split}/{name}", "simple_value": value} for name, value in values.items()]
        self.write(step, summary={"value": curves})

    def write_picture(self, split: str, step: int, file: Path) -> None:
        from tensorboardX import summary

        tag = f"{split}/{file.stem}"
        if file.suffix == ".txt":
            lines = file.read_text(encoding="utf-8").splitlines()
            # TensorBoard renders text as Markdown; indenting makes it a code block.
            self.write(step, summary=summary.text(tag, "\n".join(f"    {line}" for line in lines)))
            return
        with Image.open(file) as opened:
            width, height = opened.size
        image = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": file.read_bytes()}
        self.write(step, summary={"value": [{"tag": tag, "image": image}]})

    def close(self) -> None:
        self.file.close()


class MemoryWriter:
    """Keep every recorded row in `history`, a list of dicts with `step`, `split` and the values."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        self.history.append({"step": step, "split": split, **values})

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = state["history"]


class WandbWriter:
    """Send values, pictures and the configuration to Weights & Biases.

    Each start of a run is one W&B run, in a group named after the run folder: W&B cannot take back the steps
    that a killed attempt logged beyond its last checkpoint.

    Args:
        project: The W&B project.
        entity: The user or team that owns it.
    """

    def __init__(self, project: str = "labrig", entity: str | None = None) -> None:
        self.project = project
        self.entity = entity

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if getattr(importlib.util.find_spec("wandb"), "origin", None) is None:
            yield Objection(None, "wandb is not installed", "run `pip install wandb`")

    def open(self, folder: Path, step: int) -> None:
        self.wandb = importlib.import_module("wandb")
        group = f"{folder.parent.name}/{folder.name}"
        self.run = self.wandb.init(
            project=self.project,
            entity=self.entity,
            group=group,
            name=f"{group} from step {step}" if step else group,
            dir=folder,
            config=yaml.safe_load((folder / "config.yaml").read_bytes()),
        )

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        self.run.log({f"{split}/{name}": value for name, value in values.items()}, step=step)

    def write_picture(self, split: str, step: int, file: Path) -> None:
        content = file.read_text(encoding="utf-8") if file.suffix == ".txt" else self.wandb.Image(str(file))
        self.run.log({f"{split}/{file.stem}": content}, step=step)

    def fail(self) -> None:
        self.run.finish(exit_code=1)  # this also sends the last step's row, which waits for a later step

    def close(self) -> None:
        self.run.finish()
