"""The progress display, whose estimate of the time left must not count compiling."""

import logging

import pytest

from concern.meters import PhaseTimer
from experiment.run import console
from experiment.run.logger import RunLogger
from experiment.run.progress import Progress


@pytest.mark.parametrize("start", [0, 40], ids=["new", "resumed"])
def test_the_first_step_says_compiling_and_is_left_out_of_the_estimate(monkeypatch, capsys, caplog, start):
    monkeypatch.setattr(console, "is_interactive", lambda: True)
    progress, timer = Progress(step=start), PhaseTimer()
    logger = RunLogger(progress, start + 65, timer, verbose=True, compiles=True)
    assert "compiling" in capsys.readouterr().err
    for seconds in (180, 1, 1, 1, 1):
        timer.seconds["forward"] += seconds
        progress.step += 1
        logger.count_step()
    with caplog.at_level(logging.INFO, "labrig"):
        logger.log_training({"loss": 1.0}, is_last=False)
    assert "1 steps/s" in caplog.text and " 01:00 left" in caplog.text
    assert "compiling" not in str(logger.bar) and logger.bar.n == start + 5
    logger.close()
