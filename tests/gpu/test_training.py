"""The CUDA paths. They are skipped where there is no GPU."""

import numpy as np
import pytest
import torch

import labrig
from concern.imaging.uint8 import Uint8Array, collate_uint8
from concern.tensors import to_device
from tests.distributed.support import assert_close_weights, process_count, run
from tests.support import (
    AUTO,
    HARD,
    add_parts,
    assert_same_run,
    command,
    resumed_at,
    rows,
    train,
    variant,
    weights,
    write,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def on_the_gpu(project, monkeypatch):
    monkeypatch.delenv("STOP_AT", raising=False)


def straight_and_stopped(monkeypatch, file, *overrides):
    train("name=straight", *overrides, file=file)
    for step in (3, 7, None):
        monkeypatch.setenv("STOP_AT", str(step))
        result = train("name=stopped", AUTO, *overrides, file=file)
    assert next(result.model.parameters()).is_cuda
    assert resumed_at(run("stopped")) == [3, 7]
    assert_same_run(run("straight"), run("stopped"))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_changes_no_bit(monkeypatch, precision):
    straight_and_stopped(
        monkeypatch, variant(HARD), f"precision={precision}", "train.data_loader.num_workers=2"
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_detector_resumes_to_the_same_bits(monkeypatch, precision):
    file = write("detector.yaml", "import: [quickstart]\npackage: [./parts.py]\nhooks: [Interrupt]")
    straight_and_stopped(monkeypatch, file, f"precision={precision}", "train.steps=20", "unseen_data.size=10")


def test_a_compiled_model_learns_and_its_checkpoint_is_scored_on_the_cpu():
    result = train("train.compile=true", "precision=bf16")
    assert result.scores["dev"]["accuracy"] > 0.9
    assert labrig.load("points.yaml", ["device=cpu"]).evaluate().scores["dev"]["accuracy"] > 0.9


def test_a_nan_is_skipped_as_on_the_cpu():
    poisoned = [
        "points.class=Watched",
        "points.size=160",
        "points.poison=[7]",
        "structure.builder.model.norm=true",
    ]
    train("name=gpu", *poisoned)
    train("name=cpu", "device=cpu", *poisoned)
    torch.testing.assert_close(
        weights(run("gpu")), weights(run("cpu")), rtol=1e-3, atol=1e-4, check_device=False
    )
    assert (run("gpu") / "output.log").read_text().count("update skipped") == 3


def test_two_processes_match_one():
    add_parts("""
        class Hits:
            def validate_measure(self, batch, output):
                return output.argmax(1) == batch["y"]

            def gather_measure(self, raws, logger):
                return {"accuracy": torch.cat(raws).float().mean(), "on_gpu": raws[-1].is_cuda}
    """)
    device = "device=cuda" if torch.cuda.device_count() > 1 else "device=cuda:0"
    settings = [
        device,
        "structure.builder.model.norm=true",
        "train.sync_batch_norm=true",
        "structure.measurer=Hits",
    ]
    train("name=one", *settings)
    command("train", "points.yaml", "name=two", "-g", 2, *settings)
    assert process_count("two") == 2
    assert_close_weights("one", "two")
    assert rows(run("one"), "dev") == rows(run("two"), "dev")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_host_waits_for_the_gpu_only_at_logging_steps(precision, workers):
    add_parts("""
        class Strict:
            def before_step(self, trainer):
                torch.cuda.set_sync_debug_mode("error" if trainer.step > 2 else "default")

            def after_step(self, trainer):
                if trainer.step % 10 == 0:
                    torch.cuda.set_sync_debug_mode("default")
    """)
    file = write("detector.yaml", "import: [quickstart]\npackage: [./parts.py]\nhooks: [Strict]")
    settings = [
        "train.steps=20",
        "logger.log_interval=10",
        "train.clip_norm=5",
        "train.ema=0.9",
        "validation.enabled=false",
    ]
    try:
        result = train(
            *settings, f"precision={precision}", f"train.data_loader.num_workers={workers}", file=file
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [row["step"] for row in result.history if row["loss"] > 0] == [10, 20]


@pytest.mark.parametrize("style", ["db", "imagenet"])
def test_uint8_images_become_the_same_floats_as_on_the_cpu(style):
    images = np.random.default_rng(0).integers(256, size=(2, 9, 14, 3), dtype=np.uint8)
    batch = collate_uint8([{"image": Uint8Array(one, style)} for one in images], ["image"])
    there, here = (to_device(batch, torch.device(name))["image"] for name in ("cuda", "cpu"))
    assert there.is_cuda and there.is_contiguous() and torch.equal(there.cpu(), here)


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(first, then):
    adam = "train.scheduler={optimizer: Adam, optimizer_args: {lr: 0.01}}"
    train("name=straight", "device=cpu", adam)
    train("name=moved", f"device={first}", "train.epochs=1", adam)
    train("name=moved", f"device={then}", AUTO, adam)
    assert resumed_at(run("moved")) == [20]
    torch.testing.assert_close(weights(run("moved")), weights(run("straight")), rtol=1e-3, atol=1e-4)
