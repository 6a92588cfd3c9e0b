"""A run starts from the model of another, also through wrappers, and records that parent."""

import hashlib
import shutil

import pytest
import torch

import labrig
from concern.errors import InputError
from experiment.provenance.record import MadeFrom, records_of
from tests.support import AUTO, RUN, add_parts, checkpoint, command, same, train, weights

pytestmark = pytest.mark.usefixtures("project")
STILL = ("train.steps=1", "train.scheduler.optimizer_args.lr=0")
BATCH = {"x": torch.linspace(-2, 2, 16).view(8, 2)}
WRAPPERS = """
    class Outer(nn.Module):
        def __init__(self, width: int, twice: bool = False):
            super().__init__()
            self.backbone = Net(width)
            self.teacher = Net(width) if twice else None
        def forward(self, batch, training=True):
            return self.backbone(batch, training)

    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.extra = base, nn.Parameter(torch.zeros(1))
        def forward(self, inputs):
            return self.base(inputs) + self.extra

    class OwnAdapters(Net):
        def __init__(self, width: int):
            super().__init__(width)
            self.first = Adapted(self.first)
            nn.utils.parametrize.register_parametrization(self.last, "weight", nn.Identity())
"""


def child_of(source, *overrides, **options):
    return train("name=child", f"train.checkpoint.weights={source}", *overrides, **options)


def answers(run):
    return labrig.load_model(run)(BATCH, training=False)


def test_each_stage_records_its_parent_and_a_resume_keeps_it():
    train("train.steps=3")
    second = child_of(RUN, "train.steps=2").folder
    third = child_of(second / "model/best", *STILL).folder
    assert records_of(RUN)[0].parent is None
    final = (RUN / "model/final").absolute()
    first = {"path": str(final), "step": 3, "sha256": hashlib.sha256(final.read_bytes()).hexdigest()}
    parent = records_of(third)[0].parent
    assert (parent["step"], parent["parent"]) == (2, first | {"parent": None})
    assert same(weights(third), weights(second))

    shutil.rmtree(second)
    child_of(second / "model/best", AUTO, "train.steps=2")
    assert records_of(third)[1].parent == MadeFrom.read(checkpoint(third / "model/final")).parent == parent


def test_a_run_gives_its_best_if_it_kept_only_that_and_nothing_if_unfinished(stopped_at):
    stopped_at(25)
    with pytest.raises(InputError, match=r"status: stopped.*--weights .*minibatch_25"):
        child_of(RUN)
    train(AUTO, "train.model_saver.best_only=true")
    assert records_of(child_of(RUN, *STILL).folder)[0].parent["path"].endswith("best")


def test_a_repeat_says_that_the_parent_has_changed(capsys):
    train("train.steps=3")
    child = child_of(RUN, *STILL).folder
    train(AUTO, "train.steps=5")
    labrig.load(child).train()
    assert "has changed since the run that is repeated" in capsys.readouterr().err


def test_a_second_parent_is_refused():
    assert (
        "takes one value"
        in command("train", "points.yaml", "--weights", "a", "--weights", "b", status=2).stderr
    )


@pytest.mark.parametrize("wrapper", ["Outer", "OwnAdapters"])
def test_weights_go_into_a_wrapper(wrapper):
    add_parts(WRAPPERS)
    train("train.steps=9")
    child = child_of(RUN, *STILL, f"structure.builder.model={{class: {wrapper}, width: 32}}")
    assert torch.equal(answers(child.folder), answers(RUN))


def test_weights_come_out_of_a_wrapper_and_two_places_are_refused():
    add_parts(WRAPPERS)
    train("train.steps=9", "structure.builder.model={class: Outer, width: 32}")
    plain = child_of(RUN, *STILL).folder
    assert torch.equal(answers(plain), answers(RUN))
    with pytest.raises(InputError, match=r"equally well.*backbone.*teacher"):
        child_of(plain, "structure.builder.model={class: Outer, width: 32, twice: true}")


@pytest.fixture
def lora():
    """A function that gives the override for a model with LoRA, from further options."""
    pytest.importorskip("peft")
    add_parts("""
        def with_lora(width: int, r: int = 2, lora_alpha: int = 8, dora: bool = False, head: bool = False,
                      init: str | None = None) -> nn.Module:
            import peft
            config = peft.LoraConfig(
                r=r, lora_alpha=lora_alpha, target_modules=["first"], use_dora=dora,
                modules_to_save=["last"] if head else None, init_lora_weights=init or True,
            )
            return peft.get_peft_model(Net(width), config)
    """)
    return lambda options="": f"structure.builder.model={{class: with_lora, width: 32, {options}}}"


@pytest.mark.parametrize("options", ["", "dora: true", "head: true"])
def test_lora_starts_as_its_parent_and_stands_without_it(lora, options):
    train("train.steps=9")
    expected = answers(RUN)
    child = child_of(RUN, *STILL, lora(options), "train.model_saver.trainable_only=true")
    shutil.rmtree(RUN)
    torch.testing.assert_close(answers(child.folder), expected)


@pytest.mark.parametrize("options", [None, "head: true", "r: 1", "head: true, lora_alpha: 1"])
def test_a_run_starts_as_its_lora_parent(lora, options, capsys):
    train("train.steps=9", lora("head: true"), "train.model_saver.trainable_only=true")
    model = [] if options is None else [lora(options)]
    child = child_of(RUN, *STILL, *model, "seed=5")
    torch.testing.assert_close(answers(child.folder), answers(RUN))
    assert ("merged the adapters" in capsys.readouterr().err) == (options != "head: true")


def test_adapters_are_never_dropped_or_spoilt(lora):
    train("train.steps=2", lora())
    shutil.copy(RUN / "model/final", "alone")
    with pytest.raises(InputError, match="name the run's folder"):
        child_of("alone")
    plain = child_of(RUN, *STILL).folder
    with pytest.raises(InputError, match="init_lora_weights: pissa"):
        child_of(plain, lora("init: pissa"))
