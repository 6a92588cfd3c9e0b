"""A writer for TensorBoard's event files."""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image


class TensorBoardWriter:
    """Write curves and pictures to a TensorBoard event file in the run's `summaries/` folder.

    Each event is written immediately. SummaryWriter is not used, since its queued events are lost if the
    process is killed, and its `flush` waits for the disk.
    """

    def open(self, folder: Path, step: int) -> None:
        """Start a new event file in the run folder, for a run that starts or resumes at `step`."""
        from tensorboardX.proto import event_pb2
        from tensorboardX.record_writer import masked_crc32c

        self.event_class = event_pb2.Event
        self.checksum = masked_crc32c
        (folder / "summaries").mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        self.file = (folder / "summaries" / name).open("wb")
        self.write_event(0, file_version="brain.Event:2")
        # This event makes TensorBoard discard whatever an interrupted run had logged after `step`.
        self.write_event(step + 1, session_log={"status": event_pb2.SessionLog.START})

    def write_event(self, step: int, **content: Any) -> None:
        """Append one event to the file as a TFRecord: its length and then its bytes, each with a checksum."""
        event = self.event_class(wall_time=time.time(), step=step, **content).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):
            self.file.write(part + struct.pack("<I", self.checksum(part)))
        self.file.flush()

    def write_scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        """Add a point to the curve `split/name` of each value."""
        curves = [{"tag": f"{split}/{name}", "simple_value": value} for name, value in values.items()]
        self.write_event(step, summary={"value": curves})

    def write_picture(self, split: str, step: int, file: Path) -> None:
        """Add a saved PNG file as an image, or a saved `.txt` file as text."""
        from tensorboardX import summary

        tag = f"{split}/{file.stem}"
        if file.suffix == ".txt":
            lines = file.read_text(encoding="utf-8").splitlines()
            # TensorBoard renders text as Markdown; indenting makes it a code block.
            self.write_event(step, summary=summary.text(tag, "\n".join(f"    {line}" for line in lines)))
            return
        with Image.open(file) as picture:
            width, height = picture.size
        image = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": file.read_bytes()}
        self.write_event(step, summary={"value": [{"tag": tag, "image": image}]})

    def close(self) -> None:
        self.file.close()
