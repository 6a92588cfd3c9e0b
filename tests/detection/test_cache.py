import pickle
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from data.detection.augment import AugmentDetectionData
from data.detection.dataset import ImageDataset
from data.loading.loader import DataLoader


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = [np.random.default_rng(0).integers(256, size=(side, 30, 3), dtype=np.uint8) for side in (20, 41)]
    for name, image in zip("ab", made, strict=True):
        cv2.imwrite(f"{name}.png", image)
        Path(f"{name}.txt").write_text("1,1,15,1,15,15,1,15,word\n")
    return made


def scribble(sample):
    sample["image"] += 1
    return sample


def test_what_a_forked_worker_decoded_serves_the_others(images):
    dataset = ImageDataset(image_dir=Path(), cache=True)
    loader = DataLoader(dataset=dataset, num_workers=1, start_method="fork", collect_fn=len)
    with closing(loader.feed(0, training=False)) as feed:
        assert len(list(feed.first_epoch())) == 2
    assert np.array_equal(pickle.loads(pickle.dumps(dataset))[1]["image"], images[1])
    for file in Path().glob("*.png"):
        file.unlink()
    assert all(np.array_equal(dataset[index]["image"], image) for index, image in enumerate(images))


@pytest.mark.parametrize("first", [[], [AugmentDetectionData()]])
def test_a_process_that_draws_does_not_change_the_cache(images, first):
    dataset = ImageDataset(image_dir=Path(), processes=[*first, scribble], cache=True)
    assert all(np.array_equal(dataset[0]["image"], images[0] + 1) for _ in range(3))
