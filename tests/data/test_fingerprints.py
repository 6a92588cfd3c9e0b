import json
import os
import random
import shutil
import socket
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from data.classification.folders import ClassFolders
from data.detection.dataset import ImageDataset
from data.fingerprints import files, probing
from data.fingerprints.changes import describe_change
from data.fingerprints.manifest import Manifest
from data.fingerprints.overlap import count_overlap
from data.fingerprints.reading import Fingerprinter
from data.recognition.cropped import CroppedLines
from data.recognition.listed import ListedLines
from data.text.windows import TextWindows

SIZE = 20


def take(dataset):
    return Fingerprinter()(dataset)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Images with a label file beside each, and a table of numbers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "first" / "items"
    folder.mkdir(parents=True)
    for number in range(SIZE):
        cv2.imwrite(str(folder / f"{number}.png"), np.full((32, 200, 3), number, np.uint8))
        (folder / f"{number}.txt").write_text(f"2,2,30,2,30,12,2,12,w{number}")
    return folder


class Listed:
    """Lists its images, finds each label by the image's name, and augments with a generator of its own."""

    def __init__(self, folder):
        self.folder, self.images = folder, list(folder.glob("*.png"))
        self.rng, self.cache = np.random.default_rng(), {}
        random.shuffle(self.images)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.cache.setdefault(index, cv2.imread(str(self.images[index])))
        return image + self.rng.random(), self.images[index].with_suffix(".txt").read_text()


class Named(Listed):
    def __init__(self, folder):
        self.root, self.images = str(folder), sorted(file.name for file in folder.glob("*.txt"))

    def __getitem__(self, index):
        return Path(self.root, self.images[index]).read_text()


class InMemory(Named):
    def __init__(self, folder):
        self.folder, self.images = folder, [{"text": file.read_text()} for file in folder.glob("*.txt")]

    def __getitem__(self, index):
        return self.images[index]


def hard_coded(folder):
    class HardCoded:
        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            file = folder / f"{index}.txt"
            return {"text": file.read_text(), "file": str(file), "noise": np.random.default_rng().random()}

    return HardCoded()


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.files = sorted(folder.glob("*.txt"))

    def __iter__(self):
        raise AssertionError("a stream must not be read")


KINDS = {
    "listed": Listed,
    "named": Named,
    "in memory": InMemory,
    "hard-coded": hard_coded,
    "stream": Streamed,
    "wrapped": lambda folder: ConcatDataset(
        [Subset(Named(folder), range(SIZE)), TensorDataset(torch.ones(3))]
    ),
    "detection": lambda folder: ImageDataset(image_dir=folder),
    "lines": lambda folder: ListedLines(image_dir=folder),
    "crops": lambda folder: CroppedLines(ImageDataset(image_dir=folder), jitter=random.random() / 2),
    "text": lambda folder: TextWindows(folder / "7.txt", 4),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_only_a_change_of_the_data_changes_the_digest(folder, make):
    first = take(make(folder))
    moved = shutil.copytree(folder, folder.parents[1] / "second" / "other", copy_function=shutil.copy)
    shutil.rmtree(folder)
    (moved / "labels.cache").write_text("made by a tool")
    (moved / "7.npy").write_text("an output")
    assert first.digest and take(make(moved)).digest == first.digest
    assert describe_change(first, take(make(moved))) is None
    (moved / "7.txt").write_text("2,2,30,2,30,12,2,12,w8")
    assert take(make(moved)).digest not in (None, first.digest)


def test_a_change_is_put_into_words_from_a_stored_manifest(folder):
    stored = Manifest.from_bytes(Manifest({"dev": take(Named(folder))}).to_bytes()).loaders["dev"]
    assert stored.digest == take(Named(folder)).digest
    (folder / "7.txt").write_text("other")
    (folder / "20.txt").write_text("more")
    assert describe_change(stored, take(Named(folder))) == (
        "it has 21 samples and had 20; 2 of 21 samples are new or changed; "
        "changed file: 7.txt; new file: 20.txt"
    )


def test_a_dataset_and_the_generators_stay_as_they_are_and_a_filled_cache_is_no_change(folder):
    dataset = Listed(folder)
    states = dataset.rng.bit_generator.state, random.getstate(), torch.get_rng_state().tolist()
    digest = take(dataset).digest
    assert states == (dataset.rng.bit_generator.state, random.getstate(), torch.get_rng_state().tolist())
    assert not dataset.cache
    list(dataset)
    assert take(dataset).digest == digest


class Generated:
    def __init__(self, size, seed):
        self.size, self.seed = size, seed

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.random.default_rng([self.seed, index]).random(3), torch.rand(1)


def test_generated_samples_are_compared_and_a_sample_is_called_a_sample():
    assert take(Generated(50, 0)).digest == take(Generated(50, 0)).digest != take(Generated(50, 1)).digest
    training = take(Generated(50, 0))
    assert (
        str(count_overlap(training, take(Generated(10, 0))))
        == "10 of its 10 samples are in the training data"
    )
    assert count_overlap(training, take(Generated(10, 1))).record() == {"count": 0, "exact": True}
    assert count_overlap(take(Generated(10**5, 0)), take(Generated(10, 1))).record() == {
        "count": 0,
        "exact": False,
    }
    assert count_overlap(training, take(TensorDataset(torch.rand(9, 3)))).count is None


def test_an_overlap_among_some_of_the_samples_can_be_stored():
    overlap = count_overlap(take(Generated(10**5, 0)), take(Generated(10, 1)))
    assert json.dumps(overlap.record()) == '{"count": 0, "exact": false}'


class Acting(Generated):
    def __init__(self, action):
        super().__init__(SIZE, 0)
        self.action = action

    def __getitem__(self, index):
        self.action()
        return super().__getitem__(index)


def test_loading_for_a_fingerprint_changes_nothing_outside_the_fork(folder, monkeypatch):
    monkeypatch.setattr(probing, "MAX_SECONDS", 1)
    mapped = np.memmap("mapped", "uint8", "w+", shape=4)
    shared = torch.zeros(4).share_memory_()
    descriptor = os.open(folder / "0.txt", os.O_RDWR)
    client, server = socket.socketpair()
    actions = [
        lambda: np.save("cached.npy", np.ones(2)),
        lambda: torch.save(1, "cached.pt"),
        lambda: cv2.imwrite("cached.png", np.ones((2, 2), np.uint8)),
        lambda: (folder / "1.txt").unlink(missing_ok=True),
        lambda: os.write(descriptor, b"x"),
        lambda: mapped.fill(1),
        lambda: shared.fill_(1),
        lambda: client.send(b"x"),
        lambda: time.sleep(20),
    ]
    with client, server:
        assert [take(Acting(action)).digest for action in actions] == [None] * len(actions)
        client.send(b"first")
        assert server.recv(5) == b"first"
    assert take(Acting(lambda: (os.read(descriptor, 1), mapped.sum(), shared.sum()))).digest
    assert os.read(descriptor, 4) == b"2,2,"
    os.close(descriptor)
    assert not (list(Path().glob("cached*")) or mapped.any() or shared.any())
    assert (folder / "1.txt").exists()


def test_a_cache_on_disk_that_a_run_has_filled_is_no_change(folder):
    class Caching(Named):
        def __getitem__(self, index):
            cached = Path("cache_of_samples", f"{index}.cached")
            if not cached.exists():
                cached.write_text(super().__getitem__(index))
            return cached.read_text()

    Path("cache_of_samples").mkdir()
    before = take(Caching(folder))
    list(Caching(folder))
    assert describe_change(before, take(Caching(folder))) is None
    assert count_overlap(before, take(Caching(folder))).count == SIZE


def test_duplicates_are_counted_whatever_their_labels_and_names(folder):
    points, labels = torch.randn(100, 5), torch.arange(100) % 3
    training = take(TensorDataset(points[:80], labels[:80]))
    assert count_overlap(training, take(TensorDataset(points[77:], labels[77:] + 1))).count == 3
    for part, numbers in (("train/cat", range(12)), ("dev/dog", range(10, SIZE))):
        Path(part).mkdir(parents=True)
        for name, number in enumerate(numbers):
            shutil.copy(folder / f"{number}.png", f"{part}/{name}.png")
    overlap = count_overlap(take(ClassFolders(Path("train"))), take(ClassFolders(Path("dev"))))
    assert overlap.record() == {"count": 2, "exact": True}


def test_a_declared_fingerprint_replaces_looking_into_the_dataset(folder):
    class Declared(Listed):
        def data_fingerprint(self):
            return {"version": 3, "index": self.folder / "0.txt"}

    digest = take(Declared(folder)).digest
    (folder / "1.txt").write_text("other")
    assert take(Declared(folder)).digest == digest
    (folder / "0.txt").write_text("other")
    assert take(Declared(folder)).digest != digest


def test_the_runs_and_searches_inside_a_data_folder_are_no_data(folder):
    before = sorted(files.files_below(str(folder)))
    for run in ("e/version_0", "workspace/search/trial_0/version_0"):
        (folder / run).mkdir(parents=True)
        for name in ("run.json", "config.yaml"):
            (folder / run / name).touch()
    (folder / "workspace/search/best.yaml").touch()
    assert sorted(files.files_below(str(folder))) == before


def test_a_stream_that_shows_nothing_has_no_digest():
    assert take(iter(range(3))).record() == {"digest": None, "samples": None}


def test_a_file_is_read_again_only_if_it_was_written_to(folder, monkeypatch):
    monkeypatch.setattr(files, "FEW_FILES", 0)
    monkeypatch.setattr(files, "SETTLING_NANOSECONDS", -(10**9))
    digest = take(Named(folder)).digest
    read, key_of_file = [], files.key_of_file
    monkeypatch.setattr(
        files, "key_of_file", lambda path, limit: read.append(path) or key_of_file(path, limit)
    )
    assert (take(Named(folder)).digest, read) == (digest, [])
    (folder / "7.txt").write_text("other")
    assert take(Named(folder)).digest != digest
    assert read == [str(folder / "7.txt")]


def test_beyond_the_budget_small_files_are_still_read_whole(folder, monkeypatch):
    monkeypatch.setattr(files, "READ_BUDGET", 1 << 16)
    (folder / "0.txt").write_text("a" * (1 << 20))
    first = take(Streamed(folder))
    assert first.record()["partial"]
    (folder / "7.txt").write_text("2,2,30,2,30,12,2,12,w8")
    assert describe_change(first, take(Streamed(folder))) == "changed file: 7.txt"
