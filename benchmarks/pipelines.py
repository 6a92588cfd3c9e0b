"""Time a training sample from DB's unedited pipelines, as a multiple of cv2.imread of the same file.

A sample's time runs until the model could take it, so collating and converting to floats count too.
"""

from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.harness import SHARED, need_shared, on_one_core, report, scratch_project, timed
from concern.tensors import bytes_in, to_device
from data.loading.sampler import Position
from experiment.config import ExperimentConfig

TARGETS = {"ic15": "≤ 2.7", "totaltext": ""}
ROUNDS, BATCHES = 9, 4
SIDE = 640  # A sample is a square of this many pixels.
PLANES = 7  # A sample has three colours and four target maps.
CPU = torch.device("cpu")


def measure(name: str) -> None:
    """Print the cost in time and bytes of a sample from the pipeline of DB's experiment on this dataset."""
    file = SHARED / f"reference/db/experiments/seg_detector/{name}_resnet18_deform_thre.yaml"
    config = ExperimentConfig(file, ["train.data_loader.num_workers=0"])
    loader = config.construction.build(config.settings.train.data_loader.call)
    batches = loader.feed(0, training=True).all_epochs(Position())
    samples: list[int] = []  # These are the indices of the samples that were fetched last.

    def fetch(to_float: bool) -> None:
        """Load the next few batches, convert them to floats if asked, and note their samples."""
        samples.clear()
        for batch in islice(batches, BATCHES):
            if to_float:
                to_device(batch.content, CPU)
            samples.extend(batch.samples)

    def decode(with_least_work: bool = False) -> None:
        """Read the last samples' images, and if asked do the least that any pipeline must: warp and fill."""
        for index in samples:
            image = cv2.imread(loader.dataset.labels.images[index])
            if with_least_work:
                cv2.warpAffine(image, cv2.getRotationMatrix2D((0, 0), 5, 1.5), (SIDE, SIDE))
                floats[index % len(floats)].fill(1)

    count = BATCHES * loader.batch_size
    floats = np.ones((loader.batch_size, PLANES, SIDE, SIDE), np.float32)
    works = {
        f"a sample of {name} over cv2.imread": (partial(fetch, True), TARGETS[name]),
        "  without converting to floats, which a GPU would do": (partial(fetch, False), ""),
        "  a floor: imread, one warp and filling the floats": (partial(decode, True), ""),
    }
    for label, (work, target) in works.items():
        pairs = [(timed(work)() / count, timed(decode)() / count) for _ in range(ROUNDS + 1)]
        report(label, pairs[1:], target)
    content = next(batches).content
    loader_size, device_size = (
        bytes_in(batch) / loader.batch_size / 1e6 for batch in (content, to_device(content, CPU))
    )
    print(f"  {loader_size:.1f} MB a sample leaves the loader, and is {device_size:.1f} MB on the device")


if __name__ == "__main__":
    need_shared()
    on_one_core()
    with scratch_project():
        Path("datasets").symlink_to(SHARED / "data")
        for name in TARGETS:
            measure(name)
