import json
from pathlib import Path

import pytest

import labrig
from concern.interval import Duration, Interval
from tests.support import (
    RUN,
    add_parts,
    column,
    command,
    rows,
    saved,
    train,
)


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        (25, [25, 50, 60]),
        ("2 epochs", [40, 60]),
        ("0.75 epoch", [15, 30, 45, 60]),
        ("7 times", [9, 18, 26, 35, 43, 52, 60]),
        ("1h", [60]),
        ("0.000001s", list(range(1, 61))),
    ],
)
def test_one_interval_type_serves_logging_and_validation(project, interval, steps):
    result = train(f"validation.interval={interval}", f"logger.log_interval={interval}")
    assert column(result, "step") == column(result, "step", "dev") == steps


def test_spans_of_time():
    assert [Duration.parse(text).seconds for text in (90, "1h 30min", "2 Hours", "1-00:00:30")] == [
        90,
        5400,
        7200,
        86430,
    ]
    assert Interval.parse("epoch") == Interval(1, "epoch")
    for text in ("5ms", "0s", "1.5 steps", "12:30", -1, 0, True):
        with pytest.raises(ValueError, match="write"):
            Interval.parse(text)


def test_hooks_are_called_in_order(project):
    add_parts("""
        class Notes:
            def __init__(self): self.calls = []
            def before_train(self, trainer): self.calls.append("start")
            def before_step(self, trainer): self.calls.append(f"<{trainer.step}")
            def after_step(self, trainer):
                self.calls.append(f">{trainer.step}")
                trainer.record("mine", trainer.step)
                if trainer.step == 2: trainer.stop("enough")
            def after_validation(self, trainer, scores): self.calls.append(*scores)
            def after_train(self, trainer): (trainer.folder / "calls").write_text(" ".join(self.calls))
    """)
    result = train("hooks=[Notes]")
    assert (RUN / "calls").read_text() == "start <0 >1 <1 >2 dev"
    assert (result.status, result.stopped_by, column(result, "mine")) == ("finished", "enough", [1.5])


def test_too_few_samples_for_a_batch_is_refused_with_both_numbers(project):
    with pytest.raises(labrig.InputError, match="5 samples, fewer than one batch of 16"):
        train("points.size=5", "train.data_loader.batch_size=16")
    assert not Path("workspace").exists()


def test_a_fast_dev_run_saves_nothing_and_a_debug_run_is_kept_apart(project):
    assert "step 2/2  epoch 1  dev" in command("train", "points.yaml", "-f").stderr
    assert not Path("workspace").exists()
    done = command("train", "points.yaml", "--debug", "-t", "--verbose")
    run = Path("workspace/points_debug/version_0")
    assert (rows(run, "dev")[-1]["step"], rows(run, "dev")[-1]["count"], saved(run)) == (
        4,
        16,
        ["best", "final"],
    )
    assert any(
        "addmm" in event.get("name", "")
        for event in json.loads((run / "trace.json").read_text())["traceEvents"]
    )
    assert all(words in done.stderr for words in ("waiting for data", "backward", "first           96"))
