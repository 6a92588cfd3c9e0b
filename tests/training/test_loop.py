import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image

import labrig
from concern.interval import Duration, Interval
from tests.support import RUN, add_parts, checkpoint, command, rows, same, saved, train, variant, weights

EVERY_STEP = "logger.log_interval=1"


def column(result, key, split="train"):
    return [row[key] for row in result.history if row["split"] == split]


def operations(*overrides):
    """How often each of torch's operations runs in this training."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(*overrides)
    return Counter(event.name for event in profile.events())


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


def test_validation_covers_every_loader_changes_no_weight_and_can_be_skipped(project):
    noisy = "structure.builder.model={dropout: 0.5, norm: true}"
    more = train(noisy, "validation={interval: 5, exempt: 50, data_loaders: {other: {dataset: ^points}}}")
    assert (column(more, "step", "other"), more.scores["other"]["count"]) == ([55, 60], 160)
    none = train(noisy, "validation.enabled=false")
    assert none.scores == {}
    assert same(weights(more.folder), weights(none.folder))


@pytest.mark.parametrize(("size", "accumulate", "batch"), [(160, 4, 32), (52, 3, 24)])
def test_accumulation_matches_a_larger_batch_short_groups_included(project, size, accumulate, batch):
    common = [f"points.size={size}", "train.data_loader.drop_last=false", EVERY_STEP]
    common.append("train.scheduler.learning_rate={class: LinearWarmup, steps: 4}")
    parts = train(*common, f"train.accumulate={accumulate}")
    whole = train(*common, f"train.data_loader.batch_size={batch}")
    torch.testing.assert_close(weights(parts.folder), weights(whole.folder), atol=1e-6, rtol=0)
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), abs=1e-6)
    assert column(parts, "lr")[:5] == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("{class: ConstantLearningRate, lr: 0.3}", [0.3] * 6),
        ("DecayLearningRate", [0.1 * (1 - epoch / 4) ** 0.9 for epoch in (0, 0, 1, 1, 2, 2)]),
        ("CosineLearningRate", [0.05 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]),
        ("{class: MultiStepLR, milestones: [1, 2]}", [0.1, 0.1, 0.01, 0.01, 0.001, 0.001]),
        ("{class: PiecewiseConstantLearningRate, boundaries: [1, 4], values: [3, 2, 1]}", [3, 2, 2, 2, 1, 1]),
        (
            "{class: WarmupLR, steps: 3, origin_lr: {class: MultiStepLR, milestones: [2]}}",
            [1e-5] * 3 + [0.1, 0.01, 0.01],
        ),
        (
            "{class: BuitlinLearningRate, klass: StepLR, args: [1], kwargs: {gamma: 0.5}}",
            [0.1, 0.1, 0.05, 0.05, 0.025, 0.025],
        ),
        (
            "{class: LinearWarmup, steps: 1, origin_lr: {class: ReduceOnPlateau, patience: 2}}",
            [0.1] * 4 + [0.01] * 2,
        ),
    ],
)
def test_schedules(project, schedule, rates):
    scores = "structure.measurer={class: Scripted, scores: [1, 2, 2, 1, 3, 3]}"
    result = train(
        "points.size=16",
        EVERY_STEP,
        "validation.interval=1",
        scores,
        f"train.scheduler.learning_rate={schedule}",
    )
    assert column(result, "lr") == pytest.approx(rates)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW"])
def test_the_faster_optimizer_kernels_change_no_bit(project, optimizer):
    add_parts("""
        class Deep(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.norm = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    """)
    settings = ["structure.builder.model={class: Deep, width: 37}", "train.scheduler.optimizer_args=null"]
    settings += [
        f"train.scheduler.optimizer={optimizer}",
        "train.scheduler.optimizer_args={lr: 0.01, weight_decay: 0.1}",
    ]
    loop = "train.scheduler.optimizer_args.foreach=false"
    chosen, plain = train(*settings), train(*settings, loop)
    assert same(weights(chosen.folder), weights(plain.folder))
    # In runs of their own, since a step takes another path under a profiler.
    assert operations(*settings, "train.steps=2")["aten::_foreach_add_"] > 0
    assert operations(*settings, "train.steps=2", loop)["aten::_foreach_add_"] == 0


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


def test_the_average_is_what_is_validated_and_saved(project):
    plain = train("train.steps=3", "train.model_saver.save_interval=1")
    steps = [
        checkpoint(plain.folder / f"model/model_epoch_0_minibatch_{step}")["model"] for step in (1, 2, 3)
    ]
    averaged = labrig.load("points.yaml", ["train.steps=3", "train.ema=0.5", "validation.loss=true"])
    result = averaged.train()
    expected = {key: (steps[0][key] + steps[1][key]) / 4 + steps[2][key] / 2 for key in steps[0]}
    torch.testing.assert_close(weights(result.folder), expected)
    assert same(checkpoint(result.checkpoint)["trained_model"], steps[2])
    assert averaged.evaluate().scores == result.scores


def test_groups_keep_their_ratio_and_frozen_parts_do_not_move(project):
    common = ["structure.builder.model.norm=true", "train.frozen=[norm]"]
    schedule = "learning_rate: {class: MultiStepLR, milestones: [1]}"
    result = train(*common, f"train.scheduler={{parameter_groups: {{'*.bias': {{lr: 0.5}}}}, {schedule}}}")
    assert (column(result, "lr"), column(result, "lr_1")) == (pytest.approx([0.01]), pytest.approx([0.05]))
    assert weights(RUN)["norm.weight"].eq(1).all()
    assert weights(RUN)["norm.running_mean"].eq(0).all()
    with pytest.raises(labrig.InputError, match="did you mean `first`"):
        train("train.frozen=[frist]")


def test_the_evaluation_is_of_the_best_checkpoint(project):
    ruin = "{class: PiecewiseConstantLearningRate, boundaries: [59], values: [0.1, 900]}"
    result = train(f"train.scheduler.learning_rate={ruin}", "evaluation=${validation}")
    best = max(row["accuracy"] for row in rows(RUN, "dev")[:3])
    assert result.scores["dev"]["accuracy"] < best == result.evaluation["dev"]["accuracy"]
    assert result.history[-1]["checkpoint"] == "best"


def test_a_model_without_data_plots_and_samples(project):
    add_parts("""
        class Fit(nn.Module):
            def __init__(self):
                super().__init__()
                self.mean = nn.Parameter(torch.zeros(()))
            def forward(self, size, training=True):
                return (torch.randn(size) + 3 - self.mean).square().mean(), None

        class Show:
            def plot(self, model):
                from matplotlib import pyplot
                red = torch.tensor([1.0, 0, 0]).view(3, 1, 1)
                blue, said = np.uint8([[[255, 0, 0]]]), f"{model.mean.item():.0f}"
                return {"../curve": pyplot.figure(), "red": red, "blue": blue, "said": said}
    """)
    variant("""
        structure: {builder: {model: Fit}, measurer: null, visualizer: Show}
        train: {data_loader: {dataset: null, batch_size: 64}, steps: 80, plot_interval: 2 times}
        validation: null
    """)
    result = train(file="variant.yaml")
    assert sorted(path.name for path in (result.folder / "visualize").iterdir()) == ["step_40", "step_80"]
    assert sorted(path.name for path in result.pictures.iterdir()) == [
        "_._curve.png",
        "blue.png",
        "red.png",
        "said.txt",
    ]
    assert [Image.open(result.pictures / f"{name}.png").getpixel((0, 0)) for name in ("red", "blue")] == [
        (255, 0, 0),
        (0, 0, 255),
    ]
    assert "said:\n3" in command("train", "variant.yaml", "--sample").stderr
    assert len(list(result.folder.parent.iterdir())) == 1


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


def test_wandb_gets_the_run_offline(project):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    places = {f"WANDB_{kind}_DIR": str(project / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    command("train", "points.yaml", "-w", env=quiet | places)
    (record,) = RUN.glob("wandb/offline-run-*/*.wandb")
    assert b"dev/accuracy" in record.read_bytes()


def test_a_compiled_model_learns_and_saves_plain_names(project, monkeypatch):
    # The real tracer, with a backend that needs no C++ compiler.
    graphs, compile_ = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model: compile_(model, backend=lambda graph, _: graphs.append(1) or graph)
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


def test_modules_imported_beside_the_users_file_are_kept_with_it(project):
    Path("beside_parts.py").write_text("SIZE = 1")
    add_parts("import beside_parts")
    assert sorted(file.name for file in (train().folder / "code").iterdir()) == [
        "beside_parts.py",
        "parts.py",
    ]


@pytest.mark.parametrize("optimizer", ["{optimizer: SGD}", "{optimizer: AdamW, optimizer_args: {lr: 0.01}}"])
def test_a_fused_optimizer_skips_by_itself_what_the_host_would(project, optimizer):
    every_first = [
        "points.class=Watched",
        "points.size=160",
        "points.poison=[0, 20]",
        "train.data_loader.shuffle=false",
    ]
    settings = [*every_first, "structure.builder.model.norm=true", f"train.scheduler={optimizer}"]
    plain, fused = train(*settings), train(*settings, "train.scheduler.optimizer_args.fused=true")
    for name in ("last.weight", "norm.running_var", "norm.num_batches_tracked"):
        torch.testing.assert_close(
            weights(fused.folder)[name], weights(plain.folder)[name], rtol=1e-3, atol=1e-4
        )
    assert (fused.folder / "output.log").read_text().count("update skipped") == 6
    # Two of these three steps are spoilt, and the host still hands each to the kernel.
    counts = operations(*settings, "train.scheduler.optimizer_args.fused=true", "train.steps=3")
    assert counts["aten::_fused_sgd_"] + counts["aten::_fused_adamw_"] == 3


def test_an_optimizers_own_hooks_are_called(project):
    add_parts("""
        class Counting:
            def before_train(self, trainer):
                trainer.optimizers[""].register_step_post_hook(lambda *_: trainer.record("hooked", 1))
    """)
    assert train("hooks=[Counting]").history[-2]["hooked"] == 1
