import pytest
import torch

from concern.errors import InputError
from experiment.model.modes import prepare_for_training
from tests.support import AUTO, RUN, add_parts, assert_same_run, checkpoint, column, log, train, weights

MODEL = "structure.builder.model={class: Mixed, width: 4, dropout: 0.5, norm: true}"


def modes(result):
    """As they are in training. The result's model is in eval mode."""
    assert not any(module.training for module in result.model.modules())
    prepare_for_training(result.model, [])
    return {name: module.training for name, module in result.model.named_children()}


def test_a_model_that_arrives_in_eval_mode_trains(project):
    add_parts("""
        class Mixed(Net):
            def __init__(self, **settings):
                super().__init__(**settings)
                self.first.requires_grad_(False)
                self.eval()
    """)
    assert all(modes(train(MODEL)).values())
    assert weights(RUN)["norm.num_batches_tracked"] == 60


@pytest.mark.parametrize("frozen", [True, False])
def test_a_part_built_in_eval_mode_stays_there_only_with_nothing_to_train(project, frozen):
    add_parts("""
        class Mixed(Net):
            def __init__(self, **settings):
                super().__init__(**settings)
                self.norm.eval()
                self.dropout = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
    """)
    result = train(MODEL, f"train.frozen={['dropout'] if frozen else []}")
    assert modes(result) == {"first": True, "norm": False, "dropout": not frozen, "last": True}
    assert ("`dropout` was built in eval mode" in log()) != frozen


@pytest.mark.parametrize("pattern", ["1", "1.0"])
def test_frozen_holds_a_norm_layer_without_parameters_in_an_ordinary_module(project, pattern):
    add_parts("""
        class Pairs(Points):
            def __getitem__(self, index):
                return self.x[index], self.y[index]

        def plain():
            return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2, affine=False)))
    """)
    builder = "structure.builder={model: {class: plain}, loss: CrossEntropyLoss}"
    train(
        "points={class: Pairs, size: 32}",
        builder,
        "validation=null",
        f"train.frozen=['{pattern}']",
    )
    assert weights(RUN)["1.0.running_mean"].eq(0).all()


THAWS = {
    "once": "if trainer.step == 4: first.requires_grad_(True); trainer.model.dropout.eval()",
    "a group, once": "if trainer.step == 4: add()",
    "a group, if it is missing": "if trainer.step >= 4 and len(optimizer.param_groups) == 1: add()",
    "a group, with a flag that is lost": "if trainer.step >= 4 and not self.done: add(); self.done = True",
}


@pytest.mark.parametrize("thaw", THAWS)
def test_what_a_hook_unfreezes_trains_on_schedule_and_resumes_exactly(project, stopped_at, thaw):
    add_parts(f"""
        class Thaw:
            done = False

            def before_step(self, trainer):
                first, optimizer = trainer.model.first, trainer.optimizers[""]

                def add():
                    first.requires_grad_(True)
                    optimizer.add_param_group({{"params": first.parameters(), "lr": 0.01}})

                {THAWS[thaw]}
    """)
    settings = [
        "hooks=[Thaw, Interrupt]",
        "structure.builder.model.dropout=0.5",
        "train.frozen=[first]",
        "train.scheduler.parameter_groups={first: {lr: 0.01}}",
        "train.scheduler.learning_rate={class: MultiStepLR, milestones: [1]}",
        "train.model_saver.save_interval=4",
    ]
    straight = train(*settings)
    early = checkpoint(straight.folder / "model/model_epoch_0_minibatch_4")["model"]
    assert not torch.equal(weights(straight.folder)["first.weight"], early["first.weight"])
    assert column(straight, "lr_1") == pytest.approx([0.001])
    stopped_at(7, *settings)
    assert_same_run(straight.folder, train(*settings, AUTO).folder)


@pytest.mark.parametrize(
    ("point", "ending"),
    [("after_epoch", "pass"), ("after_validation", "model.train()"), ("before_step", "model.train()")],
)
def test_a_hook_that_looks_at_the_model_in_eval_mode_changes_no_weight(project, point, ending):
    add_parts(f"""
        class Look:
            def {point}(self, trainer, scores=None):
                model = trainer.module.eval()
                model.first(torch.zeros(1, 2))
                {ending}

        class Mixed(Net):
            pass
    """)
    settings = [MODEL, "train.frozen=[norm]", "validation.interval=10"]
    plain, looked = weights(train(*settings).folder), weights(train(*settings, "hooks=[Look]").folder)
    torch.testing.assert_close(looked, plain, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("code", "frozen", "updates"),
    [
        ("model.eval()", [], 4),
        ("model.norm.eval(); look()", [], 4),
        ("model.eval(); look(); model.train(); model.norm.eval()", [], 4),
        ("model.eval(); look(); model.requires_grad_(True).train()", ["norm"], 56),
    ],
)
def test_a_mode_that_a_hook_chooses_lasts(project, code, frozen, updates):
    add_parts(f"""
        class Switch:
            def after_step(self, trainer):
                model = trainer.module
                look = lambda: model.first(torch.zeros(1, 2))
                if trainer.step == 4:
                    {code}

        class Mixed(Net):
            pass
    """)
    train(MODEL, "hooks=[Switch]", f"train.frozen={frozen}")
    assert weights(RUN)["norm.num_batches_tracked"] == updates


def test_a_gradient_that_no_optimizer_takes_gets_one_warning(project):
    add_parts("""
        class NewHead:
            def before_step(self, trainer):
                if trainer.step == 3:
                    trainer.model.last = nn.Linear(32, 2)
    """)
    train("hooks=[NewHead]", "logger.log_interval=5")
    assert log().count("no optimizer of the run has them: last.weight, last.bias") == 1


COMPARING = """
    import copy

    class Comparing(nn.Module):
        def __init__(self, dropout: float = 0.5, from_hub: bool = True, shift: float = 0, scale: float = 1):
            super().__init__()
            self.policy = nn.Sequential(nn.Linear(2, 8), nn.Dropout(dropout), nn.Linear(8, 2))
            self.policy.train(not from_hub)
            self.reference = copy.deepcopy(self.policy).eval().requires_grad_(False)
            self.reference[0].weight *= scale
            self.shift = shift

        def forward(self, batch, training=True):
            gap = self.policy(batch["x"]) - self.reference(batch["x"] + self.shift)
            return (gap.square().mean(), gap) if training else gap
"""


@pytest.mark.parametrize("compile", ["false", "{backend: eager}"])
def test_dropout_is_not_turned_on_in_a_model_that_is_compared_with_its_frozen_copy(project, compile):
    add_parts(COMPARING)
    with pytest.raises(InputError, match=r"dropout makes `policy` differ .*`train.modes: {policy: eval}`"):
        train("structure.builder.model=Comparing", f"train.compile={compile}")


@pytest.mark.parametrize(
    ("arguments", "modes", "is_equal", "is_told"),
    [
        ("", "{policy: eval}", True, False),
        ("", "{Dropout: eval}", True, False),
        ("", "{policy: train}", False, False),
        ("dropout: 0", "{}", True, False),
        ("shift: 1", "{}", False, False),
        ("scale: 2", "{}", False, False),
        ("from_hub: false", "{}", False, True),
    ],
)
def test_declared_modes_and_other_comparisons_train(project, arguments, modes, is_equal, is_told):
    add_parts(COMPARING)
    result = train(
        f"structure.builder.model={{class: Comparing, {arguments}}}", f"train.modes={modes}", "train.steps=1"
    )
    assert (column(result, "loss") == [0]) == is_equal
    assert ("turns it off" in log()) == is_told


def test_a_frozen_copy_is_compared_once_and_not_with_a_dry_run(project):
    add_parts(COMPARING)
    add_parts("""
        class Drawing(Comparing):
            def __init__(self):
                super().__init__(dropout=0)
                self.policy[0].register_forward_pre_hook(self.draw)

            def draw(self, layer, inputs):
                torch.rand(())  # LayerDrop draws even if it drops nothing.
    """)
    settings = ["train.steps=1", "train.accumulate=2", "train.data_loader.batch_size=2"]
    settings.append("train.data_loader.shuffle=false")
    assert column(train("structure.builder.model=Drawing", *settings), "loss") == [0]
    result = train("structure.builder.model={class: Comparing, from_hub: false}", *settings)
    assert log(result.folder).count("turns it off") == 1
