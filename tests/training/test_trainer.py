"""What a Trainer subclass can rely on."""

import json
from pathlib import Path

import pytest

from tests.support import AUTO, RUN, add_parts, assert_same_run, train

CURIOUS = """
    import json, labrig

    class Curious(labrig.Trainer):
        def __init__(self, fail: bool = False):
            self.fail = fail
            self.state = self.progress = self.length = self.updater = "mine"

        def build_optimizers(self):
            seen = {
                "seed": self.experiment.seed,
                "epochs": self.settings.epochs,
                "model": type(self.model).__name__,
                "optimizers": self.optimizers,
                "device": str(self.device),
                "position": [self.step, self.epoch, self.total_steps],
                "process": [self.process_index, self.process_count],
                "own": [self.state, self.progress, self.length, self.updater],
            }
            (self.folder / "seen.json").write_text(json.dumps(seen))
            if self.fail:
                raise labrig.InputError("not today")
            return super().build_optimizers()
"""


def test_everything_that_is_documented_can_be_read_while_building_optimizers(stopped_at):
    add_parts(CURIOUS)
    stopped_at(25, "trainer=Curious")
    expected = {"seed": 0, "epochs": 3, "model": "Net", "optimizers": {}, "device": "cpu"}
    expected |= {"position": [0, 0, 60], "process": [0, 1], "own": ["mine"] * 4}
    assert json.loads((RUN / "seen.json").read_text()) == expected
    train("trainer=Curious", AUTO)
    assert json.loads((RUN / "seen.json").read_text()) == expected | {"position": [25, 1, 60]}
    assert_same_run(RUN, train().folder)


def test_a_failure_there_removes_a_new_folder_and_keeps_a_resumed_one(stopped_at):
    add_parts(CURIOUS)
    failing = "trainer={class: Curious, fail: true}"
    with pytest.raises(Exception, match="not today"):
        train(failing)
    assert not Path("workspace").exists()
    stopped_at(5)
    for overrides in ([failing], [failing, AUTO]):
        with pytest.raises(Exception, match="not today"):
            train(*overrides)
    assert list(RUN.parent.iterdir()) == [RUN]
    assert (RUN / "model/model_epoch_0_minibatch_5").exists()
