"""The number of a checkpoint's layout, and files of other layouts. tests/stored has real earlier ones."""

import json

import pytest
import torch

import labrig
from experiment.migrations.checkpoints import LAYOUT, UPGRADES
from tests.support import AUTO, RUN, add_parts, assert_same_run, checkpoint, command, resumed_at, saved, train

# If these keys change, the layout must get a new number and a step in experiment/migrations/checkpoints.py.
KEYS_OF_LAYOUT = {
    4: {
        "": "average buffers components config format labrig layout left_out length made_from "
        "metrics_bytes model modes optimizers progress scores stream threads trained_model updater",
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


def rewrite_in_layout_1(path):
    """Take from a checkpoint of one process, without a stream, all that the first release did not store."""
    state = checkpoint(path)
    for key in ("layout", "modes", "buffers", "left_out"):
        del state[key]
    del state["progress"]["begun_epoch"]
    optimizer_state = state["optimizers"][""]
    del optimizer_state["configured"][-len(optimizer_state.pop("added")) :]
    torch.save(state, path)


def test_a_group_that_a_hook_added_in_layout_1_is_unfrozen_and_added_again(stopped_at):
    add_parts("""
        class Join:
            def before_step(self, trainer):
                if trainer.step == 2:
                    parameters = list(trainer.model.first.requires_grad_(True).parameters())
                    trainer.optimizers[""].add_param_group({"params": parameters, "lr": 0.03})
    """)
    settings = ["train.steps=8", "train.frozen=[first]", "hooks=[Join, Interrupt]"]
    stopped_at(5, *settings)
    rewrite_in_layout_1(RUN / "model/model_epoch_0_minibatch_5")
    assert_same_run(train(*settings, AUTO).folder, train(*settings).folder)
    assert resumed_at(RUN) == [5]


def test_an_unnumbered_checkpoint_that_was_cut_down_to_its_model_is_still_scored(project):
    result = train("train.steps=2")
    state = checkpoint(result.checkpoint)
    torch.save({key: state[key] for key in ("format", "labrig", "config", "model")}, "small")
    assert labrig.load("points.yaml", ["evaluation.resume=small"]).evaluate().scores == result.scores
