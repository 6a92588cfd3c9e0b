import multiprocessing
import re
from pathlib import Path

import pytest

from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.rehearsal.rehearse import rehearse
from tests.forked import SERVER
from tests.support import add_parts, command

MODEL = "structure.builder.model={class: Faulty, width: 8}"
PLANTED = {
    "a schedule's counter": (
        """
        class Decay:
            def __init__(self):
                self.calls = 0

            def get_learning_rate(self, epoch, step):
                self.calls += 1
                return 0.1 / self.calls
        """,
        ["train.scheduler.learning_rate=Decay"],
        r"resumed .* the update .* at step 4.*\(Decay\): `calls` is 3 .* and 0 .* no `state_dict`",
    ),
    "a counter with a name that torch uses too": (
        """
        class Counting:
            state = 0

            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                pass

        class Decay(Counting):
            def after_step(self, trainer):
                self.state += 1
                trainer.model.last.bias.data.mul_(1 - 0.01 * self.state)
        """,
        ["hooks=[Decay]"],
        r"resumed .* \(Decay\): `state` is 3 before the stop and 0 after",
    ),
    "a layer's counter": (
        """
        class Annealed(nn.Module):
            passes = 0

            def forward(self, x):
                self.passes += self.training
                return x / (1 + self.passes)

        class Faulty(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.norm = Annealed()
        """,
        [MODEL],
        r"resumed .* the model's output .* step 4.*\(Faulty\): `norm.passes` is 3 .* `register_buffer`",
    ),
    "a dataset's own generator": (
        """
        class Jittered(Points):
            rng = np.random.default_rng(0)

            def __getitem__(self, index):
                return super().__getitem__(index) | {"x": self.x[index] + self.rng.random()}
        """,
        ["points={class: Jittered, size: 160}"],
        r"resumed .* the batch at step 4.*\(Jittered\): its own generator `rng` .* global generators",
    ),
    "data drawn with no seed": (
        """
        class Unseeded(Points):
            def __init__(self, size: int):
                super().__init__(size)
                self.x = torch.from_numpy(np.random.default_rng().random((size, 2), np.float32))
        """,
        ["points={class: Unseeded, size: 160}"],
        r"two straight runs .* the batch at step 1.*\(Unseeded\): `x` is built differently",
    ),
    "a sample that depends on the worker": (
        """
        class Sharded(Points):
            def __getitem__(self, index):
                return super().__getitem__(index - bool(torch.utils.data.get_worker_info()))
        """,
        ["points={class: Sharded, size: 160}"],
        r"resumed .* the batch at step 4.*\(Sharded\): .* `get_worker_info`",
    ),
}


@pytest.mark.parametrize("mistake", PLANTED)
def test_the_cause_of_a_planted_mistake_is_named(project, monkeypatch, mistake):
    code, overrides, expected = PLANTED[mistake]
    add_parts(code)
    # New processes still, but with torch imported. The next test starts them as users do.
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: SERVER)
    with pytest.raises(InputError, match=re.compile(expected, re.DOTALL)):
        list(rehearse(ExperimentConfig("points.yaml", overrides)))


def test_the_template_passes_with_no_warning_and_leaves_nothing(project):
    command("new", "mine")
    done = command("check", "mine/experiment.yaml", "--rehearse")
    assert "the bits agree up to step 7" in done.stdout
    assert re.search(r"a step takes [\d.]+ m?s, so the run's 620 steps .* its 5 validations", done.stdout)
    assert "warning" not in done.stdout + done.stderr
    assert not list(Path().rglob("workspace"))


def test_what_a_nights_run_would_show_is_reported_though_the_bits_agree(project, monkeypatch):
    add_parts("""
        import os
        import time
        import labrig

        class Faulty(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.spare = nn.Linear(2, 2)

            def forward(self, batch, training=True):
                return super().forward(batch | {"x": nn.functional.dropout(batch["x"])}, training)

        class Slow(Points):
            epoch = 0

            def set_epoch(self, epoch):
                self.epoch = epoch

            def __getitem__(self, index):
                time.sleep(2.5 * ((self.epoch, index) == (1, 0)))  # longer than a stop waits for data
                return super().__getitem__(index)

        class HeadOnly(labrig.Trainer):
            steps = 0
            process_id = os.getpid()

            def build_optimizers(self):
                return {"": self.settings.scheduler.create_optimizer(self.model.last)}

            def train_step(self, batches):
                self.steps += 1
                super().train_step(batches)

            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                pass
    """)
    overrides = [MODEL, "trainer=HeadOnly", "validation.loss=true", "train.data_loader.num_workers=1"]
    overrides += ["points={class: Slow, size: 160}"]
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: SERVER)
    report = "\n".join(rehearse(ExperimentConfig("points.yaml", overrides)))
    assert "a step takes" in report
    assert "no gradient reached spare.weight, spare.bias;" in report
    assert "no optimizer has first.weight, first.bias," in report
    assert "the validation differs when repeated with another seed (" in report
    assert "(HeadOnly): `steps` is 3 before the stop and 0 after the resume" in report
    assert "process_id" not in report
    assert "straight with num_workers=1" in report
