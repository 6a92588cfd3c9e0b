"""TensorBoard's event files."""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image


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
