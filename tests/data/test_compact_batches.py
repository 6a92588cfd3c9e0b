"""The forms in which images and maps travel give the values that plain stacking does."""

import numpy as np
import pytest
import torch

from concern.imaging.pixels import normalize_all
from concern.imaging.run_lengths import PackedMaps
from concern.imaging.uint8 import Uint8Array, normalize_on_device
from concern.seeding import CPU
from concern.tensors import bytes_in, is_identical, to_device
from data.detection.collation import TARGET_MAPS, collate


def awkward_maps():
    rng = np.random.default_rng(0)
    level, mask = np.full((3, 61, 67), 0.3, np.float32), np.zeros((3, 1, 61, 67), np.uint8)
    level[1, 5, :5], level[2, -1, -9:] = [0.0, -0.0, np.nan, np.inf, 1e-42], rng.random(9)
    mask[0, 0, 0, 0], mask[2, 0, 20:30, 20:] = 255, 1
    return {"level": level, "mask": mask, "turned": level.transpose(0, 2, 1)}


def test_packed_maps_keep_every_bit_and_noise_is_left_out():
    stacks = awkward_maps()
    noise = np.random.default_rng(0).random((3, 61, 67), np.float32)
    packed = PackedMaps.of({key: list(one) for key, one in {"noise": noise, **stacks}.items()})
    floats = packed.to_float()
    assert floats.keys() == stacks.keys() and bytes_in(packed) < 2000
    assert all(is_identical(floats[key], torch.from_numpy(stacks[key]).float()) for key in stacks)


def test_changing_one_map_in_place_does_not_upset_the_gradient_through_another():
    maps = PackedMaps.of({key: [np.ones((64, 64), np.uint8)] for key in "ab"}).to_float()
    weight = torch.ones((), requires_grad=True)
    loss = (weight * maps["a"]).mean()
    maps["b"].zero_()
    loss.backward()
    assert weight.grad == 1


def sample(side):
    ones = np.ones((side, 64), np.uint8)
    maps = {key: Uint8Array(ones) for key in TARGET_MAPS} | {"thresh_map": ones * np.float32(0.3)}
    return {"image": Uint8Array(np.dstack([ones] * 3), "db"), **maps, "filename": "a"}


@pytest.mark.parametrize("sides", [(64, 64), (64, 32)])
def test_a_workers_batch_arrives_as_the_main_processes_does(monkeypatch, sides):
    here = to_device(collate([sample(side) for side in sides]), CPU)
    monkeypatch.setattr("torch.utils.data.get_worker_info", lambda: True)
    sent = collate([sample(side) for side in sides])
    there = to_device(sent, CPU)
    assert list(there) == list(here) and all(is_identical(here[key], there[key]) for key in TARGET_MAPS)
    assert (bytes_in(sent) < 2 * 64 * 64 * 3.1) == (sides[0] == sides[1])


@pytest.mark.parametrize("style", ["db", "imagenet"])
def test_the_devices_way_to_normalise_gives_the_same_bits(style):
    images = np.random.default_rng(0).integers(256, size=(2, 30, 41, 3), dtype=np.uint8)
    planes = normalize_on_device(torch.from_numpy(images), style)
    assert planes.is_contiguous() and is_identical(planes, torch.from_numpy(normalize_all(images, style)))
