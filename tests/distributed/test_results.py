"""What several processes compute. The experiments run once, in groups that the tests share."""

import json
import shutil
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch

import labrig
from tests.distributed.support import assert_close_weights, job, process_count, run, together
from tests.support import (
    AUTO,
    FIXTURES,
    HARD,
    add_parts,
    assert_same_run,
    checkpoint,
    rows,
    same,
    train,
    variant,
    weights,
)

pytestmark = pytest.mark.xdist_group("groups")

PARTS = """
    import torch.distributed as dist

    import labrig
    from experiment.distributed import gradients

    gradients.BUCKET_BYTES = 64  # so that even these models have several buckets

    class Branching(Net):
        '''One branch serves a single sample, and one never runs.'''

        def __init__(self, width: int):
            super().__init__(width)
            self.rare, self.idle = nn.Linear(2, 2), nn.Linear(2, 2)
            self.table = nn.Embedding(200, 2, sparse=True)

        def forward(self, batch, training=True):
            logits = super().forward(batch, training=False) + self.table(batch["index"])
            if (rare := batch["index"] == 5).any():
                logits = logits + self.rare(batch["x"]) * rare[:, None]
            return (nn.functional.cross_entropy(logits, batch["y"]), logits) if training else logits

    class Stream:
        def __iter__(self):
            points = Points(45)
            return (points[index] for index in range(45))

    class Ordered(Accuracy):
        def validate_measure(self, batch, output):
            return [batch["index"].tolist(), super().validate_measure(batch, output), output.sum()]

        def gather_measure(self, raws, logger):
            order = [index for raw in raws for index in raw[0]]
            scores = super().gather_measure([raw[1] for raw in raws], logger)
            return scores | {"in_order": order == list(range(len(order))), "sum": sum(raw[2] for raw in raws)}

    class Named:
        def represent(self, batch, pred):
            return pred

        def result_files(self, batch, output):
            yield "same.txt", str(int(batch["index"][0]))

        def visualize(self, batch, output, interested):
            return {f"from_{int(batch['index'][0])}": np.uint8([[[255, 0, 0]]])}

    class ByHand(labrig.Trainer):
        def train_step(self, batches):
            self.optimizers[""].zero_grad()
            self.model(batches[0])[0].backward()
            self.optimizers[""].step()

    class Clipping(labrig.Trainer):
        '''Uses its gradients in another way at each step. Every way but the last ends with clipping.'''

        def loss(self, batches):
            return self.model(batches[0])[0]

        def plain(self, batches, parameters):
            self.loss(batches).backward()

        def accumulated(self, batches, parameters):
            for _ in range(2):
                self.loss(batches).backward()
                if self.process_index == 0:
                    assert parameters[0].grad.isfinite().all()

        def kept(self, batches, parameters):
            self.loss(batches).backward()
            first = [one.grad for one in parameters]
            self.optimizers[""].zero_grad()
            (3 * self.loss(batches)).backward()
            for one, earlier in zip(parameters, first):
                one.grad = one.grad.clamp(-0.05, 0.05) + earlier.square()

        def assigned(self, batches, parameters):
            for one, gradient in zip(parameters, torch.autograd.grad(self.loss(batches), parameters)):
                one.grad = gradient

        def alone(self, batches, parameters):
            if self.process_index == self.process_count - 1:
                (1e3 * sum(one.square().sum() for one in parameters)).backward()

        def managed(self, batches, parameters):
            super().train_step(batches)

        def train_step(self, batches):
            optimizer, parameters = self.optimizers[""], list(self.model.parameters())
            ways = [self.plain, self.accumulated, self.kept, self.assigned, self.alone, self.managed]

            def closure():
                (loss := self.loss(batches)).backward()
                return loss

            optimizer.zero_grad()
            if (turn := self.step % (len(ways) + 1)) == len(ways):
                assert len({*gathered(optimizer.step(closure).item())}) == 1
            else:
                ways[turn](batches, parameters)
                nn.utils.clip_grad_norm_(parameters, 0.1)
                optimizer.step()

    def gathered(value):
        values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
        if dist.is_initialized():
            dist.all_gather_object(values, value)
        return values

    class Messages:
        '''Counts the sums of floats in each step.'''

        def before_step(self, trainer):
            self.count, self.original = 0, dist.all_reduce
            dist.all_reduce = self.counting

        def counting(self, tensor, **options):
            self.count += tensor.is_floating_point()
            return self.original(tensor, **options)

        def after_step(self, trainer):
            dist.all_reduce = self.original
            trainer.record("messages", self.count)

    class GradientNorm:
        def after_backward(self, trainer):
            trainer.record("norm", trainer.model.last.weight.grad.norm())

    class OwnCount:
        '''State that differs between processes, and an end that only the last one asks for.'''

        total = 0

        def after_step(self, trainer):
            self.total += trainer.process_index + torch.rand(()).item()
            trainer.record("total", self.total)
            if trainer.step == 10 and trainer.process_index == trainer.process_count - 1:
                trainer.stop("enough")

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]
"""
LOGGED = ["train.epochs=1", "logger.log_interval=10", "validation.interval=10", "structure.measurer=Ordered"]
ALIKE = {
    "plain": [],
    "uneven": [
        "points.size=41",
        "train.epochs=5",
        "train.data_loader.drop_last=false",
        "train.accumulate=4",
        "train.clip_norm=0.5",
    ],
    "unused": [
        "structure.builder.model={class: Branching, width: 8}",
        "train.scheduler.optimizer_args.momentum=0",
    ],
    "norm": ["structure.builder.model.norm=true", "train.sync_batch_norm=true"],
    "stream": ["train.data_loader.dataset=Stream", "validation.data_loaders.dev.dataset=Stream"],
    "by_hand": ["trainer=ByHand"],
    "clipped_by_hand": ["trainer=Clipping", "points.size=140", "train.data_loader.batch_size=7"],
    "nan": ["points.class=Watched", "points.size=160", "points.poison=[7]"],
    "parts": [
        "train.scheduler.parts={body: {parameters: [first], optimizer: SGD, learning_rate: LinearLR}}",
        "train.frozen=[first]",
        "train.unfreeze={first: 5}",
        "hooks=[GradientNorm]",
    ],
}
DRAWN = ["structure.representer=Named", "structure.visualizer=Named"]
WATCHED = ["points.class=Watched", "points.size=160", "train.epochs=1", "hooks=[Interrupt]"]


def scoring(count, size):
    """The weights of one run with BatchNorm, on so many samples."""
    model = ["structure.builder.model.norm=true", f"evaluation.resume={run('norm_1')}", *LOGGED, *DRAWN]
    loader = f"validation.data_loaders.dev={{dataset: {{class: Points, size: {size}}}, batch_size: 2}}"
    return job("any", *model, loader, evaluate={"result_dir": f"scored/{count}_{size}", "visualize": True})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    with chdir(folder):
        add_parts(PARTS)
        hard = str(variant(HARD.replace("[Interrupt]", "[Interrupt, OwnCount]")))
        for name, overrides in ALIKE.items():
            train(f"name={name}_1", *LOGGED, *overrides)
        for size in (1, 11):
            alone = scoring(1, size)
            labrig.load("points.yaml", alone["overrides"]).evaluate(**alone["evaluate"])
        for count in (2, 3):
            only_two = [
                job("shrunk", *WATCHED, "points.log=seen.txt", stop_at=7),
                job("messages_1", "hooks=[Messages]", "train.steps=2"),
                job("messages_4", "hooks=[Messages]", "train.steps=2", "train.accumulate=4"),
                job(
                    "clock",
                    "train.epochs=1",
                    "validation.interval=0.005s",
                    "train.model_saver.save_interval=0.01s",
                ),
                job(
                    "norms",
                    "structure.builder.model.norm=true",
                    "train.ema=0.5",
                    "validation.visualize=true",
                    *LOGGED,
                    *DRAWN,
                ),
            ]
            together(
                count,
                *(job(f"{name}_{count}", *LOGGED, *overrides) for name, overrides in ALIKE.items()),
                *(scoring(count, size) for size in (1, 11)),
                job(f"straight_{count}", "train.data_loader.batch_size=7", file=hard),
                *(
                    job(f"stopped_{count}", "train.data_loader.batch_size=7", AUTO, file=hard, stop_at=step)
                    for step in (1, 5, 7, None)
                ),
                *(only_two if count == 2 else ()),
            )
    return folder


@pytest.fixture(autouse=True)
def inside(finished, monkeypatch):
    monkeypatch.chdir(finished)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", ALIKE)
def test_the_number_of_processes_changes_only_the_rounding(name, count):
    assert process_count(f"{name}_{count}") == count
    assert_close_weights(f"{name}_1", f"{name}_{count}")
    for alone, shared in zip(rows(run(f"{name}_1")), rows(run(f"{name}_{count}")), strict=True):
        assert shared.pop("split") == alone.pop("split")
        assert shared == pytest.approx(alone, rel=1e-3, abs=1e-4)
        assert all(shared.get(key) == alone.get(key) for key in ("count", "accuracy"))


def test_each_of_101_samples_counts_once_and_in_order():
    for count in (1, 2, 3):
        assert {(row["count"], row["in_order"]) for row in rows(run(f"plain_{count}"), "dev")} == {(101, 1)}


@pytest.mark.parametrize("size", [1, 11])
def test_scores_and_files_are_the_same_however_the_samples_are_dealt(size):
    def outcome(count):
        folder = Path(f"scored/{count}_{size}")
        files = {str(one.relative_to(folder)): one.read_bytes() for one in folder.rglob("*.*")}
        assert {*json.loads(files.pop(".labrig-results"))} == files.keys()
        return json.loads(files.pop("scores.json"))["scores"], files

    scores, files = outcome(1)
    assert scores["dev"]["count"] == size and len(files) == size + 1
    assert outcome(2) == outcome(3) == (scores, files)


def test_all_processes_validate_with_the_saved_statistics():
    overrides = ["name=norms", "structure.builder.model.norm=true", *LOGGED]
    alone = labrig.load("points.yaml", overrides).evaluate().scores["dev"]
    assert alone.items() <= rows(run("norms"), "dev")[-1].items()
    assert len(list((run("norms") / "visualize" / "step_20").iterdir())) == 8


@pytest.mark.parametrize("count", [2, 3])
def test_a_signal_to_one_process_stops_all_and_resuming_changes_no_bit(count):
    assert_same_run(run(f"straight_{count}"), run(f"stopped_{count}"))
    facts = json.loads((run(f"stopped_{count}") / "run.json").read_text())
    assert [start["step"] for start in facts["resumed"]] == [1, 5, 7]
    assert (facts["step"], facts["stopped_by"], facts["processes"]) == (10, "enough", count)


def test_a_run_of_two_processes_goes_on_in_one():
    assert checkpoint(run("shrunk") / "model" / "model_epoch_0_minibatch_7")["progress"]["next_sample"] == 56
    train("name=shrunk", *WATCHED, "points.log=seen.txt", AUTO)
    assert Counter(np.loadtxt("seen.txt", int).tolist()) == Counter(range(160))
    train("name=unshrunk", *WATCHED)
    assert_close_weights("shrunk", "unshrunk")
    assert rows(run("shrunk"), "train") == [pytest.approx(row) for row in rows(run("unshrunk"), "train")]


def test_a_nan_in_one_process_is_skipped_by_all_and_told_once():
    warnings = [
        line for line in (run("nan_3") / "output.log").read_text().splitlines() if "update skipped" in line
    ]
    assert len(warnings) == 1
    assert all("7" in line.rpartition("samples ")[2].split(", ") for line in warnings)
    assert all(torch.isfinite(one).all() for one in weights(run("nan_3")).values())


def test_gradients_are_exchanged_once_in_an_accumulated_step():
    assert (
        rows(run("messages_1"), "train")[0]["messages"] == rows(run("messages_4"), "train")[0]["messages"] > 0
    )


def test_intervals_by_the_clock_are_decided_together():
    assert same(weights(run("clock")), weights(run("plain_2")))
    assert len(rows(run("clock"), "dev")) > 1
