"""Label Studio's exports: JSON, which is called full JSON here, and the shorter JSON-MIN.

Label Studio calls an image with its labels a task, and a widget of the labelling page a control. It gives
lengths in percent of the image's sides.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from concern.imaging.geometry import rotation, transform
from data.detection.formats.context import ReadContext
from data.detection.formats.fields import as_text, size_in
from data.detection.formats.regions import (
    IGNORED_TEXT,
    ImageEntry,
    LabelledRegion,
    StatedSize,
    collect_problems,
    polygon_of,
    rectangle,
)
from data.files.images import IMAGE_SUFFIXES

Record = dict[str, Any]

SIZE_KEYS = ("original_width", "original_height")
GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "points", "radiusX", "rle", "vertices")
LABEL_KEYS = ("labels", "rectanglelabels", "polygonlabels")
BOOKKEEPING_KEYS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
TEMPLATE_IMAGE_KEYS = ("image", "ocr")  # Label Studio's own templates show the image under these keys.


class ChosenAnnotation(NamedTuple):
    """The one annotation of a Label Studio task that is read."""

    place: str  # This names the file and the task, for messages.
    data: Record  # These fields of the task include the image's URL.
    labels: Any  # This is the list of results in full JSON, or the whole record in JSON-MIN.


def read_label_studio(text: str, source: Path, context: ReadContext) -> Iterator[ImageEntry]:
    """Yield each labelled image in a Label Studio export, with coordinates relative to the image size."""
    with collect_problems(context.problems, source):
        tasks = json.loads(text)
        if not tasks or not all(isinstance(task, dict) for task in tasks):
            raise ValueError("expected a list of Label Studio's tasks")
        if all(task.keys() >= {"file_name", "annotations"} for task in tasks):
            raise ValueError(
                "these are the records of JSON Lines in one list; write each on a line, with no list"
            )
        is_full_json = all(isinstance(task.get("data"), dict) for task in tasks)
        choose_annotations = choose_full_annotations if is_full_json else choose_min_annotations
        read_regions = read_full_regions if is_full_json else read_min_regions
        annotations = choose_annotations(tasks, source, context)
        if not annotations:
            raise ValueError("expected Label Studio's tasks, but none has an annotation; submit some there")
        for place, data, labels in annotations:
            with collect_problems(context.problems, place):
                yield ImageEntry(only_image_in(data), *read_regions(labels, place, context))


def place_of_task(task: Record, index: int, source: Path) -> str:
    """Return a Label Studio task's location for messages: its file, and its id or else its index."""
    return f"{source}: task {task['id']}" if "id" in task else f"{source}: item {index}"


def choose_full_annotations(
    tasks: list[Record], source: Path, context: ReadContext
) -> list[ChosenAnnotation]:
    """Return the annotation to read for each task (an image) of Label Studio's full JSON export.

    That is the annotation marked as ground truth, or else the newest. Tasks without an annotation are left
    out, with a warning. Model predictions are read only if the file has no annotations at all, since
    otherwise they are just the labels that nobody has checked.
    """
    list_key = "predictions"
    for key in ("annotations", "completions"):  # Early versions of Label Studio wrote the second name.
        if any(task.get(key) for task in tasks):
            list_key = key
            break
    chosen_annotations = []
    for index, task in enumerate(tasks):
        place = place_of_task(task, index, source)
        candidates = [annotation for annotation in task.get(list_key) or [] if is_submitted(annotation)]
        if not candidates:
            context.count_warning("tasks that were skipped or have no annotation, and are left out", place)
            continue
        if list_key == "predictions":
            context.count_warning("tasks whose predictions are read, as no task has an annotation", place)
        if len(candidates) > 1:
            subject = "tasks labelled several times, whose ground truth or else newest is read"
            context.count_warning(subject, place)
        # The list is reversed so that the last of several equal annotations wins.
        best = max(
            reversed(candidates),
            key=lambda annotation: (bool(annotation.get("ground_truth")), last_change_of(annotation)),
        )
        chosen_annotations.append(ChosenAnnotation(place, task["data"], best.get("result") or []))
    return chosen_annotations


def is_submitted(annotation: Any) -> bool:
    """Return whether this is a Label Studio annotation that its author neither cancelled nor skipped."""
    return isinstance(annotation, dict) and not (annotation.get("was_cancelled") or annotation.get("skipped"))


def choose_min_annotations(
    records: list[Record], source: Path, context: ReadContext
) -> list[ChosenAnnotation]:
    """Return the newest annotation of each task (an image) in Label Studio's JSON-MIN export.

    JSON-MIN has a record for each annotation. A task without annotations has one record without labels, which
    is left out with a warning.
    """
    records_by_task: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for index, record in enumerate(records):
        place = place_of_task(record, index, source)
        if record.get("annotation_id") is None and not shape_lists_in(record):
            context.count_warning("tasks that have no annotation, and are left out", place)
        else:
            # The images are part of the key, since ids repeat in a file that joins several servers' exports.
            records_by_task[place, *images_in(record).values()].append(record)
    chosen_annotations = []
    for (place, *_), task_records in records_by_task.items():
        if len(task_records) > 1:
            context.count_warning("tasks labelled several times, whose newest annotation is read", place)
        newest = max(task_records, key=last_change_of)
        chosen_annotations.append(ChosenAnnotation(place, newest, newest))
    return chosen_annotations


def last_change_of(annotation: Record) -> str:
    """Return when an annotation was last changed, as a sortable ISO timestamp, or "" if it is unknown."""
    return as_text(annotation.get("updated_at") or annotation.get("created_at"))


def images_in(data: Record) -> dict[str, str]:
    """Return {field name: image path} for the fields of a Label Studio task that refer to images."""
    paths = {key: path_in_url(value) for key, value in data.items() if isinstance(value, str)}
    return {key: path for key, path in paths.items() if has_image_suffix(path)}


def only_image_in(data: Record) -> str:
    """Return the path of the image that a Label Studio task shows, or raise a ValueError if that is unclear.

    If the task has several images, the one under `image` or `ocr` is used, as in Label Studio's templates.
    """
    images = images_in(data)
    paths = set(images.values())
    if len(paths) > 1:
        paths = {path for key, path in images.items() if key in TEMPLATE_IMAGE_KEYS}
    if len(paths) != 1:
        raise ValueError("expected the path or URL of one image, best under the key `image`")
    return paths.pop()


def path_in_url(url: str) -> str:
    """Return the file path inside one of Label Studio's image URLs. A plain path is returned as it is."""
    if "://" not in url and not url.startswith(("/data/", "/storage-data/")):
        return url
    parts = urlsplit(url)
    # The query holds the path for local files (`d`) and for uploads that are kept in a cloud (`filepath`).
    query = parse_qs(parts.query.replace("+", "%2B"))
    if paths := query.get("d") or query.get("filepath"):
        return paths[0]
    if parts.scheme in ("s3", "gs"):
        return url.partition("://")[2]  # These paths are not percent-encoded.
    return unquote(parts.path)


def has_image_suffix(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES


def read_full_regions(
    results: list[Record], place: str, context: ReadContext
) -> tuple[list[LabelledRegion], StatedSize]:
    """Return the regions in a Label Studio annotation's `result` list, and the stated image size.

    A region's outline, its labels and its text are separate results with the same id. `place` names the file
    and the task in warnings.
    """
    results_by_id: dict[object, list[Record]] = defaultdict(list)
    for index, result in enumerate(results):
        if result.get("type") != "relation":
            results_by_id[result.get("id") or index].append(result)
    regions = []
    size = None
    for region_results in results_by_id.values():
        shapes = [result | result["value"] for result in region_results if is_shape(result["value"])]
        texts_by_control = {
            result.get("from_name", ""): result["value"]["text"]
            for result in region_results
            if "text" in result["value"]
        }
        if shapes:
            if context.text_field:
                texts_by_control = other_texts_in(shapes) | texts_by_control
            size = size_in(shapes[0], SIZE_KEYS)
            regions.append(make_region(shapes, choose_text(texts_by_control, place, context)))
        elif texts_by_control:
            context.count_warning("texts that belong to no region, and are left out", place)
    return regions, size


def other_texts_in(shapes: list[Record]) -> dict[str, Any]:
    """Return the texts of a region that only `text_field` can choose: its note `meta`, and its classes."""
    texts = {}
    for shape in shapes:
        if note := (shape.get("meta") or {}).get("text"):
            texts["meta"] = note
        for key in LABEL_KEYS:
            if shape.get(key):
                texts[shape.get("from_name", key)] = shape[key]
    return texts


def choose_text(texts_by_control: dict[str, Any], place: str, context: ReadContext) -> Any:
    """Return a region's text from Label Studio's text areas, or None if none of them qualifies.

    `texts_by_control` maps each text area's name to what was typed into it. The area that `text_field` names
    is used. By default it is an area with a usual name, such as `transcription`, or else the only area.
    """
    if control := context.find_text_field(texts_by_control):
        return texts_by_control[control]
    if len(texts_by_control) == 1 and not context.text_field:
        (control,) = texts_by_control
        context.defaults.record("text_field", control)
        return texts_by_control[control]
    for control in texts_by_control:
        context.count_unread_field(control, place)
    return None


def read_min_regions(
    record: Record, place: str, context: ReadContext
) -> tuple[list[LabelledRegion], StatedSize]:
    """Return the regions in a record of Label Studio's JSON-MIN export, and the stated image size.

    JSON-MIN has a list for each labelling widget, and no ids. So shapes with the same geometry in different
    lists are treated as one region, and texts are matched to regions by their order alone. Raise a ValueError
    if that order is ambiguous.
    """
    shape_lists = shape_lists_in(record)
    if not shape_lists:
        return [], None
    # Two regions may have the same geometry, so the key also counts the repeats within a list.
    shapes_by_region: dict[tuple[str, int], list[Record]] = defaultdict(list)
    for shapes in sorted(shape_lists, key=len, reverse=True):
        repeats: Counter[str] = Counter()
        for shape in shapes:
            geometry = repr([shape.get(key) for key in GEOMETRY_KEYS])
            repeats[geometry] += 1
            shapes_by_region[geometry, repeats[geometry]].append(shape)
    region_count = len(shapes_by_region)
    text_fields = {
        name: value for name, value in record.items() if is_typed_text(value) and name not in BOOKKEEPING_KEYS
    }
    if text_field := context.find_text_field(text_fields):
        value = text_fields[text_field]
        texts = value if isinstance(value, list) else [value]
        if len(texts) != region_count or max(map(len, shape_lists)) != region_count:
            raise ValueError(
                f"cannot tell which region each text of `{text_field}` is for; export as JSON, not JSON-MIN"
            )
    else:
        texts = [None] * region_count
        for name in text_fields:
            context.count_unread_field(name, place)
    regions = [make_region(*pair) for pair in zip(shapes_by_region.values(), texts, strict=True)]
    return regions, size_in(shape_lists[0][0], SIZE_KEYS)


def shape_lists_in(record: Record) -> list[list[Record]]:
    """Return the lists of drawn shapes in a JSON-MIN record, one per labelling widget except text areas."""
    lists = [value for value in record.values() if isinstance(value, list) and value]
    return [items for items in lists if all(is_shape(item) and "text" not in item for item in items)]


def is_shape(value: Any) -> bool:
    """Return whether a value in Label Studio's JSON is a drawn shape, such as a box or a polygon."""
    return isinstance(value, dict) and any(key in value for key in GEOMETRY_KEYS)


def is_typed_text(value: Any) -> bool:
    """Return whether a field of a JSON-MIN record may hold what was typed into a text area.

    Such a field is either a string that is not an image path, or a list with an item for each region. An item
    is a string, or the region's whole shape if several texts were typed for it.
    """
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(item, str) or (is_shape(item) and "text" in item) for item in value
        )
    return isinstance(value, str) and not has_image_suffix(path_in_url(value))


def make_region(shapes: list[Record], typed_text: Any) -> LabelledRegion:
    """Build one region from its Label Studio shapes, one per labelling widget, and from its text.

    `typed_text` is None, a string, a list of strings to join, or a shape that has such a list under `text`.
    The region is ignored if any of its shapes has the label ###.
    """
    if isinstance(typed_text, dict):
        typed_text = typed_text["text"]
    if any(IGNORED_TEXT in (shape.get(key) or ()) for shape in shapes for key in LABEL_KEYS):
        text = IGNORED_TEXT
    elif isinstance(typed_text, list):
        text = " ".join(map(as_text, typed_text)).strip()
    else:
        text = as_text(typed_text)
    return LabelledRegion(label_studio_outline(shapes[0]), text)


def label_studio_outline(shape: Record) -> np.ndarray:
    """Return a Label Studio polygon or rectangle in fractions of the image, or raise a ValueError."""
    if "points" in shape:
        return polygon_of(shape["points"]) / 100
    if "height" not in shape:
        raise ValueError(
            "key points, ellipses, vectors and brush strokes are not read; draw boxes or polygons"
        )
    x, y, width, height = (float(shape[key]) / 100 for key in ("x", "y", "width", "height"))
    box = rectangle(0, 0, width, height)
    if degrees := float(shape.get("rotation") or 0):
        # The rectangle rotates clockwise about its first corner. The rotation is done in pixels, because
        # relative coordinates would skew it.
        size = size_in(shape, SIZE_KEYS)
        if not size:
            raise ValueError("a turned rectangle needs `original_width` and `original_height`")
        box = transform(box * size, rotation(degrees)) / size
    return polygon_of(np.add(box, (x, y)))
