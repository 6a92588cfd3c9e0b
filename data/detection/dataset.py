"""Images on disk, each with a file of polygon labels."""

import codecs
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field

from concern.errors import InputError, raise_together
from concern.roles import Process, Sample
from concern.slots import Objection
from data.dataset import ProcessedDataset
from data.detection.rows import Region, read_labels, read_lines
from data.detection.sample import IGNORED_TEXT, collate
from data.images import IMAGE_SUFFIXES, read_image, visible_files

log = logging.getLogger("labrig")

LABEL_NAMES = ("{name}.txt", "gt_{stem}.txt", "{stem}.txt", "{stem}.csv")


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such text encoding") from None
    return name


class ImageDataset(ProcessedDataset):
    """Images with one label file each, whose rows are `x1,y1,…,xn,yn,text`; the text `###` means ignore.

    Give `image_dir`, or `data_dir` and `data_list` for DB's layout. The label file of `a.jpg` is
    `a.jpg.txt`, `gt_a.txt`, `a.txt` or `a.csv`.

    Args:
        data_dir: Folders that hold `train_images/` and `train_gts/`, or the same for `test`.
        data_list: For each of those folders, a file that names one image a line.
        processes: What each sample passes through, in order.
        image_dir: A folder whose images are all used.
        label_dir: The folder of their label files; by default `image_dir`.
        split: Which folders of `data_dir` to read; by default the ones that the list's name says.
        points: The number of points in every row, or `any`; by default judged from the files.
        encoding: The encoding of the label and list files.
        cache: Keep decoded images in memory, in each worker.
    """

    collate = staticmethod(collate)

    def __init__(
        self,
        data_dir: Path | Sequence[Path] = (),
        data_list: Path | Sequence[Path] = (),
        processes: Sequence[Process] = (),
        *,
        image_dir: Path | None = None,
        label_dir: Path | None = None,
        split: str | None = None,
        points: Annotated[int, Field(ge=3)] | Literal["any"] | None = None,
        encoding: Annotated[str, AfterValidator(known_encoding)] = "utf-8",
        cache: bool = False,
    ) -> None:
        super().__init__(processes)
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        pairs = pair_folder(image_dir, label_dir or image_dir) if image_dir else []
        for folder, listing in zip(as_list(data_dir), as_list(data_list), strict=True):
            pairs += pair_listing(folder, listing, split, encoding)
        self.images = [str(image) for image, _ in pairs]
        self.labels = [pack(rows) for rows in read_labels([label for _, label in pairs], points, encoding)]
        self.decoded: dict[int, np.ndarray] | None = {} if cache else None
        texts = {text for _, _, joined in self.labels for text in joined.split("\n")[:-1]}
        if texts == {IGNORED_TEXT}:
            raise InputError(f"every label's text is {IGNORED_TEXT}, which means ignore; give the real text")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        folders, lists = (as_list(arguments.get(key, ())) for key in ("data_dir", "data_list"))
        if len(folders) != len(lists):
            key = "data_list" if lists else "data_dir"
            problem = f"`data_dir` has {len(folders)} entries and `data_list` has {len(lists)}"
            yield Objection(key, problem, "give one list for each folder")
        elif not folders and not arguments.get("image_dir"):
            yield Objection(None, "no images are named", "give `image_dir`, or `data_dir` and `data_list`")
        elif arguments.get("label_dir") and not arguments.get("image_dir"):
            yield Objection("label_dir", "`label_dir` goes with `image_dir`", "remove it, or add that")

    def __len__(self) -> int:
        return len(self.images)

    def load(self, index: int) -> Sample:
        points, ends, texts = self.labels[index]
        polygons = np.split(points.astype(np.float64), ends)
        lines = [{"poly": poly, "text": text} for poly, text in zip(polygons, texts.split("\n"), strict=True)]
        filename = self.images[index]
        return {"image": self.image(index), "filename": filename, "data_id": filename, "lines": lines[:-1]}

    def image(self, index: int) -> np.ndarray:
        if self.decoded is None:
            return read_image(Path(self.images[index]))
        if index not in self.decoded:
            self.decoded[index] = read_image(Path(self.images[index]))
        return self.decoded[index].copy()  # a process may draw on it


def as_list(paths: Path | Sequence[Path]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]


def pack(regions: list[Region]) -> tuple[np.ndarray, np.ndarray, str]:
    """Three objects for an image, however many its labels: forked workers copy each object they touch."""
    points = np.concatenate([np.empty((0, 2)), *(region.polygon for region in regions)])
    ends = np.cumsum([len(region.polygon) for region in regions], dtype=np.int32)
    return points.astype(np.float32), ends, "".join(region.text + "\n" for region in regions)


def pair_folder(image_dir: Path, label_dir: Path) -> list[tuple[Path, Path]]:
    images = [file for file in visible_files(image_dir) if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{image_dir.absolute()} holds no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
    pairs = pair(images, label_dir)
    labels = {file for file in visible_files(label_dir) if file.suffix.lower() in (".txt", ".csv")}
    if spare := labels - {label for _, label in pairs}:
        log.warning(f"{len(spare)} label files belong to no image in {image_dir}, such as {min(spare)}")
    return pairs


def pair_listing(folder: Path, listing: Path, split: str | None, encoding: str) -> list[tuple[Path, Path]]:
    split = split or ("train" if "train" in listing.name.lower() else "test")
    names = [name.replace("\\", "/") for _, name in read_lines(listing, encoding)]
    if not names:
        raise InputError(f"{listing.absolute()} names no images")
    return pair([folder / f"{split}_images" / name for name in names], folder / f"{split}_gts")


def pair(images: list[Path], label_dir: Path) -> list[tuple[Path, Path]]:
    """Find each image's label file, whatever its letter case; report all that are missing together."""
    files = visible_files(label_dir)
    labels = {file.name.lower(): file for file in files} | {file.name: file for file in files}
    pairs, problems = [], []
    for image in images:
        names = [pattern.format(name=image.name, stem=image.stem) for pattern in LABEL_NAMES]
        label = next((labels[name] for name in [*names, *map(str.lower, names)] if name in labels), None)
        if not image.is_file():
            problems.append(f"there is no image {image.absolute()}")
        elif label is None:
            problems.append(f"{image.name} has no label file in {label_dir}: tried {', '.join(names)}")
        else:
            pairs.append((image, label))
    raise_together("some of the dataset's files are missing:", problems)
    return pairs
