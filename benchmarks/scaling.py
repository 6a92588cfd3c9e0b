"""Time and peak memory at ten times a usual size, over those at that size. Linear growth is 10×.

Memory is what Python and NumPy allocate, by tracemalloc, so that torch's libraries do not hide its growth.
"""

import logging
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

import labrig
from benchmarks.harness import compare, on_one_core, scratch_project, timed
from data.detection.dataset import ImageDataset
from data.detection.targets import MakeBorderMap, MakeSegDetectionData
from structure.detection.measurer import QuadMeasurer
from structure.detection.representer import SegDetectorRepresenter

Work = Callable[[], object]


def labels(count: int) -> Work:
    """Write `count` labels, 20 to an image, and return a function that opens them as a dataset."""
    folder = Path(f"labels_{count}")
    folder.mkdir()
    for index in range(count // 20):
        cv2.imwrite(str(folder / f"{index}.jpg"), np.zeros((8, 8, 3), np.uint8))
        (folder / f"{index}.txt").write_text("".join(f"{n},0,29,0,29,9,0,9,word{index}\n" for n in range(20)))
    return lambda: ImageDataset(image_dir=folder)


def words(count: int) -> Work:
    """Return a function that makes a page's targets, finds the regions in them, and scores those.

    The page has `count` words, and grows with their number.
    """
    outline = np.array([(5, 5), (55, 5), (55, 23), (5, 23)], dtype=np.float64)
    polygons = [np.add(outline, (index % 20 * 64, index // 20 * 32)) for index in range(count)]
    image = np.zeros((count // 20 * 32, 1280, 3), np.uint8)
    representer = SegDetectorRepresenter(max_candidates=count)

    def work() -> None:
        sample = MakeBorderMap()(
            MakeSegDetectionData()({"image": image, "polygons": polygons, "ignore_tags": [False] * count})
        )
        batch = {"shape": [image.shape[:2]], "polygons": [polygons], "ignore_tags": [sample["ignore_tags"]]}
        output = representer.represent(batch, torch.from_numpy(sample["gt"])[None])
        (judged,) = QuadMeasurer().validate_measure(batch, output)
        if len(judged.matching.matched) != count:
            raise SystemExit(f"only {len(judged.matching.matched)} of {count} words matched")

    return work


def validation_images(count: int) -> Work:
    """Return a function that scores the quickstart's model, trained here if need be, on `count` images."""
    quiet = ["logger.level=error", "unseen_data.page_size=[128,128]"]
    if not Path("workspace").exists():
        labrig.load("quickstart", [*quiet, "train.steps=150", "validation.enabled=false"]).train()
    return labrig.load("quickstart", [*quiet, f"unseen_data.size={count}"]).evaluate


def definitions(count: int) -> Work:
    """Write an experiment file that uses `count` definitions, and return a function that checks it."""
    lines = [f"  - {{name: set{index}, base: points, size: {index + 1}}}" for index in range(count)]
    joined = f"{{class: JoinedDataset, datasets: [{', '.join(f'^set{index}' for index in range(count))}]}}"
    file = Path(f"many_{count}.yaml")
    file.write_text(
        "\n".join(
            ["import: [points.yaml]", "define:", *lines, f"train: {{data_loader: {{dataset: {joined}}}}}"]
        )
    )
    return lambda: labrig.load(file)


def peak_bytes(work: Work) -> int:
    """Call `work`, and return the most memory that Python and NumPy held for it at one time."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    on_one_core()
    logging.disable(logging.WARNING)
    with scratch_project():
        for make_work, usual_count in (
            (labels, 10_000),
            (words, 200),
            (validation_images, 50),
            (definitions, 50),
        ):
            small = make_work(usual_count)
            large = make_work(10 * usual_count)
            compare(
                f"{10 * usual_count:,} {make_work.__name__.replace('_', ' ')} over {usual_count:,}",
                timed(large),
                timed(small),
                3,
            )
            print(f"  memory: {peak_bytes(large) / peak_bytes(small):.2f}×", flush=True)
