"""Finding a dataset's images and reading their labels, in whichever format they are."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from concern.errors import LISTED_PROBLEMS, InputError
from data.detection.formats.annotations import is_paddle, read_annotations, read_labelme
from data.detection.formats.regions import (
    LARGEST_ANNOTATIONS,
    LabelledImage,
    Region,
    Tool,
    collect_problems,
    numbered_lines,
    read_text,
)
from data.detection.formats.rows import Points, holds_polygons, read_rows, read_td500
from data.images import images_in, visible_files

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
LABEL_SUFFIXES = (".txt", ".csv", ".gt", ".json")
TOOLS: dict[str, Tool] = {".json": "LabelMe", ".gt": "TD500"}
LARGEST_LABELME = 2**28  # it may embed its image


@dataclass
class Sources:
    """Each method yields what it can, and leaves the rest in `problems`."""

    encoding: str
    points: Points
    problems: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # images, which a dataset may be allowed to skip

    def folder(self, image_dir: Path, label_dir: Path) -> Iterator[LabelledImage]:
        pairs = self.pair(images_in(image_dir), label_dir)
        labels = {file for file in visible_files(label_dir) if file.suffix.lower() in LABEL_SUFFIXES}
        if spare := labels - {label for _, label in pairs}:
            reason = "no image has their name, or it has another label file"
            log.warning(f"label files not read, since {reason}: {len(spare)}, such as {min(spare)}")
        return self.read(pairs)

    def listing(self, folder: Path, listing: Path, split: str | None) -> Iterator[LabelledImage]:
        """DB's layout: a list of names, with `<split>_images/` and `<split>_gts/` in `folder`."""
        if not split:
            split = "train" if "train" in listing.name.lower() else "test"
        lines = numbered_lines(read_text(listing, self.encoding, LARGEST_ANNOTATIONS))
        if not lines:
            raise InputError(f"{listing.absolute()} names no images")
        images = [folder / f"{split}_images" / name.replace("\\", "/") for _, name in lines]
        return self.read(self.pair(images, folder / f"{split}_gts"))

    def annotations(self, file: Path, image_dir: Path) -> Iterator[LabelledImage]:
        text = read_text(file, self.encoding, LARGEST_ANNOTATIONS)
        tool: Tool = "PaddleOCR" if is_paddle(text) else None
        entries: Counter[Path] = Counter()
        for name, regions, size in read_annotations(text, file, self.problems):
            image = image_dir / name.replace("\\", "/")
            entries[image] += 1
            yield LabelledImage(image, file, regions, size, tool)
        if repeated := [image for image, count in entries.items() if count > 1]:
            log.warning(
                f"images with several entries in {file}, each of which is a sample with only its own labels: "
                f"{len(repeated)}, such as {repeated[0]}"
            )

    def pair(self, images: list[Path], label_dir: Path) -> list[tuple[Path, Path]]:
        """Find each image's label file, whatever its letter case."""
        files = visible_files(label_dir)
        labels = {file.name.lower(): file for file in files} | {file.name: file for file in files}
        pairs = []
        for image in images:
            names = [pattern.format(name=image.name, stem=image.stem) for pattern in LABEL_NAMES]
            if label := next(
                (labels[name] for name in [*names, *map(str.lower, names)] if name in labels), None
            ):
                pairs.append((image, label))
            elif image.is_file():
                self.problems.append(
                    f"{image.name} has no label file in {label_dir}: tried {', '.join(names)}. "
                    "Add an empty one if it has no text, or give one file of all labels as `annotations`"
                )
            else:
                self.missing.append(f"there is no image {image.absolute()}")
        warn_of_shared_labels(pairs)
        return pairs

    def read(self, pairs: list[tuple[Path, Path]]) -> Iterator[LabelledImage]:
        polygons = self.points in (None, 4) and holds_polygons(self.row_texts(pairs))
        if polygons and self.points:
            log.warning(
                f"many rows like those of {pairs[0][1]} seem to be polygons, which `points: 4` cuts short"
            )
        for image, file in pairs:
            kind, size = file.suffix.lower(), None
            regions: list[Region] = []
            with collect_problems(self.problems, file):
                if kind == ".json":
                    regions, size = read_labelme(
                        read_text(file, self.encoding, LARGEST_LABELME), file, self.problems
                    )
                elif kind == ".gt":
                    regions = read_td500(read_text(file, self.encoding), file, self.problems)
                else:
                    regions = read_rows(
                        read_text(file, self.encoding), file, self.points, polygons, self.problems
                    )
            yield LabelledImage(image, file, regions, size, TOOLS.get(kind))

    def row_texts(self, pairs: list[tuple[Path, Path]]) -> Iterator[str]:
        for _, file in pairs:
            with suppress(InputError):  # `read` opens the file again, and reports it then
                if file.suffix.lower() in (".txt", ".csv"):
                    yield read_text(file, self.encoding)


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
