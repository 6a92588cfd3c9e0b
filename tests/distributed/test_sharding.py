"""What a sharded model computes and saves. The experiments run once, in groups that the tests share."""

import json
import pickle
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import labrig
from concern.errors import InputError
from experiment.checkpoints.file import read_checkpoint
from tests.distributed.support import job, needs_sharding, run, together
from tests.support import AUTO, FIXTURES, command, only_mistake, resumed_at, rows, same, saved, train, write

pytestmark = [pytest.mark.xdist_group("sharding"), needs_sharding]

FILE = "sharded.yaml"
MODEL, OPTIMIZER = "structure.builder.model", "train.scheduler.optimizer"
BY_HAND = ["trainer=OwnStep", f"{MODEL}.class=Awkward"]
ALIKE = {
    "plain": [],
    "awkward": [f"{MODEL}.class=Awkward", "train.accumulate=2", "train.clip_norm=0.5", "train.ema=0.8"],
    "nan": ["points.class=Watched", "points.size=41", "points.poison=[7]"],
    "frozen": [
        "train.frozen=[first, blocks.0]",
        "train.unfreeze={blocks.0: 5}",
        "train.model_saver.trainable_only=true",
        "train.activation_checkpointing=[Block]",
    ],
    "drawn": [
        f"{MODEL}.class=Deepening",
        "structure.visualizer=Portrait",
        "validation.visualize=true",
        "evaluation.data_loaders={test: {dataset: {class: Points, size: 13}, batch_size: 13}}",
    ],
    "by_hand": BY_HAND,
    "no_blocks": [f"{MODEL}.class=Penalised", "train.sharding={modules: []}", "train.epochs=1"],
    "wrapped": [f"{MODEL}.class=Wrapped", "train.sharding=null"],
    "named": ["train.sharding={modules: [first, blocks.1.mix]}", f"{OPTIMIZER}=NAdam"],
    "method": [f"{MODEL}.class=./adaptive.py:Adaptive", "train.sharding={modules: [last]}", "train.epochs=1"],
    "norm": [f"{MODEL}.norm=true", "train.sync_batch_norm=true", "points.size=40"],
    "tuned": [f"train.checkpoint.weights={run('plain_1')}/model/final", "train.epochs=1"],
}

ADAPTIVE = """
    from torch import nn

    class Adaptive(nn.Module):
        '''It calls a method of one of torch's layers other than `forward`.'''

        def __init__(self):
            super().__init__()
            self.first = nn.Linear(2, 8)
            self.last = nn.AdaptiveLogSoftmaxWithLoss(8, 2, cutoffs=[1])

        def forward(self, batch, training=True):
            scores = self.last.log_prob(self.first(batch["x"]))
            return (nn.functional.nll_loss(scores, batch["y"]), scores) if training else scores
"""

ON_THREE = ["awkward", "drawn"]
HALF = {
    "bf16": ["precision=bf16"],
    "fp16": ["precision=fp16"],
    "mixed": ["precision=bf16", "train.sharding={mixed_precision: true}"],
}
RANDOM = [f"{MODEL}.dropout=0.3", f"{MODEL}.norm=true", "points.size=40", "train.accumulate=2"]
KEPT = ["train.ema=0.8", "hooks=[Interrupt, Lookahead]"]
RISING = [
    f"{OPTIMIZER}=Adam",
    f"{OPTIMIZER}_args.lr={2**-10}",
    "train.steps=8",
    "hooks=[Interrupt, Doubling]",
]
RISING_RUNS = {
    "rising_sharded": [*RISING, f"{MODEL}={{class: Rising, dtype: float16}}"],
    "rising_copies": [*RISING, f"{MODEL}={{class: Rising, dtype: bfloat16}}", "train.sharding=null"],
    "rising_bf16": [*RISING, f"{MODEL}={{class: Rising, dtype: bfloat16}}"],
    "rising_summed": [*RISING, f"{MODEL}={{class: Rising, dtype: bfloat16}}", "train.accumulate=3"],
}
MOVES = {"2_3": "kept_1", "2_1": "kept_1", "2_copies": "kept_1", "1_2": "awkward_1"}


def sharded(name, *overrides, **more):
    return job(name, *overrides, file=FILE, **more)


def weights(name):
    return labrig.load_model(run(name)).state_dict()


def assert_alike(one, other, tolerance=1e-5):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)
    for row, wanted in zip(rows(run(one)), rows(run(other)), strict=True):
        assert row == pytest.approx(wanted, abs=tolerance)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding") / "project"
    shutil.copytree(FIXTURES, folder)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        write("adaptive.py", ADAPTIVE)
        for name, overrides in [*ALIKE.items(), ("kept", KEPT)]:
            train(f"name={name}_1", *overrides, file=FILE)
        patch.setenv("STOP_AT", "3")
        train("name=1_2", *ALIKE["awkward"], "hooks=[Interrupt]", file=FILE)
        patch.delenv("STOP_AT")
        scoring = {"result_dir": "scored", "visualize": True}
        together(
            2,
            *(sharded(f"{name}_2", *overrides) for name, overrides in (ALIKE | HALF).items()),
            sharded("straight", *RANDOM, *KEPT),
            sharded("resumed", *RANDOM, *KEPT, stop_at=3),
            sharded("resumed", *RANDOM, *KEPT, AUTO),
            sharded("nadam", *ALIKE["named"], "hooks=[Interrupt]", stop_at=5),
            sharded("nadam", *ALIKE["named"], AUTO),
            *(sharded(name, *KEPT, stop_at=3) for name in ("2_3", "2_1")),
            sharded("2_copies", *KEPT, stop_at=3),
            sharded("2_copies", *KEPT, AUTO, "train.sharding=null"),
            sharded("1_2", *ALIKE["awkward"], AUTO),
            *(sharded(name, *overrides, stop_at=3) for name, overrides in RISING_RUNS.items()),
            *(sharded(name, *overrides, AUTO) for name, overrides in RISING_RUNS.items()),
            sharded("drawn_2", *ALIKE["drawn"], evaluate=scoring),
        )
        together(3, *(sharded(f"{name}_3", *ALIKE[name]) for name in ON_THREE), sharded("2_3", *KEPT, AUTO))
        patch.setenv("LOCAL_WORLD_SIZE", "2")  # as on two machines
        together(4, sharded("awkward_4", *ALIKE["awkward"], "train.sharding=hybrid"))
        patch.delenv("LOCAL_WORLD_SIZE")
        train("name=2_1", *KEPT, AUTO, file=FILE)
        yield folder


@pytest.fixture(autouse=True)
def inside(runs, monkeypatch):
    monkeypatch.chdir(runs)


@pytest.mark.parametrize(
    "name", [*(f"{one}_2" for one in ALIKE), *(f"{one}_3" for one in ON_THREE), "awkward_4"]
)
def test_a_sharded_run_matches_one_process(name):
    assert_alike(name, f"{name[:-1]}1")
    assert {row["count"] for row in rows(run(name), "dev")} == {101}
    parts = list(run(name).glob("model/final/shards_*/*.distcp"))
    assert len(parts) == int(name[-1])


def test_the_blocks_are_the_repeated_ones_that_share_no_weight():
    assert (
        "sharded 2 ways, in 2 copies; its blocks: 2 × Block" in (run("awkward_4") / "output.log").read_text()
    )
    assert "sharded 2 ways; its blocks: 2 × Linear" in (run("named_2") / "output.log").read_text()


@pytest.mark.parametrize("name", HALF)
def test_half_precision_stays_near_single_precision(name):
    assert not same(weights(f"{name}_2"), weights("plain_2"))
    torch.testing.assert_close(weights(f"{name}_2"), weights("plain_1"), rtol=0, atol=0.02)


@pytest.mark.parametrize("name", RISING_RUNS)
def test_small_updates_of_half_precision_weights_add_up_and_a_hooks_last_change_is_saved(name):
    assert resumed_at(run(name)) == [3]
    assert weights(name)["height"].tolist() == [2 * (1 + 2**-7)] * 3


def test_plots_pictures_and_a_sharded_eval_are_those_of_one_process():
    def pictures(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    assert pictures(run("drawn_3") / "visualize") == pictures(run("drawn_1") / "visualize") != {}
    alone = labrig.load(FILE, ["name=drawn_2", *ALIKE["drawn"]]).evaluate(result_dir="alone", visualize=True)
    assert json.loads(Path("scored/scores.json").read_text())["scores"] == alone.scores
    assert pictures(Path("scored/visualize")) == pictures(Path("alone/visualize"))


@pytest.mark.parametrize(("name", "straight", "step"), [("resumed", "straight", 3), ("nadam", "named_2", 5)])
def test_a_resume_has_the_bits_of_a_straight_run(name, straight, step):
    assert resumed_at(run(name)) == [step]
    assert same(weights(name), weights(straight))
    assert rows(run(name)) == rows(run(straight))


@pytest.mark.parametrize("name", MOVES)
def test_a_run_resumes_on_other_processes_sharded_or_not(name):
    assert resumed_at(run(name)) == [3]
    assert_alike(name, MOVES[name])
    assert (run(name) / "model/final").is_dir() == (name in ("2_3", "1_2"))
    assert saved(run(name)) == sorted([*saved(run(MOVES[name])), "model_epoch_0_minibatch_3"])


def test_the_commands_open_a_sharded_checkpoint_in_one_process():
    final = run("plain_2") / "model/final"
    accuracy = rows(run("plain_2"), "dev")[-1]["accuracy"]
    assert f"{accuracy:.4f}" in command("eval", FILE, "--resume", final).stdout
    command("export", run("plain_2"), "--resume", final, "-o", "tower.safetensors")
    assert same(read_checkpoint(Path("tower.safetensors"))["model"], labrig.load_model(final).state_dict())
    assert "holds weights, not settings" in command("train", FILE, final, status=2).stderr


class Exploit:
    def __reduce__(self):
        return Path.touch, (Path("exploited"),)


def flip_a_weight(file):
    content = bytearray(file.read_bytes())
    content[content.index(b"/data/0") + 80] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "__1_0.distcp": [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-900]), flip_a_weight],
    ".metadata": [lambda file: file.write_bytes(pickle.dumps(Exploit()))],
    "checkpoint": [Path.unlink],
}


@pytest.mark.parametrize(("part", "damage"), [(part, one) for part, each in DAMAGE.items() for one in each])
def test_a_checkpoint_with_any_part_damaged_is_refused_and_skipped(part, damage, tmp_path):
    copy = shutil.copytree(run("plain_2"), tmp_path / "version_0")
    shutil.rmtree(copy / "model/best")
    shutil.rmtree(copy / "model/model_epoch_1_minibatch_12")
    damage(next((copy / "model/final").rglob(part)))
    with pytest.raises(InputError, match="final is not whole"):
        labrig.load_model(copy / "model/final")
    result = train(f"train.checkpoint.resume={copy}", file=FILE)
    assert resumed_at(result.folder) == [8]
    assert not Path("exploited").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{MODEL}={{class: Skipping, after: 0}}"], "runs `blocks.0` where process 1 runs `blocks.1`"),
        ([f"{MODEL}={{class: Skipping, after: 10}}"], "ran different blocks"),
        ([f"{MODEL}.class=Clamping"], "`weight` of `first` is changed during the forward pass"),
        (
            [f"{MODEL}={{class: Clamping, layer: blocks.1.mix, after: 11}}"],
            "`blocks.1.mix` is changed during",
        ),
        ([f"{OPTIMIZER}=SGD", f"{OPTIMIZER}_args.fused=true"], "fused SGD cannot step on sharded parameters"),
        ([f"{MODEL}.class=Penalised"], "a gradient is taken through `blocks.1`"),
    ],
)
def test_a_model_that_sharding_would_silently_change_is_refused(overrides, message):
    assert message in together(2, sharded("refused", *overrides), fails=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.sharding=ful", "full"),
        ("train.sharding={group_size: 2}", "add `strategy: hybrid`"),
        ("train.sharding={mixed_precision: true}", "add `precision: bf16`"),
        ("train.cuda_graph=true", "cannot capture"),
    ],
)
def test_settings_that_cannot_work_are_mistakes(override, message):
    assert message in only_mistake(FILE, override)
