"""Measure whether the workers' memory levels off over a dataset of 300,000 labels. This needs Linux."""

import multiprocessing
import re
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import scratch_project
from data.detection.dataset import ImageDataset
from data.detection.sample import MakeICDARData
from data.loading.loader import DataLoader
from data.loading.sampler import Position
from data.processes.normalize import NormalizeImage

IMAGES = 3_000
ROWS = 100  # Each image has this many labels.
BATCH = 10


def private_megabytes() -> float:
    """Return the mean memory that a worker has written to, and so no longer shares with the main process."""
    workers = multiprocessing.active_children()
    texts = [Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in workers]
    return float(np.mean([int(re.findall(r"Private_Dirty: +(\d+)", text)[0]) for text in texts])) / 1024


if __name__ == "__main__":
    with scratch_project():
        Path("set").mkdir()
        for index in range(IMAGES):
            cv2.imwrite(f"set/{index}.jpg", np.zeros((8, 8, 3), np.uint8))
            Path(f"set/{index}.txt").write_text(
                "".join(f"{row},0,9,0,9,9,0,9,word{index}\n" for row in range(ROWS))
            )
        dataset = ImageDataset(image_dir=Path("set"), processes=[MakeICDARData(), NormalizeImage()])
        feed = DataLoader(dataset=dataset, batch_size=BATCH, num_workers=4).feed(0, training=True)
        batches = feed.all_epochs(Position())
        sizes = []
        # The memory is measured after a tenth of an epoch, and again two epochs later.
        for count in (IMAGES // BATCH // 10, 2 * IMAGES // BATCH):
            for _ in islice(batches, count):
                pass
            sizes.append(private_megabytes())
        feed.close()
        print(f"a worker's own memory after two epochs over a tenth of one: {sizes[1] / sizes[0]:.2f}×")
        print(f"({sizes[1]:.0f} MB and {sizes[0]:.0f} MB)")
