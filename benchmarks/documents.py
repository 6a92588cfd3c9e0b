"""Measure a detector's score on receipts that are laid out in other ways, its cost, and a long PDF's memory.

`python -m benchmarks.documents MODEL [SPLIT]` takes a trained receipts detector, best as an ONNX file.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.harness import SHARED, compare, need_shared, timed
from labrig import Predictor
from structure.detection.icdar import match

Labelled = tuple[np.ndarray, np.ndarray]  # This is an image with its boxes.

A4_AT_600_DPI = (7016, 4960)


def receipts(split: str) -> Iterator[Labelled]:
    """Yield each receipt of a split with its labelled boxes."""
    for image in sorted((SHARED / "data/receipts" / split / "img").iterdir()):
        rows = (image.parent.parent / "box" / f"{image.stem}.csv").read_text(errors="replace").splitlines()
        boxes = np.array([row.split(",")[:8] for row in rows if row], int)
        yield cv2.imread(str(image)), boxes.reshape(-1, 4, 2)


def paste_on_page(items: list[Labelled], corners: list[tuple[int, int]], shape: tuple[int, int]) -> Labelled:
    """Return a white page of this shape with each image at its (left, top) corner, and all their boxes."""
    page = np.full((*shape, 3), 255, np.uint8)
    for (image, _), (left, top) in zip(items, corners, strict=True):
        page[top : top + image.shape[0], left : left + image.shape[1]] = image
    return page, np.concatenate([boxes + corner for (_, boxes), corner in zip(items, corners, strict=True)])


def on_a4(items: list[Labelled]) -> Iterator[Labelled]:
    """Yield each receipt at a random place on an A4 page of 600 dpi."""
    rng = np.random.default_rng(0)
    for item in items:
        height, width = np.maximum(A4_AT_600_DPI, item[0].shape[:2])
        top, left = rng.integers(np.subtract((height, width), item[0].shape[:2]), endpoint=True)
        yield paste_on_page([item], [(left, top)], (height, width))


def in_strips(items: list[Labelled], count: int, is_tall: bool) -> Iterator[Labelled]:
    """Yield strips of `count` receipts each, one below another if `is_tall` and otherwise side by side."""
    for start in range(0, len(items), count):
        group = items[start : start + count]
        heights, widths = np.array([image.shape[:2] for image, _ in group]).T
        if is_tall:
            yield paste_on_page(
                group, [(0, top) for top in heights.cumsum() - heights], (sum(heights), max(widths))
            )
        else:
            yield paste_on_page(
                group, [(left, 0) for left in widths.cumsum() - widths], (max(heights), sum(widths))
            )


def cut_out(items: list[Labelled], count: int) -> Iterator[Labelled]:
    """Yield a horizontal band of each receipt that holds about `count` of its boxes, with those boxes."""
    for image, boxes in items:
        rows = boxes[np.argsort(boxes[:, 0, 1])][8 : 8 + count, :, 1]
        top, bottom = max(rows.min() - 6, 0), rows.max() + 6
        middles = boxes[..., 1].mean(axis=1)
        yield image[top:bottom], boxes[(top < middles) & (middles < bottom)] - (0, top)


LAYOUTS: dict[str, Callable[[list[Labelled]], Iterable[Labelled]]] = {
    "alone": lambda items: items,
    "on A4 at 600 dpi": on_a4,
    "five in a tall strip": lambda items: in_strips(items, 5, is_tall=True),
    "five in a wide strip": lambda items: in_strips(items, 5, is_tall=False),
    "enlarged 3×": lambda items: ((cv2.resize(image, None, fx=3, fy=3), 3 * boxes) for image, boxes in items),
    "a crop of ten regions": lambda items: cut_out(items, 10),
}


def f_measure(predictor: Predictor, items: Iterable[Labelled]) -> float:
    """Return the predictor's F-measure over all these images together."""
    matched = mistakes = 0
    for image, boxes in items:
        result = match(boxes, [False] * len(boxes), [region.points for region in predictor(image)])
        matched += len(result.matched)
        mistakes += len(result.missed) + len(result.false_positives)
    return 2 * matched / (2 * matched + mistakes)


def pdf_peak(model: str, items: list[Labelled], pages: int) -> float:
    """Return the peak memory, in megabytes, of `labrig predict` on a PDF with this many pages of receipts."""
    with tempfile.TemporaryDirectory() as folder:
        scans = [Image.fromarray(image[..., ::-1]) for image, _ in items[:20]]
        first, *later_scans = islice(cycle(scans), pages)  # Each page holds its own copy.
        first.save(
            Path(folder, "scans.pdf"), save_all=True, append_images=later_scans, resolution=300, quality=95
        )
        words = ["predict", model, f"{folder}/scans.pdf", "--result-dir", folder]
        # A process starts with its parent's peak as its own, so a small one goes between.
        measure = f"from benchmarks.memory import peak_megabytes; print(peak_megabytes(*{words}))"
        return float(subprocess.check_output([sys.executable, "-c", measure]))


if __name__ == "__main__":
    need_shared()
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    model, items = sys.argv[1], list(receipts(sys.argv[2] if sys.argv[2:] else "test"))
    short, long = pdf_peak(model, items, 20), pdf_peak(model, items, 200)
    print(f"peak of 200 pages over 20: {long / short:.2f}× ({long:.0f} MB and {short:.0f} MB)  target ≤ 1.2")
    rescaling, plain = Predictor(model), Predictor(model, rescale=False)
    for title, layout in LAYOUTS.items():
        scores = [f_measure(predictor, layout(items)) for predictor in (rescaling, plain)]
        print(f"F, {title}: {scores[0]:.3f}, and {scores[1]:.3f} without rescaling", flush=True)
    images = [image for image, _ in items]
    unchanged = sum(rescaling(image) == plain(image) for image in images)
    print(f"receipts whose regions rescaling leaves as they are: {unchanged} of {len(images)}")
    bare = timed(lambda: [plain.detector.find([image]) for image in images])
    compare("receipts alone, over the bare detector", timed(lambda: list(map(rescaling, images))), bare, 5)
