from pathlib import Path

import pytest
import torch

import labrig
from tests.optim.support import small
from tests.support import AUTO, Start, add_parts, column, resumed_at, same, train, weights

PARTS = """
    def note(*words):
        with open("calls.txt", "a") as file:
            print(*words, file=file)

    class Noting:
        def before_epoch(self, trainer):
            note("before", trainer.epoch, trainer.step)

        def after_epoch(self, trainer):
            note("after", trainer.epoch, trainer.step)

    class Stream:
        def __iter__(self):
            points = Points(24)
            return (points[index] for index in range(24))

    class OnDisk(Points):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return sample | {"x": sample["x"] * float(Path("scale.txt").read_text())}

    class Rewriting:
        def before_epoch(self, trainer):
            time.sleep(0.05)  # in which workers could read ahead
            Path("scale.txt").write_text(str(trainer.epoch + 1))
"""
CALLS = [
    line for epoch in range(4) for line in (f"before {epoch} {3 * epoch}", f"after {epoch} {3 * epoch + 3}")
]


def calls():
    return Path("calls.txt").read_text().splitlines()


@pytest.mark.parametrize("stop", [3, 4])
@pytest.mark.parametrize("dataset", ["^points", "{class: Stream}"])
def test_each_epoch_begins_and_ends_once_over_a_stop_and_resume(stopped_at, stop, dataset):
    add_parts(PARTS)
    file, data = small(""), f"train.data_loader.dataset={dataset}"
    stopped_at(stop, "hooks=[Interrupt, Noting]", data, file=file)
    assert resumed_at(train(AUTO, "hooks=[Noting]", data, file=file).folder) == [stop]
    assert calls() == CALLS


def test_a_stop_between_before_epoch_and_its_first_step_does_not_call_it_again(project):
    class Failing:
        def before_epoch(self, trainer):
            if trainer.epoch == 1:
                Path("scale.txt").unlink()

    add_parts(PARTS)
    Path("scale.txt").write_text("1")
    file, settings = (
        small(""),
        {"train.data_loader.dataset": {"class": "OnDisk", "size": 24}, "validation": None},
    )
    with pytest.raises(FileNotFoundError):
        labrig.load(file, settings | {"hooks": ["Noting", Failing()]}).train()
    Path("scale.txt").write_text("1")
    labrig.load(file, settings | {"hooks": ["Noting"], "train.checkpoint.resume": "auto"}).train()
    assert calls() == CALLS


def test_an_epoch_that_a_larger_batch_ends_still_gets_its_hooks(stopped_at):
    add_parts(PARTS)
    stopped_at(2, "hooks=[Interrupt, Noting]", file=small(""))
    train(AUTO, "hooks=[Noting]", "train.data_loader.batch_size=12", "train.epochs=2", file=small(""))
    assert calls() == ["before 0 0", "after 0 2", "before 1 2", "after 1 4"]


def test_workers_read_nothing_of_an_epoch_before_its_hook(project):
    add_parts(PARTS)
    settings = ["hooks=[Rewriting]", "points={class: OnDisk, size: 24}"]
    alone, helped = (train(*settings, f"train.data_loader.num_workers={n}", file=small("")) for n in (0, 1))
    assert same(weights(alone.folder), weights(helped.folder))


CURRICULUM = """
    class Noise:
        level = 0

    class Noisy(Points):
        def __init__(self, size: int):
            super().__init__(size)
            self.noise, self.shift, self.transform = Noise(), 0, torch.clone
        def __getitem__(self, index):
            x = self.transform(self.x[index]) * (1 + self.noise.level) + self.shift
            return super().__getitem__(index) | {"x": x}

    class Curriculum:
        def before_epoch(self, trainer):
            trainer.settings.data_loader.dataset.noise.level = trainer.epoch
        def after_epoch(self, trainer):
            trainer.settings.data_loader.dataset.shift += 1

    class Swap:
        def before_epoch(self, trainer):
            if trainer.epoch >= 1:
                trainer.settings.data_loader.dataset.transform = torch.neg

    class SwapAgain(Swap):
        before_train = Swap.before_epoch
"""


def test_what_a_hook_sets_on_the_dataset_between_epochs_survives_a_resume_or_stops_it(stopped_at):
    add_parts(CURRICULUM)
    words = ["points={class: Noisy, size: 24}", "train.epochs=3"]
    straight = train(*words, "hooks=[Curriculum, Swap]", "tag=straight")
    stopped_at(4, *words, "hooks=[Interrupt, Curriculum, Swap]")
    with pytest.raises(labrig.InputError, match=r"had set `Noisy\.transform`.*`before_train`"):
        train(*words, AUTO, "hooks=[Curriculum, Swap]")
    resumed = train(*words, AUTO, "hooks=[Curriculum, SwapAgain]")
    assert same(weights(straight.folder), weights(resumed.folder)) and resumed_at(resumed.folder)[-1] == 4


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_after_backward_sees_the_whole_gradient_before_clipping_and_may_change_it(project, precision):
    class Masking:
        def after_backward(self, trainer):
            trainer.model.first.weight.grad.zero_()
            trainer.record(
                "seen", torch.nn.utils.get_total_norm([one.grad for one in trainer.model.parameters()])
            )

    start = Start()
    file = small("accumulate: 3\nclip_norm: 0.01")
    result = labrig.load(file, {"hooks": [start, Masking()], "precision": precision}).train()
    assert column(result, "seen") == pytest.approx(column(result, "grad_norm"))
    assert min(column(result, "seen")) > 0.01
    assert torch.equal(weights(result.folder)["first.weight"], start.model.first.weight)
