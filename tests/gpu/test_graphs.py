"""What only real graphs can show. tests/training/test_graphs.py also uses them where there is a GPU."""

import signal

import pytest
import torch

from tests.distributed.support import run
from tests.support import AUTO, add_parts, assert_same_run, command, log, resumed_at, train, write
from tests.training.test_graphs import GRAPH, messages_of_same_run, replays, with_model  # noqa: F401

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

DETECTOR = """
    import: [quickstart]
    package: [./parts.py]
    hooks: [{class: Interrupt, name: SIGKILL}]
    precision: bf16
    channels_last: true
    structure:
      builder:
        model:
          backbone: {class: deformable_resnet18, pretrained: false}
          decoder: {in_channels: [64, 128, 256, 512]}
    train:
      steps: 24
      ema: 0.9
      clip_norm: 5
      device_processes: [BatchColorJitter]
      model_saver: {save_interval: 5}
    validation: {enabled: false}
"""


def test_a_killed_deformable_detector_resumes_with_the_bits_of_an_eager_run(replays):  # noqa: F811
    file = write("detector.yaml", DETECTOR)
    assert messages_of_same_run(file=file) == []
    assert min(replays) >= 20
    command("train", file, "name=killed", GRAPH, env={"STOP_AT": "14"}, status=-signal.SIGKILL)
    train("name=killed", GRAPH, AUTO, file=file)
    assert resumed_at(run("killed")) in ([5], [10])  # a save ends a little after its step
    assert_same_run(run("eager"), run("killed"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("scale = torch.tensor([2.0], device='cuda')", "device='cuda')` waits for the GPU"),
        ("scale = batch['x'][batch['y'] > 0].sum()", "> 0].sum()` waits for the GPU"),
        ("scale = torch.rand(())", "torch's generator for the CPU"),
    ],
)
def test_work_on_the_host_is_named(body, cause):
    (message,) = messages_of_same_run(*with_model(body))
    assert cause in message


def test_a_wait_in_the_backward_pass_is_named():
    setup = "self.first.weight.register_hook(lambda gradient: gradient / (1 + gradient.norm().item()))"
    (message,) = messages_of_same_run(*with_model("pass", setup))
    assert ".item()))` waits for the GPU" in message


def test_a_call_that_spoils_the_capture_ends_the_run_with_its_line():
    overrides = with_model("torch.cuda.current_stream().query()")
    done = command("train", "points.yaml", GRAPH, *overrides, status=2)
    assert "`torch.cuda.current_stream().query()` failed in the capture" in done.stderr
    assert "parts.py:" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "setting",
    ["train.activation_checkpointing=[dropout]", "train.non_finite_limit=null", "train.compile=true"],
)
def test_other_settings_are_replayed_too(replays, setting):  # noqa: F811
    settings = ["structure.builder.model.dropout=0.3", "precision=fp16", setting]
    assert messages_of_same_run(*settings) == []
    assert min(list(replays)[:2]) >= 55


def test_two_processes_replay_their_passes():
    settings = ["points.yaml", "-g", 2, "device=cuda" if torch.cuda.device_count() > 1 else "device=cuda:0"]
    command("train", *settings, "name=eager")
    command("train", *settings, "name=graphed", GRAPH)
    assert "the passes are replayed" in log(run("graphed"))
    assert_same_run(run("eager"), run("graphed"))


def test_a_run_may_change_its_layout_on_resuming():
    file = write("detector.yaml", "import: [quickstart]\nvalidation: {enabled: false}")
    train("train.steps=4", "channels_last=true", file=file)
    result = train("train.steps=8", AUTO, file=file)
    assert resumed_at(result.folder) == [4] and result.step == 8


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_decides_how_products_round(allowed):
    add_parts("""
        class Rounding:
            def after_step(self, trainer):
                matrix = torch.full((256, 256), 1 + 2**-12, device="cuda")
                trainer.record("excess", (matrix @ torch.eye(256, device="cuda")).mean() - 1)
    """)
    result = train("hooks=[Rounding]", "train.steps=1", f"tf32={allowed}")
    assert result.history[0]["excess"] == (0 if allowed else 2**-12)
    assert not torch.backends.cuda.matmul.allow_tf32
