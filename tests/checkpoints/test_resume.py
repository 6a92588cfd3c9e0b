import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import labrig
from tests.support import (
    AUTO,
    HARD,
    LABRIG,
    RUN,
    add_parts,
    assert_same_run,
    checkpoint,
    command,
    log,
    resumed_at,
    rows,
    same,
    saved,
    train,
    variant,
    weights,
)


@pytest.mark.parametrize(
    "extra", ["precision=fp16", f"train.data_loader.weights={list(range(60))}"], ids=["fp16", "weighted"]
)
def test_stopping_after_every_step_changes_nothing(stopped_at, extra):
    straight = train(extra, "tag=straight", file=variant(HARD))
    for step in range(1, 12):  # mid-epoch, at epochs' ends, and with a validation owed
        stopped_at(step, extra, AUTO, file="variant.yaml")
    resumed = train(extra, AUTO, file="variant.yaml")
    assert resumed_at(resumed.folder) == list(range(1, 12))
    assert_same_run(straight.folder, resumed.folder)
    assert len(checkpoint(resumed.checkpoint)["components"]["MemoryWriter"]["history"]) == len(
        resumed.history
    )


def test_kills_at_random_moments_change_nothing(project):
    variant(HARD)
    words = ["variant.yaml", "train.epochs=30", "train.model_saver={save_interval: 1, keep_last: 2}"]
    command("train", *words, "--tag", "straight")
    metrics, moments = Path("workspace/variant/version_0/metrics.jsonl"), random.Random(0)
    for workers, rows_wanted in enumerate((4, 12, 20)):
        resume = [LABRIG, "train", *words, "--resume", "auto", "--num-workers", str(workers)]
        with subprocess.Popen(resume, stderr=subprocess.PIPE) as process:
            while process.poll() is None and not (
                metrics.exists() and metrics.read_text().count("\n") >= rows_wanted
            ):
                time.sleep(0.005)
            time.sleep(moments.random() * 0.03)
            process.kill()
            process.communicate(timeout=60)  # the pipe closes only once the workers have gone too
        assert process.returncode == -signal.SIGKILL
    command("train", *words, "--resume", "auto")
    assert len(resumed_at(metrics.parent)) == 3
    assert_same_run("workspace/variant_straight/version_0", metrics.parent)
    assert not list(metrics.parent.rglob("*.partial"))


def test_no_skipped_sample_is_loaded_even_with_another_batch_size(stopped_at):
    watched = ["points={class: Watched, size: 160, log: loaded}", "train.epochs=1"]
    stopped_at(7, *watched)
    assert train(*watched, AUTO, "train.data_loader.batch_size=4").step == 7 + (160 - 56) // 4
    assert sorted(map(int, Path("loaded").read_text().split())) == list(range(160))


def test_a_batch_too_large_for_the_rest_of_the_last_epoch_starts_no_other(stopped_at):
    stopped_at(19, "train.epochs=1")
    result = train("train.epochs=1", AUTO, "train.data_loader.batch_size=16")
    assert (result.status, result.step) == ("finished", 19)
    assert ("accuracy" in result.scores["dev"], result.checkpoint.name) == (True, "final")


@pytest.mark.parametrize("kind", ["Flow", "SeekableFlow"])
def test_an_iterable_dataset_resumes_by_its_state_or_by_replay(stopped_at, kind):
    add_parts("""
        class Flow(torch.utils.data.IterableDataset):
            at = 0
            def __iter__(self):
                while self.at < 44:
                    self.at += 1
                    yield {"x": torch.randn(2) + self.at / 44, "y": self.at % 2}
                self.at = 0

        class SeekableFlow(Flow):
            def state_dict(self): return {"at": self.at}
            def load_state_dict(self, state): self.at = state["at"]
    """)
    flow = [f"points.class={kind}", "train.accumulate=2", "validation.interval=1 epoch"]
    straight = train(*flow, "tag=straight")
    assert [row["step"] for row in rows(straight.folder, "dev")] == [3, 6, 9]
    for step in (2, 3, 4):
        stopped_at(step, *flow, AUTO)
    assert_same_run(straight.folder, train(*flow, AUTO).folder)
    assert resumed_at(RUN) == [2, 3, 4]
    assert ("replaying 32 samples" in log()) == (kind == "Flow")


def test_a_trainer_subclass_with_two_optimizers_resumes_exactly(stopped_at):
    add_parts("""
        import labrig
        class Halves(labrig.Trainer):
            def __init__(self, turns: int): self.turns = turns
            def build_optimizers(self):
                create = self.settings.scheduler.create_optimizer
                return {"first": create(self.model.first), "last": create(self.model.last)}
            def train_step(self, batches):
                for name in ["first"] * self.turns + ["last"]:
                    self.optimize(batches, self.model, name)
    """)
    halves = ["trainer={class: Halves, turns: 2}", "structure.builder.model.dropout=0.2"]
    halves.append("train.scheduler.parameter_groups={last: {lr: 0.02}}")
    stopped_at(13, *halves)
    assert_same_run(train(*halves, AUTO).folder, train(*halves).folder)
    assert resumed_at(RUN) == [13]
    (row,) = rows(RUN, "train")
    assert (row["first/lr"], row["last/lr"], row["first/loss"] > 0) == (0.1, 0.02, True)


def test_best_and_early_stopping_remember_across_a_restart(stopped_at):
    scripted = [
        "structure.measurer={class: Scripted, scores: [0.4, 0.8, 0.7, 0.6, 0.9]}",
        "validation.interval=5",
    ]
    scripted.append("train.early_stopping={patience: 2}")
    stopped_at(17, *scripted)
    result = train(*scripted, AUTO)
    assert (result.step, result.status, checkpoint(RUN / "model/best")["progress"]["step"]) == (
        20,
        "finished",
        10,
    )
    branch = train(*scripted, f"train.checkpoint.resume={RUN}/model/best")
    assert (resumed_at(RUN), resumed_at(branch.folder)[-1]) == ([17], 10)
    assert branch.folder.name == "version_1"
    assert_same_run(RUN, branch.folder)
    assert "best" in saved(branch.folder)


def test_the_current_file_wins_and_the_differences_are_told(stopped_at):
    stopped_at(30, "threads=2")
    train(AUTO, "train.scheduler.optimizer_args.lr=0.01", "train.frozen=[first]")
    assert "train.scheduler.optimizer_args.lr: 0.1 → 0.01" in log()
    assert (rows(RUN, "train")[-1]["lr"], checkpoint(RUN / "model/final")["threads"]) == (0.01, 2)
    assert "resume" not in (RUN / "config.yaml").read_text()


def test_a_finished_run_does_nothing_unless_its_length_is_raised(project):
    train(AUTO)
    before = {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}
    assert train(AUTO).step == 60
    assert before == {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}
    assert same(weights(train(AUTO, "train.epochs=4").folder), weights(train("train.epochs=4").folder))
    assert resumed_at(RUN) == [60]


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_is_skipped_and_no_curve_doubles_back(stopped_at, damage):
    often = ["logger.log_interval=5", "validation.interval=100"]
    stopped_at(30, *often)
    newest = RUN / "model/model_epoch_1_minibatch_30"
    content, weight = newest.read_bytes(), checkpoint(newest)["model"]["last.weight"].numpy().tobytes()
    newest.write_bytes(content[:-100] if damage == "truncated" else content.replace(weight, weight[::-1]))
    assert_same_run(train(*often, AUTO).folder, train(*often).folder)
    assert f"skipped a checkpoint: {newest}" in log()
    assert "minibatch_20 at step 20" in log()
    curves = EventAccumulator(str(RUN / "summaries"), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in curves.Tensors("train/loss")] == list(range(5, 65, 5))


def test_if_no_checkpoint_opens_nothing_is_touched(stopped_at):
    stopped_at(5, "logger.log_interval=1")
    (RUN / "model/model_epoch_0_minibatch_5").write_bytes(b"")
    with pytest.raises(labrig.InputError, match=r"no checkpoint of .* opens"):
        train(AUTO)
    assert len(rows(RUN)) == 5


def test_weights_that_do_not_fit(project):
    final, wider = train().checkpoint, "structure.builder.model.width=8"
    with pytest.raises(labrig.InputError, match=r"first.bias \(\(32,\) there, \(8,\) here\)"):
        labrig.load("points.yaml", [wider]).evaluate()
    with pytest.raises(labrig.InputError, match="do not fit"):
        train(wider, AUTO)
    tuned = train(wider, f"train.checkpoint.weights={final}", "train.frozen=[last.bias]")
    assert "loaded 1 of 4 tensors" in log(tuned.folder)
    assert torch.equal(weights(tuned.folder)["last.bias"], weights(RUN)["last.bias"])
    torch.save({"other": torch.ones(1)}, "other.pt")
    with pytest.raises(labrig.InputError, match="none of the weights"):
        train("train.checkpoint.weights=other.pt")


def test_a_bare_state_dict_gives_its_weights_and_honours_start_epoch(project):
    torch.save(weights(train().folder), "bare.pt")
    result = train(
        "train.checkpoint={resume: bare.pt, start_epoch: 2}", "train.scheduler.optimizer_args.lr=0"
    )
    assert (result.step, result.history[-1]["epoch"]) == (60, 2)
    assert same(weights(result.folder), weights(RUN))
    assert same(weights(train(file=result.folder / "config.yaml").folder), weights(RUN))


def test_a_run_shortened_below_its_checkpoint_is_validated_and_finished(stopped_at):
    stopped_at(25)
    with pytest.raises(labrig.InputError, match="--weights"):
        train(AUTO, "fast_dev_run=true")
    result = train(AUTO, "train.steps=10")
    assert (result.status, result.step, rows(RUN, "dev")[-1]["step"]) == ("finished", 25, 25)
