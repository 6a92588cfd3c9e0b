"""Pre-labels for Label Studio: tasks with predictions, their images, and the labelling config."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from concern.files import append_bytes, make_folder, write_bytes, write_text
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.images import saving_image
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
        self.listed_urls = {url for file in folder.glob("tasks*.json") for url in urls_in(file)}
        names = chain(["tasks.json"], (f"tasks_{number}.json" for number in count(2)))
        self.tasks = next(folder / name for name in names if not (folder / name).exists())

    def write(self, result: PageResult) -> None:
        """Write the page's task and then its image, so that every image in the folder has its task."""
        if result.stem in self.earlier_stems:
            self.skipped_pages.append(result.stem)
            return
        with saving_image(result, make_folder(self.images, "--result-dir")) as image:
            if image:
                self.add_task(result, image)
            else:
                self.skipped_pages.append(result.stem)

    def add_task(self, result: PageResult, image: str) -> None:
        """Add the task for the image of this name, unless a command that was killed has added it already."""
        if not (config := self.folder / "config.xml").exists():
            write_text(config, CONFIG)
        # The path is relative to the parent of the results folder, so one server on any machine can show
        # several runs.
        place = (self.images / image).relative_to(self.folder.parent.parent).as_posix()
        prediction: dict[str, Any] = {"model_version": "labrig", "result": list(entries_of(result))}
        if scores := [entry["score"] for entry in prediction["result"]]:
            prediction["score"] = round(sum(scores) / len(scores), 4)
        url = f"/data/local-files/?d={quote(os.fsencode(place))}"
        if url not in self.listed_urls:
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
    if path.exists():
        append_bytes(path, b",\n" + entry, LIST_END)
    else:
        write_bytes(path, b"[\n" + entry)


def urls_in(path: Path) -> list[str]:
    """Return the images' URLs in a file that `append_task` wrote, which has a task on each line.

    A last task that a kill cut short is dropped from the file.
    """
    urls = []
    line = b""
    position = tasks_end = 0
    with path.open("rb") as lines:
        for line in lines:
            task = line.rstrip(b",\r\n")
            with suppress(ValueError, LookupError, TypeError):
                urls.append(str(json.loads(task)["data"]["ocr"]))
                tasks_end = position + len(task)
            position += len(line)
    if urls and line.strip() != b"]":
        content = path.read_bytes()
        try:
            json.loads(content)  # A person may have laid the file out in another way.
        except ValueError:
            write_bytes(path, content[:tasks_end] + LIST_END)
    return urls
