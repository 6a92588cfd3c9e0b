import json
import os
import resource
import threading
import time
from pathlib import Path

import pytest
import torch

import labrig
from tests.support import (
    AUTO,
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
)


def test_a_write_that_fails_is_loud_and_loses_nothing(stopped_at):
    large = ["structure.builder.model.width=4000", "train.model_saver.keep_last=1"]
    stopped_at(10, *large)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    message = command("train", "points.yaml", *large, AUTO, status=1, preexec_fn=limit_file_size).stderr
    assert "could not write workspace/points/version_0/model/best: File too large" in message
    assert "Traceback" not in message
    assert saved(RUN) == ["model_epoch_0_minibatch_10"]
    assert_same_run(train(*large, AUTO).folder, train(*large).folder)
    assert resumed_at(RUN) == [10, 10]


def test_a_failure_in_validation_keeps_the_training_so_far(project):
    with pytest.raises(labrig.InputError, match="did you mean `accuracy`"):
        train("train.model_saver={monitor: acuracy, mode: max, save_interval: 1000}")
    assert saved(RUN) == ["model_epoch_0_minibatch_20"]
    assert json.loads((RUN / "run.json").read_text())["status"] == "failed"
    assert_same_run(train(AUTO).folder, train().folder)
    assert resumed_at(RUN) == [20]


def test_keep_last_and_best_only(stopped_at):
    assert saved(train("train.model_saver.keep_last=1", "tag=one").folder) == [
        "best",
        "final",
        "model_epoch_2_minibatch_60",
    ]
    only = [
        "train.model_saver={best_only: true, mode: min}",
        "structure.measurer={class: Scripted, scores: [2, 1, 3]}",
    ]
    stopped_at(45, *only)
    train(*only, AUTO)
    assert (saved(RUN), checkpoint(RUN / "model/best")["progress"]["step"]) == (["best"], 40)
    train(*only, AUTO)
    assert log().count("finished at step 60") == 1
    assert labrig.load("points.yaml", only).evaluate().step == 40


def test_objects_are_neither_saved_nor_loaded(project):
    add_parts("class Scripted(Scripted):\n    def state_dict(self): return {'rng': random.Random()}")
    with pytest.raises(labrig.InputError, match=r"Scripted.state_dict\(\)\['rng'\] is of type Random"):
        train("structure.measurer={class: Scripted, scores: [1]}")
    assert not Path("workspace").exists()

    class Marker:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    torch.save({"model": Marker()}, "pickled.pt")
    with pytest.raises(labrig.InputError, match=r"pickled\.pt"):
        train("train.checkpoint.weights=pickled.pt")
    assert not Path("unpickled").exists()


def test_best_only_never_ends_without_a_checkpoint_nor_overwrites_a_finished_run(stopped_at):
    only = ["train.model_saver.best_only=true", "structure.measurer={class: Scripted, scores: [9, 5, 1, 1]}"]
    stopped_at(25, *only)
    (RUN / "model/best").unlink()
    history = train(*only, AUTO).history
    assert (saved(RUN), checkpoint(RUN / "model/best")["progress"]["step"]) == (["best"], 40)
    assert train(*only, AUTO, "train.epochs=4").folder.name == "version_1"
    assert rows(RUN) == history


LARGE = ["structure.builder.model.width=60000", "train.scheduler.optimizer_args.lr=1e-4", "train.steps=6"]


def slow_saves(monkeypatch):
    """Delays each write, and notes whether it was made in the background."""
    save, in_background = torch.save, []

    def slowly(*arguments, **options):
        in_background.append(threading.current_thread() is not threading.main_thread())
        time.sleep(0.2)
        save(*arguments, **options)

    monkeypatch.setattr(torch, "save", slowly)
    return in_background


def test_a_checkpoint_written_in_the_background_is_of_its_own_step(project, monkeypatch):
    third = train(*LARGE, "train.steps=3")
    in_background = slow_saves(monkeypatch)
    longer = train(*LARGE, "train.model_saver.save_interval=3")
    assert any(in_background)
    one, other = checkpoint(longer.folder / "model/model_epoch_0_minibatch_3"), checkpoint(third.checkpoint)
    assert same(one["model"], other["model"])
    momenta = [state["optimizers"][""]["state_dict"]["state"][0] for state in (one, other)]
    assert same(*momenta)


def test_a_write_that_fails_in_the_background_ends_the_run(stopped_at, monkeypatch):
    stopped_at(2, *LARGE)
    in_background = slow_saves(monkeypatch)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]))
    try:
        with pytest.raises(labrig.RunError, match="The earlier checkpoints are intact"):
            train(*LARGE, AUTO, "train.model_saver={save_interval: 1, keep_last: 1}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert any(in_background)
    assert saved(RUN) == ["model_epoch_0_minibatch_2"]
    assert json.loads((RUN / "run.json").read_text())["status"] == "failed"
