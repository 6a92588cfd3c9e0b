import os
import shutil
from collections import Counter, namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import labrig
from concern.errors import InputError
from concern.tensors import to_device
from data.loading.loader import DataLoader
from data.loading.sampler import Position
from tests.support import add_parts, assert_same_run, train

NOISY = ["points.class=NoisyPoints", "points.size=48", "structure.builder.model.dropout=0.3", "threads=2"]


class Draws:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(()).item(), os.getpid()


def test_workers_change_no_bit(project):
    add_parts("""
        class NoisyPoints(NoisyPoints):
            def __getitem__(self, index):
                Path(f"loaded_by_{os.getpid()}").touch()
                return super().__getitem__(index)
    """)
    alone = train(*NOISY)
    for loader in ("{num_workers: 1}", "{num_workers: 64}", "{num_workers: 1, start_method: spawn}"):
        earlier = set(project.glob("loaded_by_*"))
        assert_same_run(alone.folder, train(*NOISY, f"train.data_loader={loader}").folder)
        assert set(project.glob("loaded_by_*")) > earlier, "no worker loaded a sample"
    assert train(*NOISY, "seed=1").history != alone.history


def test_a_spawned_worker_needs_no_file_of_an_earlier_experiment(project):
    (project / "earlier.py").write_text("VALUE = 1")
    (project / "earlier.yaml").write_text("import: [points.yaml]\npackage: [./earlier.py]")
    labrig.load("earlier.yaml")
    (project / "earlier.py").write_text("raise OSError('edited since')")
    assert train("train.steps=1", "train.data_loader={num_workers: 1, start_method: spawn}").step == 1


def test_each_epoch_draws_afresh_from_the_same_workers():
    feed = DataLoader(dataset=Draws(), batch_size=4, num_workers=1).feed(0, training=True)
    batches = feed.all_epochs(Position())
    (first, pids), (second, later_pids) = next(batches).content, next(batches).content
    feed.close()
    assert not set(first.tolist()) & set(second.tolist())
    assert pids[0] == later_pids[0] != os.getpid()


def test_weighted_sampling_follows_the_weights(project):
    add_parts("class Watched(Watched):\n    chances = [0, 1, 9] + [0] * 97")
    train("points={class: Watched, size: 100, log: loaded}", "train.data_loader.weights=chances")
    counts = Counter(Path("loaded").read_text().split())
    assert counts.keys() == {"1", "2"}
    assert 5 < counts["2"] / counts["1"] < 16


def test_too_little_shared_memory_is_told_with_the_size_needed(project, monkeypatch):
    monkeypatch.setattr("data.loading.workers.SHARED_MEMORY", project)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(labrig.InputError, match="need about 1 MiB of shared memory"):
        train("train.data_loader.num_workers=1")


def test_tensors_move_however_they_are_nested():
    pair = namedtuple("Pair", "left right")
    moved = to_device(
        {"a": [pair(torch.ones(1), "text")], "b": ({"c": torch.ones(1)},)}, torch.device("meta")
    )
    assert (moved["a"][0].left.is_meta, moved["a"][0].right, moved["b"][0]["c"].is_meta) == (
        True,
        "text",
        True,
    )


class Gaps:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return None if index else 1.0


@pytest.mark.parametrize("join", [max, lambda kept: max(kept, default=None)])
def test_a_batch_that_has_only_samples_of_none_holds_a_placeholder(join):
    def collate(samples):
        return join(filter(None, samples))

    batches = DataLoader(dataset=Gaps(), batch_size=2, collect_fn=collate).feed(0, False).first_epoch()
    assert next(batches).content == 1
    assert next(batches)[:2] == (1, [])


def test_samples_that_are_none_are_named_if_nothing_drops_them():
    with pytest.raises(InputError, match=r"Gaps gave None for the indices 1.*a `collect_fn` that drops them"):
        next(DataLoader(dataset=Gaps(), batch_size=2).feed(0, False).first_epoch())
