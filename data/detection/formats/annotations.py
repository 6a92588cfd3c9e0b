"""Labels in JSON: COCO, MMOCR, docTR, JSON Lines and PaddleOCR for a dataset, and LabelMe for one image."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data.detection.formats.parts import joined
from data.detection.formats.regions import (
    IGNORED_TEXT,
    Region,
    Size,
    collect_problems,
    numbered_lines,
    polygon_of,
    rectangle,
    turned,
)

Named = tuple[str, list[Region], Size]  # an image's name, its regions and its stated size

TEXT_KEYS = ("text", "transcription", "utf8_string")
DOCTR_KEYS = {"polygons", "typed_words"}
PADDLE_IGNORED = ("*", IGNORED_TEXT)
PADDLE_START = re.compile(r"[\s,;]*+(?:[^{[]|[^\t\n\"]*\w\t\[)")  # a name may start with a bracket too
LABELME_OUTLINES = ("polygon", "oriented_rectangle", "rotation")  # the last is X-AnyLabeling's


def is_paddle(text: str) -> bool:
    """Its lines start with an image's name, where the other formats start with JSON."""
    return bool(PADDLE_START.match(text))


def read_annotations(text: str, source: Path, problems: list[str]) -> Iterator[Named]:
    """The format is known by its keys."""
    lines = numbered_lines(text)
    if is_paddle(text):
        yield from read_lines(lines, source, problems)
        return
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            yield from read_lines(lines, source, problems)
        else:
            problems.append(f"{source}: not valid JSON: {error}")
        return
    with collect_problems(problems, source):
        if "data_list" in document:
            for index, item in enumerate(document["data_list"]):
                with collect_problems(problems, f"{source}: data_list.{index}"):
                    found = [region for one in item["instances"] for region in regions_of(one)]
                    yield str(item["img_path"]), found, size_in(item)
        elif "images" in document:
            yield from read_coco(document, source, problems)
        elif "file_name" in document:
            yield from read_lines(lines, source, problems)
        elif any(isinstance(one, dict) and one.keys() & DOCTR_KEYS for one in document.values()):
            for name, labels in document.items():
                with collect_problems(problems, f"{source}: {name}"):
                    yield name, doctr_regions(labels), None  # docTR itself ignores `img_dimensions`
        else:
            raise ValueError(
                "expected COCO's `images`, MMOCR's `data_list`, docTR's `polygons`, Label Studio's list of "
                "tasks, JSON Lines or PaddleOCR's lines"
            )


def read_lines(lines: list[tuple[int, str]], source: Path, problems: list[str]) -> Iterator[Named]:
    for number, line in lines:
        with collect_problems(problems, f"{source}:{number}", line):
            if line.startswith("{"):
                record = json.loads(line)
                found = [region for one in record["annotations"] for region in regions_of(one, number)]
                yield str(record["file_name"]), found, size_in(record)
                continue
            name, tab, labels = line.partition("\t")
            if not tab:
                raise ValueError("expected an image's name, a tab and a JSON list")
            yield name.strip(), [paddle_region(one, number) for one in json.loads(labels)], None


def size_in(record: dict[str, Any], keys: tuple[str, str] = ("width", "height")) -> Size:
    width, height = (int(float(record.get(key) or 0)) for key in keys)
    return (width, height) if width and height else None


def as_text(value: Any) -> str:
    return "" if value is None else str(value).strip()


def is_set(record: dict[str, Any], key: str) -> bool:
    """A flag, also where a converter has written it as text."""
    text = str(record.get(key) or 0).strip().lower()
    if text not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise ValueError(f"`{key}` must be 0, 1, true or false, not {text!r:.30}")
    return text in ("1", "1.0", "true")


def paddle_region(label: dict[str, Any], line: int) -> Region:
    text = as_text(label["transcription"])
    ignored = text in PADDLE_IGNORED or is_set(label, "difficult")
    return Region(polygon_of(label["points"]), IGNORED_TEXT if ignored else text, line)


def doctr_regions(labels: dict[str, Any]) -> list[Region]:
    """Those of its OCR datasets have text. Those for detection have none, and may be listed by class."""
    if "typed_words" in labels:
        words = labels["typed_words"]
        return [Region(doctr_outline(word["geometry"][:4]), as_text(word["value"])) for word in words]
    classes = labels["polygons"] if isinstance(labels["polygons"], dict) else {"": labels["polygons"]}
    return [Region(doctr_outline(points), "") for polygons in classes.values() for points in polygons]


def doctr_outline(numbers: Any) -> np.ndarray:
    points = polygon_of(numbers)
    return rectangle(*points.ravel()) if len(points) == 2 else points


def read_coco(document: dict[str, Any], source: Path, problems: list[str]) -> Iterator[Named]:
    names: dict[str, tuple[str, Size]] = {}
    for index, image in enumerate(document["images"]):
        key, name = str(image["id"]), str(image["file_name"])
        if names.setdefault(key, (name, size_in(image)))[0] != name:
            problems.append(f"{source}: images.{index}: {names[key][0]} and {name} both have the id {key}")
    regions: dict[Any, list[Region]] = defaultdict(list)
    for index, annotation in enumerate(document["annotations"]):
        with collect_problems(problems, f"{source}: annotations.{index}"):
            if str(annotation["image_id"]) not in names:
                raise ValueError(f"no image has the id {annotation['image_id']!r}")
            regions[str(annotation["image_id"])] += regions_of(annotation)
    return ((name, regions[key], size) for key, (name, size) in names.items())


def regions_of(annotation: dict[str, Any], line: int = 0) -> list[Region]:
    """A COCO annotation or an MMOCR instance. One without an outline is its box."""
    ignored = is_set(annotation, "iscrowd") or is_set(annotation, "ignore")
    if ignored:
        text = IGNORED_TEXT
    else:
        text = next(filter(None, (as_text(annotation.get(key)) for key in TEXT_KEYS)), "")
    outlines = annotation.get("polygon") or annotation.get("segmentation")
    if isinstance(outlines, dict) and not ignored:
        raise ValueError("the segmentation is a run-length mask; export polygons instead")
    if not outlines or isinstance(outlines, dict):
        x, y, right, bottom = polygon_of(annotation["bbox"]).ravel()
        corner = (right, bottom) if "bbox_label" in annotation else (x + right, y + bottom)  # MMOCR; COCO
        degrees = float((annotation.get("attributes") or {}).get("rotation") or 0)  # CVAT's
        return [Region(turned(rectangle(x, y, *corner), degrees), text, line)]
    if "polygon" in annotation or all(np.size(one) <= 2 for one in outlines):  # numbers or points, not parts
        outlines = [outlines]
    parts = [polygon_of(outline) for outline in outlines]
    if len(parts) > 1 and text != IGNORED_TEXT:  # what lies between ignored parts still counts
        parts = [joined(parts)]
    return [Region(part, text, line) for part in parts]


def read_labelme(text: str, source: Path, problems: list[str]) -> tuple[list[Region], Size]:
    regions, size = [], None
    with collect_problems(problems, source):
        document = json.loads(text)
        size = size_in(document, ("imageWidth", "imageHeight"))
        for index, shape in enumerate(document["shapes"]):
            with collect_problems(problems, f"{source}: shapes.{index}"):
                points, kind = polygon_of(shape["points"]), shape.get("shape_type") or "polygon"
                if kind == "rectangle":
                    points = rectangle(*np.min(points, axis=0), *np.max(points, axis=0))
                elif kind not in LABELME_OUTLINES:
                    raise ValueError(f"a {kind} is not a region; draw a polygon or a rectangle")
                label = as_text(shape.get("label"))
                regions.append(Region(points, IGNORED_TEXT if is_set(shape, "difficult") else label))
    return regions, size
