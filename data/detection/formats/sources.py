"""Finding a dataset's images and reading their labels, in whichever format they are."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from pathlib import Path

from concern.errors import LISTED_PROBLEMS, InputError
from data.detection.formats.annotations import is_paddle, read_annotations, read_labelme
from data.detection.formats.cvat import read_cvat
from data.detection.formats.label_studio import read_label_studio
from data.detection.formats.layout import read_alto, read_page
from data.detection.formats.places import Places, usual_label_dir
from data.detection.formats.ppocrlabel import unlisted
from data.detection.formats.reading import Reading
from data.detection.formats.regions import (
    LARGEST_ANNOTATIONS,
    LARGEST_FILE,
    LabelledImage,
    collect_problems,
    numbered_lines,
    read_text,
)
from data.detection.formats.rows import Points, holds_polygons, is_yolo, may_be_text, read_rows, read_td500
from data.detection.formats.voc import read_voc
from data.detection.formats.xml_tree import place_of, problems_at, read_xml
from data.detection.formats.yolo import read_yolo
from data.files.images import images_in, visible_files

log = logging.getLogger("labrig")

LABEL_NAMES = (
    "{name}.txt",
    "gt_{stem}.txt",
    "poly_gt_{stem}.txt",
    "{stem}.txt",
    "{stem}.csv",
    "{stem}.gt",
    "{stem}.json",
)
XML_NAMES = ("{name}.xml", "{stem}.xml")
LABEL_SUFFIXES = (".txt", ".csv", ".gt", ".json", ".xml")
XML_READERS = {"annotation": read_voc, "PcGts": read_page, "alto": read_alto}  # by the root's tag
LARGEST_LABELME = 2**28  # it may embed its image


@dataclass
class Sources:
    """Each method yields what it can, and leaves the rest in `problems`."""

    encoding: str
    points: Points
    reading: Reading = field(default_factory=Reading)
    missing: list[str] = field(default_factory=list)  # images, which a dataset may be allowed to skip

    @property
    def problems(self) -> list[str]:
        return self.reading.problems

    def folder(self, image_dir: Path, label_dir: Path | None = None) -> Iterator[LabelledImage]:
        images, label_dir = images_in(image_dir), label_dir or usual_label_dir(image_dir, LABEL_SUFFIXES)
        pairs, bare = pair(images, label_dir)
        labels = {file for file in visible_files(label_dir) if file.suffix.lower() in LABEL_SUFFIXES}
        if not pairs and (saved := [file for file in labels if file.name.lower() == "label.txt"]):
            return self.ppocrlabel(min(saved), image_dir, images)
        if spare := labels - {label for _, label in pairs} - {label_dir / "classes.txt"}:
            reason = "no image has their name, or it has another label file"
            log.warning(f"label files not read, since {reason}: {len(spare)}, such as {min(spare)}")
        if bare and any(map(is_yolo, self.row_texts(pairs))):
            for image in bare:
                self.reading.note("images without a label file, which in YOLO's format have no text", image)
            return chain(self.read(pairs), (LabelledImage(image, label_dir, []) for image in bare))
        self.refuse(bare, label_dir)
        return self.read(pairs)

    def ppocrlabel(self, file: Path, image_dir: Path, images: list[Path]) -> Iterator[LabelledImage]:
        found = list(self.annotations(file, image_dir)) if file.stat().st_size else []
        listed = {item.image for item in found}
        found += unlisted([one for one in images if one not in listed], file, self.encoding, self.reading)
        if not found:
            self.problems.append(f"{file} names no images; check some in PPOCRLabel, and export the labels")
        yield from found

    def listing(self, folder: Path, listing: Path, split: str | None) -> Iterator[LabelledImage]:
        """DB's layout: a list of names, with `<split>_images/` and `<split>_gts/` in `folder`."""
        if not split:
            split = "train" if "train" in listing.name.lower() else "test"
        lines = numbered_lines(read_text(listing, self.encoding, LARGEST_ANNOTATIONS))
        if not lines:
            raise InputError(f"{listing.absolute()} names no images")
        images = [folder / f"{split}_images" / name.replace("\\", "/") for _, name in lines]
        pairs, bare = pair(images, folder / f"{split}_gts")
        self.refuse(bare, folder / f"{split}_gts")
        return self.read(pairs)

    def annotations(self, file: Path, image_dir: Path) -> Iterator[LabelledImage]:
        entries: Counter[Path] = Counter()
        read = self.cvat if file.suffix.lower() == ".xml" else self.json_or_lines
        for item in read(file, Places(image_dir, file)):
            entries[item.image] += 1
            yield item
        if repeated := [image for image, count in entries.items() if count > 1]:
            log.warning(
                f"images with several entries in {file}, each of which is a sample with only its own labels: "
                f"{len(repeated)}, such as {repeated[0]}"
            )

    def cvat(self, file: Path, places: Places) -> Iterator[LabelledImage]:
        root = read_xml(file, self.encoding)
        if root.tag != "annotations":
            fix = "files for one image each are found through `image_dir` and `label_dir`"
            raise InputError(f"{place_of(root)}: expected CVAT's <annotations>, not <{root.tag}>; {fix}")
        for (name, regions, size), subset in read_cvat(root, self.reading):
            yield LabelledImage(places.of_export(name, subset), file, regions, size, "CVAT")

    def json_or_lines(self, file: Path, places: Places) -> Iterator[LabelledImage]:
        text = read_text(file, self.encoding, LARGEST_ANNOTATIONS)
        if is_paddle(text):
            for name, regions, size in read_annotations(text, file, self.problems):
                yield LabelledImage(places.of_paddle(name), file, regions, size, "PaddleOCR")
        elif re.match(r"\s*\[", text):
            yield from self.label_studio(text, file, places)
        else:
            for name, regions, size in read_annotations(text, file, self.problems):
                yield LabelledImage(places.of_export(name), file, regions, size)

    def label_studio(self, text: str, file: Path, places: Places) -> Iterator[LabelledImage]:
        names: dict[Path, str] = {}
        for name, regions, size in read_label_studio(text, file, self.reading):
            with collect_problems(self.problems, file):
                image = places.of_label_studio(name)
                if names.setdefault(image, name) != name:
                    fix = "give `image_dir` the images under the names and folders that they have here"
                    raise ValueError(f"{names[image]} and {name} would both be {image}; {fix}")
                yield LabelledImage(image, file, regions, size, relative=True)

    def refuse(self, images: list[Path], label_dir: Path) -> None:
        """These have no label file."""
        for image in images:
            if image.is_file():
                tried = ", ".join(names_for(image, LABEL_NAMES + XML_NAMES))
                self.problems.append(
                    f"{image.name} has no label file in {label_dir}: tried {tried}. "
                    "Add an empty one if it has no text, or give one file of all labels as `annotations`"
                )
            else:
                self.missing.append(f"there is no image {image.absolute()}")

    def read(self, pairs: list[tuple[Path, Path]]) -> Iterator[LabelledImage]:
        polygons = self.points in (None, 4) and holds_polygons(filterfalse(is_yolo, self.row_texts(pairs)))
        if polygons and self.points:
            log.warning(
                f"many rows like those of {pairs[0][1]} seem to be polygons, which `points: 4` cuts short"
            )
        for image, file in pairs:
            item = LabelledImage(image, file, [])
            with collect_problems(self.problems, file):
                item = self.labels_of(image, file, polygons)
            yield item

    def labels_of(self, image: Path, file: Path, polygons: bool) -> LabelledImage:
        kind = file.suffix.lower()
        if kind == ".xml":
            return self.xml_labels_of(image, file)
        text = read_text(file, self.encoding, LARGEST_LABELME if kind == ".json" else LARGEST_FILE)
        if kind == ".json":
            return LabelledImage(image, file, *read_labelme(text, file, self.problems), "LabelMe")
        if kind == ".gt":
            return LabelledImage(image, file, read_td500(text, file, self.problems), tool="TD500")
        if is_yolo(text):
            return LabelledImage(image, file, read_yolo(text, file, self.problems), relative=True)
        regions = read_rows(text, file, self.points, polygons, self.problems)
        for region in filter(may_be_text, regions if self.points is None else ()):
            what = "rows read as five points, which with `points: 4` end in a text such as 12,50"
            self.reading.note(what, f"{file}:{region.line}")
        return LabelledImage(image, file, regions)

    def xml_labels_of(self, image: Path, file: Path) -> LabelledImage:
        root = read_xml(file, self.encoding)
        with problems_at(root, self.problems):
            if root.tag not in XML_READERS:
                raise ValueError("expected Pascal VOC, PAGE or ALTO; give CVAT's file as `annotations`")
            return XML_READERS[root.tag](root, image, file, self.reading)
        return LabelledImage(image, file, [])

    def row_texts(self, pairs: list[tuple[Path, Path]]) -> Iterator[str]:
        for _, file in pairs:
            with suppress(InputError):  # `read` opens the file again, and reports it then
                if file.suffix.lower() in (".txt", ".csv"):
                    yield read_text(file, self.encoding)


def pair(images: list[Path], label_dir: Path) -> tuple[list[tuple[Path, Path]], list[Path]]:
    """Each image with its label file, whatever its letter case, and the images that have none."""
    files = visible_files(label_dir)
    labels = {file.name.lower(): file for file in files} | {file.name: file for file in files}
    pairs, bare = [], []
    for image in images:
        kinds = (names_for(image, patterns) for patterns in (LABEL_NAMES, XML_NAMES))
        names = (name for exact in kinds for name in [*exact, *map(str.lower, exact)])
        if label := next((labels[name] for name in names if name in labels), None):
            pairs.append((image, label))
        else:
            bare.append(image)
    warn_of_shared_labels(pairs)
    return pairs, bare


def names_for(image: Path, patterns: tuple[str, ...]) -> list[str]:
    return [pattern.format(name=image.name, stem=image.stem) for pattern in patterns]


def warn_of_shared_labels(pairs: list[tuple[Path, Path]]) -> None:
    takers: dict[Path, set[Path]] = defaultdict(set)
    for image, label in pairs:
        takers[label].add(image)
    shared = [
        f"{' and '.join(map(str, sorted(images)))} {'both' if len(images) == 2 else 'all'} take {label}"
        for label, images in takers.items()
        if len(images) > 1
    ]
    if shared:
        heading = f"label files that several images take: {len(shared)}; rename the images, or remove copies"
        log.warning("\n  ".join([heading, *shared[:LISTED_PROBLEMS]]))
