"""A loader must run the method that a user's subclass of a built-in dataset overrides."""

import cv2
import numpy as np
import pytest
import torch

from concern.seeding import CPU
from concern.tensors import to_device
from data.classification.folders import ClassFolders
from data.combined import JoinedDataset
from data.loading.loader import DataLoader
from data.processes.geometry import JitterGeometry
from data.processes.normalize import NormalizeImage
from data.text.windows import TextWindows
from tests.data.support import read


def negating(base, method="__getitem__", key="image"):
    """Return a subclass of `base` whose `method` negates the sample's value of `key`."""

    def override(self, *arguments):
        sample = getattr(base, method)(self, *arguments)
        return sample | {key: -sample[key]}

    return type("Negating", (base,), {method: override})


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def two_epochs(dataset, key="image"):
    batches, _ = read(DataLoader(dataset=dataset, batch_size=len(dataset), shuffle=False, num_workers=0), 2)
    return torch.stack([to_device(batch, CPU)[key] for batch in batches])


@pytest.mark.parametrize(
    "make",
    [
        lambda *arguments: negating(ClassFolders)(*arguments),
        lambda *arguments: JoinedDataset([negating(ClassFolders)(*arguments)]),
        lambda *arguments: negating(JoinedDataset)([ClassFolders(*arguments)]),
        lambda *arguments: negating(JoinedDataset, "draw_sample")([ClassFolders(*arguments)]),
        lambda *arguments: negating(Forwarding)(ClassFolders(*arguments)),
    ],
    ids=["dataset", "dataset in a view", "view", "draw_sample of a view", "wrapper"],
)
def test_an_override_runs_and_each_epoch_keeps_its_own_augmentation(tmp_path, make):
    for name, pixels in zip("ab", np.random.default_rng(0).integers(256, size=(2, 16, 16, 3)), strict=True):
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "0.png"), pixels.astype(np.uint8))
    arguments = tmp_path, [JitterGeometry(rotate=30), NormalizeImage()]
    expected = two_epochs(ClassFolders(*arguments))
    assert not torch.equal(*expected)
    dataset = make(*arguments)
    by_index = dataset[0]["image"]
    torch.testing.assert_close(two_epochs(dataset), -expected)
    assert torch.equal(dataset[0]["image"], by_index)


@pytest.mark.parametrize("anywhere", [False, True])
def test_an_override_runs_on_windows_of_text(tmp_path, anywhere):
    (file := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog")
    expected = two_epochs(TextWindows(file, 4, anywhere=anywhere), "tokens")
    dataset = negating(TextWindows, key="tokens")(file, 4, anywhere=anywhere)
    assert torch.equal(two_epochs(dataset, "tokens"), -expected)
