"""The parts of sharding that one process can show."""

import contextlib
import copy
import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion

from concern.errors import InputError
from experiment.checkpoints import folders
from experiment.distributed.group import Group
from experiment.distributed.parallelism import Replicas
from experiment.optim.joint import JointOptimizer
from experiment.sharding.blocks import choose_blocks
from experiment.sharding.paging import Paging, address
from experiment.workflows.parallel import require_sharding_support
from tests.support import same


def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 2, 512)
    model = nn.Sequential(nn.Embedding(400, 256), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    model[0].weight.data.mul_(0.1)
    return model.double()


def test_an_older_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    with pytest.raises(InputError, match=r"sharding needs torch 2\.13 or later, and this is 2\.9\.1"):
        require_sharding_support()


def test_a_paged_model_has_the_usual_weights_in_files_that_go_with_it():
    with Paging() as paging:
        model = transformer()
    large = [one for one in model.parameters() if one.numel() >= 256 * 256]
    assert len(large) == 9 and all(address(one) in paging.maps for one in large)
    assert same(copy.deepcopy(model.state_dict()), transformer().state_dict())
    del model, large
    gc.collect()
    assert not paging.maps


def test_a_paged_weight_is_not_sent_to_the_device_whole():
    with Paging():
        layer = nn.Linear(512, 512).to("meta")
    assert (layer.weight.device.type, layer.bias.device.type) == ("cpu", "meta")


def test_a_model_is_built_in_memory_if_the_disk_is_full(monkeypatch, caplog):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with Paging():
        model = transformer()
    assert same(model.state_dict(), transformer().state_dict())
    assert caplog.text.count("set TMPDIR") == 1


def test_the_blocks_are_the_repeated_modules_and_only_large_single_layers():
    with torch.device("meta"):
        model = nn.Transformer(8, 2, 2, 3, batch_first=True)
        perceptron = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 4))
    assert choose_blocks(model, None) == [*model.encoder.layers, *model.decoder.layers]
    assert choose_blocks(perceptron, None) == [perceptron[2]]


def test_a_named_block_with_a_tied_weight_is_refused():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight
    with pytest.raises(InputError, match="`1` shares `weight`"):
        choose_blocks(model, ["1"])


def test_an_optimizer_is_known_to_be_summed_by_its_groups_whatever_attributes_it_has():
    first, second, third = (torch.optim.SGD(nn.Linear(1, 1).parameters()) for _ in range(3))
    first.joined = [second]
    replicas = Replicas(Group(), sync_batch_norm=False)
    replicas.reduce_gradients(first, [torch.zeros(())])
    assert [replicas.is_summed(optimizer) for optimizer in (first, second)] == [True, False]
    replicas.reduce_gradients(JointOptimizer({"a": second, "b": third}), [torch.zeros(())])
    assert [replicas.is_summed(optimizer) for optimizer in (first, second, third)] == [False, True, True]


class Kill(BaseException):
    pass


def make(path, is_folder, text):
    if not is_folder:
        path.write_text(text)
        return
    (path / f"shards_{text}").mkdir(parents=True)
    (path / f"shards_{text}" / "part").write_text(text)
    (path / "checkpoint").write_text(text)


def content(path):
    return (
        path / f"shards_{(path / 'checkpoint').read_text()}" / "part" if path.is_dir() else path
    ).read_text()


@pytest.mark.parametrize(("was_folder", "is_folder"), [(True, True), (True, False), (False, True)])
def test_a_kill_at_any_point_of_a_replacement_leaves_the_old_or_the_new(tmp_path, was_folder, is_folder):
    found = []
    for calls_before_kill in range(12):
        best, calls = tmp_path / str(calls_before_kill) / "best", iter(range(calls_before_kill))
        best.parent.mkdir()
        make(best, was_folder, "old")
        make(folders.staging_place(best), is_folder, "new")

        def mortal(original, calls=calls):
            def call(*arguments, **options):
                if next(calls, None) is None:
                    raise Kill
                return original(*arguments, **options)

            return call

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Kill):
            for owner, name in [(Path, "rename"), (Path, "replace"), (Path, "unlink"), (shutil, "rmtree")]:
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            commit = folders.commit_folder if is_folder else folders.move_checkpoint
            commit(folders.staging_place(best), best)
        folders.put_back_displaced(best.parent)
        found.append(content(best))
    assert found == sorted(found, reverse=True) and (found[0], found[-1]) == ("old", "new")
    assert list(best.parent.iterdir()) == [best]
