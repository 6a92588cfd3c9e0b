import json
import signal

import pytest

from tests.support import (
    AUTO,
    RUN,
    assert_same_run,
    command,
    resumed_at,
    saved,
    train,
)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR2"])
def test_a_signal_to_the_whole_group_saves_and_says_how_to_resume(project, name):
    words = [
        "train",
        "points.yaml",
        f"hooks=[{{class: Interrupt, name: {name}, group: true}}]",
        "--num-workers",
        "1",
    ]
    done = command(*words, status=128 + getattr(signal, name), env={"STOP_AT": "7"}, start_new_session=True)
    assert saved(RUN) == ["model_epoch_0_minibatch_7"]
    assert "--resume auto --version 0" in done.stdout
    assert "Traceback" not in done.stderr


def test_the_time_limit_is_a_success_that_can_be_resumed(project):
    done = command(
        "train",
        "points.yaml",
        "train.time_limit=8s",
        "train.steps=999",
        "hooks=[{class: Interrupt, pause: 0.05}]",
    )
    assert "by the time limit" in done.stderr
    facts = json.loads((RUN / "run.json").read_text())
    assert facts["status"] == "stopped"
    assert_same_run(train("train.steps=999", AUTO).folder, train("train.steps=999").folder)
    assert resumed_at(RUN) == [facts["step"]]
