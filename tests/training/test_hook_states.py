"""A resumed hook goes on as if the run had not stopped, however it keeps its state."""

import pytest

import labrig
from tests.support import (
    AUTO,
    add_parts,
    assert_same_run,
    checkpoint,
    column,
    log,
    resumed_at,
    train,
    variant,
)

PARTS = """
    from torch.optim.swa_utils import AveragedModel

    class Means:
        def __init__(self):
            self.count, self.means = 0, {}

        def after_step(self, trainer):
            self.count += 1
            for name, parameter in trainer.module.named_parameters():
                weights = parameter.detach().clone()
                self.means[name] = self.means.get(name, weights).lerp(weights, 1 / self.count)

        def after_train(self, trainer):
            trainer.module.load_state_dict(self.means)

    class Swa:
        def before_train(self, trainer):
            self.average = AveragedModel(trainer.module)
            self.file = open(os.devnull, "w")
            self.parameters = list(trainer.module.parameters())

        def after_step(self, trainer):
            self.average.update_parameters(trainer.module)
            trainer.record("size", sum(parameter.abs().sum().item() for parameter in self.parameters))

        def after_train(self, trainer):
            self.file.close()
            trainer.module.load_state_dict(self.average.module.state_dict())

    class DeclaredSwa(Swa):
        def state_dict(self):
            return self.average.state_dict()

        def load_state_dict(self, state):
            self.average.load_state_dict(state)

    class LateSwa(Swa):
        def before_train(self, trainer):
            self.average = AveragedModel(trainer.module) if os.environ.get("EARLY") else None

        def after_step(self, trainer):
            self.average = self.average or AveragedModel(trainer.module)
            self.average.update_parameters(trainer.module)

        def after_train(self, trainer):
            trainer.module.load_state_dict(self.average.module.state_dict())

    class Noise:
        def __init__(self, scale: float = 1.0):
            self.scale, self.rng = scale, np.random.default_rng(0)

        def before_train(self, trainer):
            self.total, self.headers = 0.0, {}

        def after_step(self, trainer):
            self.total += self.rng.random()
            trainer.record("total", self.total)
            trainer.record("scale", self.scale)
            self.api_token = f"renewed-{trainer.step}-4f9a1c7e"
            self.headers = {"X": f"Bearer {self.api_token}", "count": self.headers.get("count", 0) + 1}
            trainer.record("count", self.headers["count"])

    class Once:
        def before_train(self, trainer):
            self.is_done = False

        def before_step(self, trainer):
            if trainer.step >= 2 and not self.is_done:
                self.is_done = True
                self.act(trainer.module)

    class Thaw(Once):
        def before_train(self, trainer):
            super().before_train(trainer)
            next(trainer.module.parameters()).requires_grad_(False)

        def act(self, module):
            module.requires_grad_(True)
            next(layer for layer in module.modules() if isinstance(layer, nn.Dropout)).p = 0.5

    class GradientHook(Once):
        def act(self, module):
            next(module.parameters()).register_hook(torch.neg)

    class LateFile(Once):
        def act(self, module):
            self.file = open(os.devnull, "w")

        def after_train(self, trainer):
            self.file.close()

    class Keys(dict):
        __getattr__ = dict.__getitem__

    class Remade:
        def __init__(self):
            self.keys, self.lazy = Keys(), nn.LazyLinear(2)

        def after_step(self, trainer):
            self.loss, self.rng = nn.L1Loss(), np.random.default_rng(trainer.step)

    class SharedTensor:
        def before_train(self, trainer):
            self.scale = scale = torch.ones(())
            next(trainer.module.parameters()).register_hook(lambda gradient: gradient * scale)

        def after_step(self, trainer):
            self.scale *= -1.5

    class Teacher:
        def before_train(self, trainer):
            self.teacher, self.anchor = nn.Linear(9, 9), AveragedModel(trainer.module)
"""


@pytest.fixture
def file(project):
    add_parts(PARTS)
    return variant("""
        define: [{name: points, class: Points, size: 24}]
        train: {epochs: 2}
        structure: {builder: {model: {dropout: 0.1}}}
        validation: null
        logger: {log_interval: 1}
    """)


@pytest.mark.parametrize(
    "hook", ["Means", "Swa", "DeclaredSwa", "Noise", "Thaw", "GradientHook", "LateFile", "SharedTensor"]
)
def test_a_hook_keeps_its_state(file, stopped_at, hook):
    hooks = f"hooks=[{hook}, Interrupt]"
    straight = train(hooks, "name=straight", file=file)
    stopped_at(4, hooks, file=file)
    resumed = train(hooks, AUTO, file=file)
    assert resumed_at(resumed.folder) == [4]
    assert_same_run(straight.folder, resumed.folder)


def test_an_edit_of_a_hooks_argument_takes_effect_on_a_resume(file, stopped_at):
    stopped_at(4, "hooks=[Noise, Interrupt]", file=file)
    resumed = train("hooks=[{class: Noise, scale: 2}]", AUTO, file=file)
    assert column(resumed, "scale") == [1, 1, 1, 1, 2, 2]


def test_an_object_that_a_resume_cannot_make_stops_it_and_keeps_its_state(file, stopped_at, monkeypatch):
    hooks = "hooks=[LateSwa, Interrupt]"
    straight = train(hooks, "name=straight", file=file)
    stopped_at(4, hooks, file=file)
    with pytest.raises(labrig.InputError, match=r"LateSwa made its `average` .* make it in `before_train`"):
        train(hooks, AUTO, file=file)
    monkeypatch.setenv("EARLY", "1")
    resumed = train(hooks, AUTO, file=file)
    assert resumed_at(resumed.folder) == [4, 4]
    assert_same_run(straight.folder, resumed.folder)


def test_a_resume_goes_on_without_a_small_object_that_the_hook_makes_again(file, stopped_at):
    stopped_at(4, "hooks=[Remade, Interrupt]", file=file)
    resumed = train("hooks=[Remade]", AUTO, file=file)
    assert resumed.status == "finished" and resumed_at(resumed.folder) == [4]
    assert "Remade made its `rng` during training" in log(resumed.folder)
    assert "made its `loss`" not in log(resumed.folder)


def test_a_large_teacher_is_not_saved_but_a_copy_of_the_first_weights_is(file, monkeypatch):
    monkeypatch.setattr("experiment.checkpoints.attribute_state.LARGE_MODULE_BYTES", 1)
    saved = checkpoint(train("hooks=[Teacher]", file=file).checkpoint)["components"]["Teacher (attributes)"]
    assert [route[0] for route in saved] == ["anchor"]


def test_a_secret_that_a_hook_renews_is_not_saved(file):
    saved = train("hooks=[Noise]", file=file).checkpoint.read_bytes()
    assert b"Noise" in saved and b"renewed" not in saved
