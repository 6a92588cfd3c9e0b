"""Which score `best`, early stopping and plateau schedules follow, and which way is better."""

from pathlib import Path

import pytest
import torch

import labrig
from experiment.run.directions import known_mode
from tests.support import AUTO, RUN, add_parts, assert_same_run, checkpoint, log, saved, train

LOWER = """
    loss val_loss dice_loss eval-wer valMSE evalMSE mse@1 RMSE sMAPE l1 L2Error brier_score top5err test/CER
    errors NLLloss negative_log_likelihood false_positive_rate FID50 mean_absolute_error word_error_rate
"""
HIGHER = "accuracy top1_acc acc_top5 mIoU mAP@0.5 F1 macro_f1 f1_score fmeasure recall_mean recall_2 r2"
UNKNOWN = """
    answer lossless_ratio power score loss_scale error_free_rate true_negative miss far hit_error neg_loss
    distance_travelled 1-accuracy 1_accuracy -loss accuracy_drop neg_mean_squared_error steps_to_error entropy
"""
PARTS = """
    class Undeclared(Scripted):
        def __init__(self, scores: list[float], name: str = "score", higher: bool | dict | None = None):
            super().__init__(scores, name)
            self.main_metric, self.higher_is_better = None, higher

        def gather_measure(self, raws, logger):
            return super().gather_measure(raws, logger) | {"accuracy": self.turn, "cost": -self.turn}
"""


@pytest.fixture
def measurer(project):
    """Return the override for a measurer whose first score is the highest at step 20 and the lowest at 40."""
    add_parts(PARTS)
    return lambda keys="": f"structure.measurer={{class: Undeclared, scores: [3, 1, 2], {keys}}}"


def best_step(run=RUN):
    return checkpoint(run / "model/best")["progress"]["step"]


def test_a_direction_is_known_only_if_every_word_of_the_name_is():
    expected = dict.fromkeys(LOWER.split(), "min") | dict.fromkeys(HIGHER.split(), "max")
    expected |= dict.fromkeys(UNKNOWN.split())
    assert {name: known_mode(name) for name in expected} == expected


def test_the_first_score_and_its_known_direction_are_printed_defaults(measurer):
    train(measurer("name: val.MAPE"))
    assert best_step() == 40
    assert "`best` follows the lowest dev/val.MAPE\n" in log()
    assert "`val.MAPE` is the measurer's first score; `train.model_saver.monitor`" in log()
    assert "by default a lower `val.MAPE` is better; `train.model_saver.mode`" in log()


@pytest.mark.parametrize(
    ("keys", "override", "step"),
    [
        ("", "train.model_saver.mode=min", 40),
        ("higher: false", "seed=0", 40),
        ("name: loss, higher: {loss: true}", "seed=0", 20),
        ("higher: true", "train.model_saver.mode=min", 40),
        ("", "train.model_saver.monitor=accuracy", 60),
    ],
)
def test_the_file_or_the_measurer_gives_a_direction(measurer, keys, override, step):
    train(measurer(keys), override)
    assert best_step() == step


@pytest.mark.parametrize(
    ("keys", "override", "message"),
    [
        ("name: loss_scale", "seed=0", "`loss_scale` is better; set `train.model_saver.mode`"),
        ("higher: true", "train.model_saver.monitor=cost", "`cost` is better; set `train.model_saver.mode`"),
        ("", "train.model_saver.monitor=acuracy", "did you mean `accuracy`"),
        ("higher: true", "train.early_stopping={patience: 1, monitor: cost}", "`train.early_stopping.mode`"),
        (
            "higher: true",
            "train.scheduler.learning_rate={class: ReduceOnPlateau, monitor: cost}",
            "rate.mode",
        ),
        ("higher: true", "train.scheduler.learning_rate={class: ReduceLROnPlateau, monitor: cost}", "e.mode"),
    ],
)
def test_a_score_without_a_direction_stops_the_run_before_its_first_step(measurer, keys, override, message):
    with pytest.raises(labrig.InputError, match=message):
        train(measurer(keys), override)
    assert not RUN.exists()


@pytest.mark.parametrize("interval", ["1000", "100 epochs"])
def test_a_run_with_one_validation_needs_no_direction_until_it_has_more(measurer, interval):
    once = [measurer(), f"validation.interval={interval}", "train.steps=3"]
    assert train(*once).scores["dev"]["score"] == 3
    assert saved(RUN) == ["final"]
    assert "keeps no `best`" in log()
    with pytest.raises(labrig.InputError, match=r"set `train\.model_saver\.mode`"):
        train(*once, "validation.interval=4", "train.steps=6", AUTO)
    with pytest.raises(labrig.InputError, match=r"set `train\.model_saver\.mode`"):
        train(*once, "train.model_saver.best_only=true")


def test_followers_take_the_direction_of_best_or_their_own(measurer):
    plateau = "train.scheduler.learning_rate={class: ReduceLROnPlateau, monitor: cost, mode: max}"
    result = train(measurer(), "train.model_saver.mode=max", "train.early_stopping.patience=1", plateau)
    assert result.step == 40
    assert "ReduceLROnPlateau follows the highest dev/cost\n" in log()


def test_a_stream_is_not_read_early_and_its_run_is_saved_at_the_first_validation(measurer):
    add_parts("""
        class Once(torch.utils.data.IterableDataset):
            def __iter__(self):
                Path("read").touch(exist_ok=False)
                yield Points(1)[0]
    """)
    with pytest.raises(labrig.InputError, match=r"set `train\.model_saver\.mode`"):
        train(measurer(), "validation.data_loaders.dev.dataset={class: Once}")
    assert saved(RUN)[-1] == "model_epoch_0_minibatch_20"


def test_a_resumed_run_goes_on_in_the_direction_of_its_checkpoint(measurer, stopped_at):
    stopping = "train.early_stopping={patience: 5, monitor: cost}"
    stopped_at(25, measurer(), stopping, "train.early_stopping.mode=min", "train.model_saver.mode=min")
    train(measurer(), stopping, AUTO)
    assert best_step() == 40
    assert "afresh" not in log()


def test_the_dry_run_changes_no_state_of_the_data_the_model_or_the_measurer(project):
    add_parts("""
        CALLS = []

        class Drawing(Points):
            def __init__(self, size: int):
                super().__init__(size)
                self.rng = random.Random(0)

            def __getitem__(self, index):
                return super().__getitem__(index) | {"x": self.x[index] + self.rng.random()}

        class Counting(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.calls, self.rng = 0, torch.Generator().manual_seed(0)
                self.register_buffer("total", torch.zeros(()))

            def forward(self, batch, training=True):
                self.calls += 1
                self.total += torch.rand((), generator=self.rng)
                return super().forward(batch | {"x": batch["x"] + 1 / (self.calls + self.total)}, training)

        class Remembering:
            def validate_measure(self, batch, output):
                return batch["x"].sum()

            def gather_measure(self, raws, logger):
                Path("measured").open("a").write(".")
                CALLS.append(raws)
                return {"error": sum(raws) + len(CALLS)}

        class Forgetful:
            def before_train(self, trainer):
                Path("first_calls").open("a").write(str(len(CALLS)))

            def after_train(self, trainer):
                CALLS.clear()
    """)
    settings = ["structure={builder: {model: {class: Counting, width: 4}}, measurer: Remembering}"]
    settings += ["validation.data_loaders.dev.dataset={class: Drawing, size: 9}", "hooks=[Forgetful]"]
    without_dry_run = train(*settings, "train.model_saver.monitor=error")
    assert Path("measured").read_text() == "..."
    assert_same_run(train(*settings).folder, without_dry_run.folder)
    assert (Path("measured").read_text(), Path("first_calls").read_text()) == ("." * 7, "00")
    assert not torch.equal(without_dry_run.module.total, torch.zeros(()))
