"""Activation checkpointing and `trainable_only`, which save memory and must change no result."""

import pytest

import labrig
from tests.support import add_parts, assert_same_run, checkpoint, train


def test_a_recomputed_module_runs_twice_and_its_statistics_move_once(project):
    add_parts("""
        class Counted(nn.Sequential):
            passes = 0

            def forward(self, x):
                self.passes += self.training
                return super().forward(x)

        class Deep(Net):
            @classmethod
            def wide(cls, factor: int):
                net = cls(4 * factor)
                layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
                net.norm = Counted(layer, nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
                return net
    """)
    model = "structure.builder.model={class: Deep.wide, factor: 2}"
    plain, recomputed = train(model), train(model, "train.activation_checkpointing=[norm, norm.1]")
    assert_same_run(plain.folder, recomputed.folder)
    assert (plain.module.norm.passes, recomputed.module.norm.passes) == (60, 120)
    assert "forward" not in vars(recomputed.module.norm)
    with pytest.raises(labrig.InputError, match="did you mean `norm`"):
        train(model, "train.activation_checkpointing=[nrom]")


def test_weights_that_the_builder_does_not_restore_are_saved_though_frozen(project):
    settings = ["train.frozen=[first]", "train.model_saver.trainable_only=true"]
    assert list(checkpoint(train(*settings).checkpoint)["model"]) == ["last.weight", "last.bias"]
    tuned = train(*settings, f"train.checkpoint.weights={train().checkpoint}")
    assert "first.weight" in checkpoint(tuned.checkpoint)["model"]


def test_best_is_scored_with_the_weights_that_were_frozen_at_its_step(project):
    add_parts("""
        class Thaw:
            def before_step(self, trainer):
                if trainer.step == 45:
                    trainer.model.requires_grad_(True)
    """)
    settings = ["hooks=[Thaw]", "train.frozen=[first]", "structure.measurer=null"]
    settings += ["evaluation.data_loaders.test={dataset: ^points}"]
    whole, small = train(*settings), train(*settings, "train.model_saver.trainable_only=true")
    assert "first.weight" in checkpoint(small.folder / "model/best")["left_out"]
    assert_same_run(whole.folder, small.folder)
