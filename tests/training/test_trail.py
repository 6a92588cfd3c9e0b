"""A run that fails leaves the values of its last steps."""

import pytest

from experiment.training.metrics import Diverged
from tests.distributed.support import together
from tests.support import AUTO, EVERY_STEP, RUN, add_parts, assert_same_run, log, rows, train

PARTS = """
    class Ruin:
        def before_step(self, trainer):
            if trainer.step == 23 and Path("ruin").exists():
                trainer.model.first.weight.data.fill_(torch.nan)
                if Path("ruin").read_text():
                    raise KeyError("bug")
"""
SETTINGS = ("hooks=[Ruin]", "train.non_finite_limit=2", "logger.log_interval=18", "train.epochs=2")


@pytest.fixture
def straight(project):
    add_parts(PARTS)
    steps = rows(train(*SETTINGS, EVERY_STEP, "name=steps").folder, "train")
    (project / "ruin").write_text("")
    return [(row["step"], row["epoch"], row["loss"]) for row in steps]


def trail():
    return [(row["step"], row["epoch"], row["loss"]) for row in rows(RUN) if row.get("before_divergence")]


def test_a_divergence_leaves_its_steps_and_a_resume_removes_them(project, straight):
    with pytest.raises(Diverged):
        train(*SETTINGS)
    assert trail() == straight[18:23]
    assert log().count("before the failure") == 20 and "before the failure: step 4  loss" in log()
    (project / "ruin").unlink()
    train(*SETTINGS, AUTO)
    assert "was changed" not in log()
    assert_same_run(RUN, train(*SETTINGS, "name=straight").folder)


def test_several_processes_log_the_whole_batchs_loss(straight):
    together(2, {"overrides": SETTINGS}, fails=True)
    assert trail() == [pytest.approx(row, abs=1e-5) for row in straight[18:23]]


def test_any_other_failure_leaves_its_steps_in_the_log(project, straight):
    (project / "ruin").write_text("raise")
    with pytest.raises(KeyError):
        train(*SETTINGS)
    assert "before the failure: step 23  loss" in log() and not trail()
