"""The number of a checkpoint's layout, and files from a later release. test_releases.py has earlier ones."""

import json

import pytest
import torch

import labrig
from experiment.migrations.checkpoints import LAYOUT, UPGRADES
from tests.support import AUTO, RUN, checkpoint, command, saved, train

# If these keys change, the layout must get a new number and a step in experiment/migrations/checkpoints.py.
KEYS_OF_LAYOUT = {
    3: {
        "": "average buffers components config format labrig layout left_out length metrics_bytes model "
        "modes optimizers progress scores stream threads trained_model updater",
        "progress": "begun_epoch ended_by epoch next_epoch next_sample owed step validated",
        "updater": "scaler streaks tally",
        "optimizer": "added class configured parameters state_dict",
    }
}


def contents_of_run():
    return {file: file.read_bytes() for file in RUN.rglob("*") if file.is_file()}


def test_a_checkpoint_has_the_keys_of_its_layout(project):
    state = checkpoint(train("train.steps=1", "train.ema=0.5").checkpoint)
    parts = {
        "": state,
        "progress": state["progress"],
        "updater": state["updater"],
        "optimizer": state["optimizers"][""],
    }
    assert {name: " ".join(sorted(part)) for name, part in parts.items()} == KEYS_OF_LAYOUT[state["layout"]]
    assert list(UPGRADES) == list(range(1, state["layout"]))


@pytest.mark.parametrize("later_number", [{"layout": LAYOUT + 1}, {"format": 3}])
def test_a_checkpoint_of_a_later_release_is_refused_and_not_skipped(stopped_at, later_number):
    stopped_at(4, "train.model_saver.save_interval=2")
    newest = RUN / "model" / saved(RUN)[-1]
    torch.save(checkpoint(newest) | later_number, newest)
    contents = contents_of_run()
    ((key, number),) = later_number.items()
    with pytest.raises(labrig.InputError, match=f"minibatch_4 has {key} {number}, from a newer labrig"):
        train(AUTO)
    assert contents_of_run() == contents


def test_a_run_json_of_a_later_release_is_not_written_over_and_not_called_damaged(stopped_at):
    stopped_at(2)
    info_file = RUN / "run.json"
    info_file.write_text(json.dumps(json.loads(info_file.read_text()) | {"format": 2, "step": {"train": 2}}))
    contents = contents_of_run()
    with pytest.raises(labrig.InputError, match=r"run\.json has format 2, from a newer labrig"):
        train(AUTO)
    assert contents_of_run() == contents
    assert "run.json is from a newer labrig" in command("compare", "workspace").stderr
