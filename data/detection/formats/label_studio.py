"""Label Studio's tasks, exported as JSON or as JSON-MIN. Lengths are in percent of the image's sides."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from concern.imaging.geometry import rotation, transform
from data.detection.formats.annotations import Named, as_text, size_in
from data.detection.formats.reading import Reading
from data.detection.formats.regions import IGNORED_TEXT, Region, Size, collect_problems, polygon_of, rectangle
from data.files.images import IMAGE_SUFFIXES

Record = dict[str, Any]

SIZE_KEYS = ("original_width", "original_height")
GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "points", "radiusX", "rle", "vertices")
LABEL_KEYS = ("labels", "rectanglelabels", "polygonlabels")
BOOKKEEPING = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
USE_FULL_JSON = "export as JSON, not JSON-MIN"


def read_label_studio(text: str, source: Path, reading: Reading) -> Iterator[Named]:
    """The regions are in fractions of the image's sides."""
    with collect_problems(reading.problems, source):
        tasks = json.loads(text)
        if not tasks or not all(isinstance(task, dict) for task in tasks):
            raise ValueError("expected a list of Label Studio's tasks")
        is_full = all(isinstance(task.get("data"), dict) for task in tasks)
        chosen = (chosen_results if is_full else chosen_summaries)(tasks, source, reading)
        if not chosen:
            raise ValueError("expected Label Studio's tasks, but none has an annotation; submit some there")
        for place, data, labels in chosen:
            with collect_problems(reading.problems, place):
                yield image_in(data), *(read_results if is_full else read_summary)(labels, place, reading)


def place_of(task: Record, index: int, source: Path) -> str:
    return f"{source}: task {task['id']}" if "id" in task else f"{source}: item {index}"


def chosen_results(tasks: list[Record], source: Path, reading: Reading) -> list[tuple[str, Record, Any]]:
    """Predictions count only in a file of nothing else. Among annotations, they are what nobody checked."""
    kind = next((key for key in ("annotations", "completions") if any(one.get(key) for one in tasks)), None)
    chosen = []
    for index, task in enumerate(tasks):
        place = place_of(task, index, source)
        attempts = [
            one
            for one in task.get(kind or "predictions") or []
            if isinstance(one, dict) and not (one.get("was_cancelled") or one.get("skipped"))
        ]
        if not attempts:
            reading.note("tasks that were skipped or have no annotation, and are left out", place)
            continue
        if not kind:
            reading.note("tasks whose predictions are read, as no task has an annotation", place)
        if len(attempts) > 1:
            reading.note("tasks labelled several times, whose ground truth or else newest is read", place)
        best = max(reversed(attempts), key=lambda one: (bool(one.get("ground_truth")), time_of(one)))
        chosen.append((place, task["data"], best.get("result") or []))
    return chosen


def chosen_summaries(tasks: list[Record], source: Path, reading: Reading) -> list[tuple[str, Record, Any]]:
    """JSON-MIN has a record for each annotation, and a bare one for a task that has none."""
    attempts: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for index, task in enumerate(tasks):
        place = place_of(task, index, source)
        if task.get("annotation_id") is None and not shape_lists(task):
            reading.note("tasks that have no annotation, and are left out", place)
        else:  # ids repeat in a file that joins several servers' exports
            attempts[place, *images_in(task).values()].append(task)
    chosen = []
    for (place, *_), records in attempts.items():
        if len(records) > 1:
            reading.note("tasks labelled several times, whose newest annotation is read", place)
        newest = max(records, key=time_of)
        chosen.append((place, newest, newest))
    return chosen


def time_of(annotation: Record) -> str:
    return as_text(annotation.get("updated_at") or annotation.get("created_at"))


def images_in(data: Record) -> dict[str, str]:
    paths = {key: path_in(value) for key, value in data.items() if isinstance(value, str)}
    return {key: path for key, path in paths.items() if is_image(path)}


def image_in(data: Record) -> str:
    """The path in the task's URL."""
    images = images_in(data)
    if len(set(images.values())) > 1:  # the keys of the tool's templates settle it
        images = {key: path for key, path in images.items() if key in ("image", "ocr")}
    if len(set(images.values())) != 1:
        raise ValueError("expected the path or URL of one image, best under the key `image`")
    return next(iter(images.values()))


def path_in(url: str) -> str:
    if "://" not in url and not url.startswith(("/data/", "/storage-data/")):
        return url
    parts = urlsplit(url)
    query = parse_qs(parts.query.replace("+", "%2B"))  # local files, and uploads kept in a cloud
    if paths := query.get("d") or query.get("filepath"):
        return paths[0]
    return url.partition("://")[2] if parts.scheme in ("s3", "gs") else unquote(parts.path)


def is_image(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES


def read_results(results: list[Record], place: str, reading: Reading) -> tuple[list[Region], Size]:
    """A region's outline, labels and text are results that share an id."""
    groups: dict[object, list[Record]] = defaultdict(list)
    for index, result in enumerate(results):
        if result.get("type") != "relation":
            groups[result.get("id") or index].append(result)
    regions, size = [], None
    for group in groups.values():
        shapes = [one | one["value"] for one in group if is_shape(one["value"])]
        if not shapes:
            if any("text" in one["value"] for one in group):
                reading.note("texts that belong to no region, and are left out", place)
            continue
        size = size_in(shapes[0], SIZE_KEYS)
        texts = {one.get("from_name", ""): one["value"]["text"] for one in group if "text" in one["value"]}
        key = reading.text_key(texts)
        if not key and len(texts) == 1 and not reading.text_field:
            (key,) = texts
        for name in () if key else texts:
            reading.note_unread(name, place)
        regions.append(region_of(shapes, texts.get(key)))
    return regions, size


def read_summary(task: Record, place: str, reading: Reading) -> tuple[list[Region], Size]:
    """JSON-MIN has a list for each control and no ids, so only their order ties a text to its region."""
    lists = shape_lists(task)
    groups: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for shapes in sorted(lists, key=len, reverse=True):
        copies: dict[str, int] = defaultdict(int)
        for shape in shapes:
            geometry = repr([shape.get(key) for key in GEOMETRY_KEYS])
            copies[geometry] += 1
            groups[geometry, copies[geometry]].append(shape)
    fields = {name: value for name, value in task.items() if is_text(value) and name not in BOOKKEEPING}
    texts: list[Any] = [None] * len(groups)
    if groups and (key := reading.text_key(fields)):
        texts = fields[key] if isinstance(fields[key], list) else [fields[key]]
        if len(texts) != len(groups) or max(map(len, lists)) != len(groups):
            raise ValueError(f"cannot tell which region each text of `{key}` is for; {USE_FULL_JSON}")
    elif groups:
        for name in fields:
            reading.note_unread(name, place)
    regions = [region_of(shapes, text) for shapes, text in zip(groups.values(), texts, strict=True)]
    return regions, size_in(lists[0][0], SIZE_KEYS) if lists else None


def shape_lists(task: Record) -> list[list[Record]]:
    lists = [value for value in task.values() if isinstance(value, list) and value]
    return [shapes for shapes in lists if all(is_shape(one) and "text" not in one for one in shapes)]


def is_shape(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in GEOMETRY_KEYS)


def is_text(value: Any) -> bool:
    """A text area's answers, which stay in their record where a region has several."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(one, str) or (is_shape(one) and "text" in one) for one in value)
    return isinstance(value, str) and not is_image(path_in(value))


def region_of(shapes: list[Record], answers: Any) -> Region:
    answers = answers["text"] if isinstance(answers, dict) else answers
    text = " ".join(map(as_text, answers)).strip() if isinstance(answers, list) else as_text(answers)
    ignored = any(IGNORED_TEXT in (shape.get(key) or ()) for shape in shapes for key in LABEL_KEYS)
    return Region(outline_of(shapes[0]), IGNORED_TEXT if ignored else text)


def outline_of(shape: Record) -> np.ndarray:
    if "points" in shape:
        return polygon_of(shape["points"]) / 100
    if "height" not in shape:
        raise ValueError(
            "key points, ellipses, vectors and brush strokes are not read; draw boxes or polygons"
        )
    x, y, width, height = (float(shape[key]) / 100 for key in ("x", "y", "width", "height"))
    box = rectangle(0, 0, width, height)
    if degrees := float(shape.get("rotation") or 0):  # clockwise about its first corner, in pixels
        if not (size := size_in(shape, SIZE_KEYS)):
            raise ValueError("a turned rectangle needs `original_width` and `original_height`")
        box = transform(box * size, rotation(degrees)) / size
    return polygon_of(np.add(box, (x, y)))
