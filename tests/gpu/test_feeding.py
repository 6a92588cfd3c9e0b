"""From the loader's batch to the model's input, on a GPU."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from concern.imaging.pixels import normalize_all
from concern.imaging.run_lengths import PackedMaps
from concern.tensors import is_identical, to_device
from data.processes.batch_colour import BatchColorJitter
from experiment.training.device_inputs import STEPS_AHEAD, OverlappedCopier
from tests.data.test_compact_batches import awkward_maps
from tests.support import AUTO, assert_same_run, train, write

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GPU = torch.device("cuda")


@contextmanager
def without_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy(matrix):
    for _ in range(4):
        matrix @ matrix


def test_packed_maps_become_the_same_floats_as_on_the_cpu():
    packed = PackedMaps.of({key: list(one) for key, one in awkward_maps().items()})
    with without_waiting():
        there = to_device(packed, GPU).to_float()
    assert all(is_identical(one, there[key].cpu()) for key, one in packed.to_float().items())


def test_copies_that_run_ahead_spoil_no_batch_and_stay_within_a_few_steps():
    copier, matrix = OverlappedCopier(GPU), torch.ones(4096, 4096, device=GPU)
    sums, ends = [], []
    with without_waiting():
        for step in range(20):
            (batch,) = copier([{"large": torch.full((1 << 20,), step), "small": torch.tensor([step])}])
            assert all(end.query() for end in ends[: max(step - STEPS_AHEAD, 0)])
            at_once = batch["large"].sum()
            keep_busy(matrix)
            sums.append(at_once + batch["large"].sum() + batch["small"])
            ends.append(torch.cuda.current_stream().record_event())
    assert torch.cat(sums).tolist() == [(step << 21) + step for step in range(20)]


def test_a_small_copy_does_not_wait_for_the_gpu():
    matrix = torch.ones(8192, 8192, device=GPU)
    tokens = torch.arange(768)
    to_device(tokens, GPU)
    keep_busy(matrix)
    there = to_device(tokens, GPU)
    assert not torch.cuda.current_stream().query()
    tokens.zero_()
    assert there.tolist() == list(range(768))


def test_batch_color_jitter_waits_only_for_its_first_batch():
    images = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    batch = {"image": torch.from_numpy(normalize_all(images, "db")).to(GPU)}
    jitter = BatchColorJitter(contrast=0.5, hue=0.1)
    first = jitter(batch)["image"]
    with without_waiting():
        second = jitter(batch)["image"]
    assert not torch.equal(first, second) and second.abs().max() < 0.6


def test_a_run_with_workers_and_device_processes_resumes_to_the_same_bits(stopped_at):
    text = """
        import: [quickstart]
        package: [./parts.py]
        train: {steps: 8, device_processes: [BatchColorJitter], data_loader: {num_workers: 2}}
        validation: {enabled: false}
    """
    file = write("detector.yaml", text)
    straight = train("name=straight", "train.data_loader.num_workers=0", file=file)
    stopped_at(5, file=file)
    assert_same_run(straight.folder, train(AUTO, file=file).folder)
