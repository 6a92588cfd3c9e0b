"""With `weights_only`, `best` and `final` are small, open like any other, and never resume wrongly."""

import json

import pytest

import labrig
from concern.errors import InputError
from tests.distributed.support import needs_sharding
from tests.support import (
    AUTO,
    RUN,
    assert_same_run,
    checkpoint,
    command,
    resumed_at,
    same,
    saved,
    train,
    weights,
)

pytestmark = pytest.mark.usefixtures("project")
SMALL = "train.model_saver.weights_only=true"
BEST_ONLY = "train.model_saver.best_only=true"


def test_the_files_lack_the_training_state_and_open_all_the_same():
    whole, small = train("name=whole", "train.ema=0.9"), train(SMALL, "train.ema=0.9")
    assert_same_run(whole.folder, small.folder)
    for name in ("best", "final"):
        assert not {"optimizers", "trained_model", "stream"} & checkpoint(RUN / "model" / name).keys()
    assert "optimizers" in checkpoint(RUN / "model/model_epoch_0_minibatch_10")
    assert labrig.load(RUN).evaluate().scores == whole.scores
    assert same(labrig.load_model(RUN).state_dict(), weights(whole.folder))
    command("eval", RUN, "--resume", "best")
    command("export", RUN, "-o", "model.safetensors")
    train("name=child", f"train.checkpoint.weights={RUN}", "train.steps=1")


@pytest.mark.parametrize("stop", [20, 23])
def test_a_stopped_run_resumes_from_a_whole_checkpoint(stopped_at, stop):
    settings = (SMALL, "train.model_saver.save_interval=1000")
    stopped_at(stop, *settings, "validation.interval=1")
    assert resumed_at(train(*settings, "validation.interval=1", AUTO).folder) == [stop]
    assert_same_run(RUN, train("name=straight", "validation.interval=1").folder)


def test_a_killed_run_passes_over_a_newer_best(stopped_at):
    stopped_at(23, SMALL, BEST_ONLY, "train.model_saver.save_interval=15")
    assert saved(RUN) == ["best", "model_epoch_1_minibatch_23"]
    stopped_at(23, SMALL, "name=killed", "train.model_saver.save_interval=15")
    killed = RUN.parent.with_name("killed") / "version_0"
    (killed / "model/model_epoch_1_minibatch_23").unlink()
    assert resumed_at(train(SMALL, "name=killed", AUTO).folder) == [15]
    straight = train("name=straight").folder
    assert_same_run(killed, straight)
    assert same(checkpoint(killed / "model/best")["model"], checkpoint(straight / "model/best")["model"])


@pytest.mark.parametrize("more", [(), (BEST_ONLY,)])
def test_a_finished_run_stays_finished_and_says_why_it_cannot_be_lengthened(more):
    settings = (SMALL, "train.model_saver.save_interval=25", *more)
    first = train(*settings)
    names = saved(RUN)
    again = train(*settings, AUTO)
    assert (again.status, again.folder, resumed_at(RUN)) == ("finished", first.folder, [])
    assert same(again.model.state_dict(), checkpoint(first.checkpoint)["model"])
    with pytest.raises(InputError, match=r"saved with `weights_only`.*--weights"):
        train(*settings, AUTO, "train.epochs=4")
    assert saved(RUN) == names and not RUN.with_name("version_1").exists()


def test_a_whole_checkpoint_of_the_last_step_lets_a_run_be_lengthened():
    train(SMALL)
    assert resumed_at(train(SMALL, AUTO, "train.epochs=4").folder) == [60]
    assert "optimizers" in checkpoint(RUN / "model/model_epoch_2_minibatch_60")
    assert same(weights(RUN), weights(train("name=straight", "train.epochs=4").folder))


def test_a_run_that_was_killed_after_final_only_ends():
    settings = (SMALL, "train.model_saver.save_interval=25")
    train(*settings)
    info = json.loads((RUN / "run.json").read_text())
    (RUN / "run.json").write_text(json.dumps(info | {"status": "running"}))
    assert train(*settings, AUTO).status == "finished"
    assert resumed_at(RUN) == [60]
    assert_same_run(RUN, train("name=straight").folder)


@needs_sharding
def test_a_sharded_run_keeps_only_weights_and_is_a_parent():
    sharded = ("--nproc", 2, "train.sharding={}", "--steps", 4, SMALL)
    command("train", "points.yaml", *sharded)
    assert "optimizers" not in checkpoint(RUN / "model/final/checkpoint")
    command("train", "points.yaml", *sharded, "--weights", RUN, "--lr", 0)
    child = labrig.load_model(RUN.with_name("version_1"))
    assert same(child.state_dict(), labrig.load_model(RUN).state_dict())
