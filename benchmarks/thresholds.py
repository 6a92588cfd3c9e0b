"""Choose a detector's test size and thresholds on the images that `icdar2015_fast` holds out.

`python -m benchmarks.thresholds RUN [HEIGHT …]` prints the best settings at each height. A point of the grid
is judged by the mean of its neighbours, since a hundred images give a noisy score.
"""

import multiprocessing
import sys
from contextlib import closing
from itertools import compress, product
from typing import Any

import numpy as np
import torch

import labrig
from concern.tensors import to_device
from experiment.config import ExperimentConfig
from structure.detection.icdar import match
from structure.detection.measurer import count_matches, scores_from_counts
from structure.detection.representer import SegDetectorRepresenter

HEIGHTS = (736, 896, 1024, 1152)
GROWTHS = [{"shrink_ratio": 0.4}, *({"grow_ratio": ratio} for ratio in (1.5, 1.8, 2.1, 2.4))]
THRESHES = (0.15, 0.2, 0.3, 0.4, 0.5)
BOX_THRESHES = (0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# This holds each image's map and labels. It is global so that forked processes have it without a copy.
IMAGES: list[tuple[np.ndarray, dict[str, Any]]] = []


@torch.no_grad()
def compute_maps(run: str, height: int) -> None:
    """Fill IMAGES with the maps that a run's model gives for the held-out images at this height."""
    model = labrig.load_model(run, device=DEVICE)
    resize = f"[[Resize, {{height: {height}}}]]"
    config = ExperimentConfig(
        run, [f"validation.data_loaders.held_out.dataset.dataset.processes.0.augmenter_args={resize}"]
    )
    loader = config.build(train=None, evaluation=None).validation.data_loaders["held_out"]
    IMAGES.clear()
    with closing(loader.feed(0, training=False)) as feed:
        for fetched in feed.first_epoch():
            batch = to_device(fetched.content, DEVICE)
            labels = {key: batch[key][0] for key in ("shape", "polygons", "ignore_tags")}
            IMAGES.append((model(batch, training=False)[0, 0].cpu().numpy(), labels))


def scores_at(growth: dict[str, Any], thresh: float) -> list[float]:
    """Return the F-measure at each of BOX_THRESHES, for one way to grow the kernels and one `thresh`."""
    representer = SegDetectorRepresenter(thresh=thresh, **growth)
    candidates = [
        (*representer.find(probability, *map(int, labels["shape"])), labels) for probability, labels in IMAGES
    ]

    def fmeasure(least: float) -> float:
        """Return the F-measure over all images of the regions whose score is at least `least`."""
        matchings = [
            match(labels["polygons"], labels["ignore_tags"], [*compress(regions, np.array(scores) >= least)])
            for regions, scores, labels in candidates
        ]
        return scores_from_counts(count_matches(matchings))["fmeasure"]

    return list(map(fmeasure, BOX_THRESHES))


if __name__ == "__main__":
    run, *heights = sys.argv[1:]
    for height in map(int, heights or HEIGHTS):
        compute_maps(run, height)
        with multiprocessing.get_context("fork").Pool() as pool:
            grid = np.array(pool.starmap(scores_at, product(GROWTHS, THRESHES)))
        grid = grid.reshape(len(GROWTHS), len(THRESHES), len(BOX_THRESHES))
        padded = np.pad(grid, [(0, 0), (1, 1), (1, 1)], mode="edge")
        smooth = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2)).mean(axis=(3, 4))
        best = growth, thresh, box = np.unravel_index(smooth.argmax(), smooth.shape)
        settings = GROWTHS[growth] | {"thresh": THRESHES[thresh], "box_thresh": BOX_THRESHES[box]}
        print(f"height {height}: {settings}: F {grid[best]:.3f}, and {smooth[best]:.3f} with its neighbours")
