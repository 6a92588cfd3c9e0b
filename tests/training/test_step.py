import math

import pytest
import torch

from tests.support import (
    EVERY_STEP,
    RUN,
    add_parts,
    checkpoint,
    column,
    command,
    rows,
    same,
    train,
    variant,
    weights,
)


def test_loss_terms_are_summed_and_logged_with_the_models_metrics(project):
    add_parts("""
        class Net(Net):
            def forward(self, batch, training=True):
                if not training:
                    return super().forward(batch, False)
                loss, pred = super().forward(batch)
                return {"fit": loss, "decay": self.last.weight.square()}, pred, {"step": 7}
    """)
    (row,) = rows(train().folder, "train")
    assert row["loss"] == pytest.approx(row["fit"] + row["decay"])
    assert (row["step"], row["step_"], row["lr"]) == (60, 7, 0.1)


def test_an_ordinary_module_is_joined_to_a_loss_and_keeps_its_names(project):
    add_parts("class Points(Points):\n    def __getitem__(self, index): return self.x[index], self.y[index]")
    model = "{class: torch.nn.Linear, in_features: 2, out_features: 2}"
    result = train(f"structure={{builder: {{model: {model}, loss: CrossEntropyLoss}}, measurer: null}}")
    assert list(weights(RUN)) == ["weight", "bias"]
    losses = column(result, "loss", "dev")
    assert losses == sorted(losses, reverse=True)
    assert checkpoint(RUN / "model/best")["progress"]["step"] == 60  # for a loss, lower is better


@pytest.mark.parametrize(("size", "accumulate", "batch"), [(160, 4, 32), (52, 3, 24)])
def test_accumulation_matches_a_larger_batch_short_groups_included(project, size, accumulate, batch):
    common = [f"points.size={size}", "train.data_loader.drop_last=false", EVERY_STEP]
    common.append("train.scheduler.learning_rate={class: LinearWarmup, steps: 4}")
    parts = train(*common, f"train.accumulate={accumulate}")
    whole = train(*common, f"train.data_loader.batch_size={batch}")
    torch.testing.assert_close(weights(parts.folder), weights(whole.folder), atol=1e-6, rtol=0)
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), abs=1e-6)
    assert column(parts, "lr")[:5] == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])


def test_clipping_bounds_the_update_and_logs_the_norm(project):
    start = train("train.steps=1", "train.scheduler.optimizer_args.lr=0")
    clipped = train("train.steps=1", "train.clip_norm=0.01")
    moved = torch.cat(
        [(weights(clipped.folder)[key] - one).flatten() for key, one in weights(start.folder).items()]
    )
    assert moved.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)
    assert column(clipped, "grad_norm")[0] > 0.1


def test_a_nan_skips_the_update_names_its_samples_and_spoils_no_statistics(project):
    variant("""
        define: [{name: points, class: Watched, size: 160, poison: [50]}]
        structure: {builder: {model: {norm: true}}}
        train: {data_loader: {shuffle: false}, model_saver: {save_interval: 1}, steps: 8}
    """)
    result = train(file="variant.yaml")
    before, after = (
        checkpoint(result.folder / f"model/model_epoch_0_minibatch_{step}")["model"] for step in (6, 7)
    )
    assert same(before, after)
    assert (
        "step 7: update skipped: the loss is not finite (loss nan) on samples 48, 49, 50,"
        in (result.folder / "output.log").read_text()
    )
    assert math.isfinite(column(result, "loss")[0])

    message = command(
        "train", "variant.yaml", "points.poison=[8,16,24]", "train.non_finite_limit=3", status=1
    ).stderr
    assert "3 updates in a row were not finite, the last at step 4" in message
    assert "Traceback" not in message


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_and_differs_from_full(project, precision):
    result = train(f"precision={precision}")
    assert result.scores["dev"]["accuracy"] > 0.9
    assert not same(weights(result.folder), weights(train().folder))


def test_a_compiled_model_learns_and_saves_plain_names(project, monkeypatch):
    # The real tracer, with a backend that needs no C++ compiler.
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda model, **_: compile_(model, backend=lambda graph, _: graphs.append(1) or graph),
    )
    result = train("train.compile=true")
    assert graphs
    assert same(weights(result.folder), weights(train().folder))


def test_tied_weights_freeze_under_either_name_and_lazy_modules_train(project):
    add_parts("""
        class Net(Net):
            def __init__(self, width):
                super().__init__(width)
                self.twin, self.last = self.first, nn.LazyLinear(2)
    """)
    still = train("train.scheduler.optimizer_args.lr=0", "train.steps=1")
    result = train("train.frozen=[twin]")
    assert torch.equal(weights(result.folder)["first.weight"], weights(still.folder)["first.weight"])
    assert result.scores["dev"]["accuracy"] > 0.9
