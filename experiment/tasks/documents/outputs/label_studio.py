"""Pre-labels for Label Studio: tasks with predictions, their images, and the labelling config."""

import json
import os
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from concern.files import make_folder, write_text
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.images import save_image
from experiment.tasks.documents.outputs.writer import PageResult, Writer

# The names are those of Label Studio's own template for OCR, so the tasks suit a project made from that too.
CONFIG = """\
<View>
  <Image name="image" value="$ocr" zoom="true" zoomControl="true"/>
  <Labels name="label" toName="image">
    <Label value="Text" background="green"/>
  </Labels>
  <Rectangle name="bbox" toName="image"/>
  <Polygon name="poly" toName="image"/>
  <TextArea name="transcription" toName="image" perRegion="true" editable="true" maxSubmissions="1"
            displayMode="region-list"/>
</View>
"""
LIST_END = b"\n]\n"


class LabelStudioWriter(Writer):
    """Adds each page that is not yet in the folder, as an image and a Label Studio task with predictions.

    A later run writes a separate task file for its new images only, so that no image is imported twice.
    """

    def __init__(self, folder: Path) -> None:
        """Record which images the folder has already, and choose an unused name for the task file."""
        super().__init__(folder)
        self.images = folder / "images"
        self.earlier_stems = {image.stem for image in self.images.glob("*")}
        names = chain(["tasks.json"], (f"tasks_{number}.json" for number in count(2)))
        self.tasks = next(folder / name for name in names if not (folder / name).exists())

    def write(self, result: PageResult) -> None:
        make_folder(self.images, "--result-dir")
        if result.stem in self.earlier_stems or not (image := save_image(result, self.images)):
            self.skipped_pages.append(result.stem)
            return
        if not (config := self.folder / "config.xml").exists():
            write_text(config, CONFIG)
        # The path is relative to the parent of the results folder, so one server on any machine can show
        # several runs.
        place = (self.images / image).relative_to(self.folder.parent.parent).as_posix()
        prediction: dict[str, Any] = {"model_version": "labrig", "result": list(entries_of(result))}
        if scores := [entry["score"] for entry in prediction["result"]]:
            prediction["score"] = round(sum(scores) / len(scores), 4)
        url = f"/data/local-files/?d={quote(os.fsencode(place))}"
        append_task(self.tasks, {"data": {"ocr": url}, "predictions": [prediction]})


def entries_of(result: PageResult) -> Iterator[dict[str, Any]]:
    """Yield a page's Label Studio entries: each region's outline, label and any text, which share an id.

    Label Studio expects points as percentages of the image's width and height.
    """
    width, height = result.size
    for number, region in enumerate(result.regions, 1):
        common_keys = {
            "id": f"region_{number}",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": round(region.score if region.text_score is None else region.text_score, 4),
        }
        outline = {"points": (100.0 * region.points / result.size).tolist(), "closed": True}
        yield common_keys | {"from_name": "poly", "type": "polygon", "value": outline}
        yield common_keys | {"from_name": "label", "type": "labels", "value": outline | {"labels": ["Text"]}}
        if text := printable(region.text):
            yield common_keys | {
                "from_name": "transcription",
                "type": "textarea",
                "value": outline | {"text": [text]},
            }


def append_task(path: Path, task: dict[str, Any]) -> None:
    """Append a Label Studio task to the JSON list in a file, creating the file if necessary.

    The file is valid JSON after each call, so an interrupted run loses no tasks.
    """
    entry = json.dumps(task, ensure_ascii=False).encode() + LIST_END
    if not path.exists():
        path.write_bytes(b"[\n" + entry)
        return
    with path.open("r+b") as file:
        file.seek(-len(LIST_END), os.SEEK_END)
        file.write(b",\n" + entry)
