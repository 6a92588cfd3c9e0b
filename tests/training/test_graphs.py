"""`cuda_graph` must change no bit of a run. Without a GPU, the graphs are simulated."""

import io
import logging
from functools import partial
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from concern.errors import InputError
from experiment.optim.kernels import float32_rates
from experiment.training import device_step, hook_count
from experiment.training.graphs import source_lines, step
from experiment.training.graphs.cuda import capturer_for
from experiment.training.graphs.host_state import HostSnapshot
from experiment.training.graphs.replayer import Replayer
from tests.support import (
    AUTO,
    HARD,
    add_parts,
    assert_same_run,
    log,
    only_mistake,
    resumed_at,
    train,
    variant,
    weights,
)
from tests.training.simulated_graphs import SimulatedCapturer

GRAPH = "train.cuda_graph=true"
FUSED = "train.scheduler={optimizer: AdamW, optimizer_args: {lr: 0.01, fused: true}}"
SHORT = ["train.steps=24", "validation.interval=10", "logger.log_interval=5"]
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.fixture(autouse=True)
def replays(project, monkeypatch):
    """The number of replays of the passes, of the update and of the average."""
    if not ON_GPU:
        monkeypatch.setattr("experiment.training.graphs.cuda.capturer_for", SimulatedCapturer)
        monkeypatch.setattr(device_step, "rounding_of_rates", lambda device: float32_rates)
        monkeypatch.setattr(source_lines, "is_user_file", lambda filename: filename.endswith("parts.py"))
    counts, replay = dict.fromkeys(("CapturedPasses", "StepOutput", "NoneType"), 0), Replayer.replay

    def counted(replayer):
        counts[type(replayer.result).__name__] += 1
        return replay(replayer)

    monkeypatch.setattr(Replayer, "replay", counted)
    return counts.values()


def messages_of_same_run(*overrides, file="points.yaml"):
    eager = train("name=eager", *overrides, file=file)
    graphed = train("name=graphed", GRAPH, *overrides, file=file)
    assert_same_run(eager.folder, graphed.folder)
    return [
        line.partition("`cuda_graph`: ")[2]
        for line in log(graphed.folder).splitlines()
        if "`cuda_graph`" in line
    ]


def with_model(body, setup="pass"):
    """Net, with this line before its forward pass."""
    add_parts(f"""
        import sys

        SETTINGS = {{"scale": 1.0}}

        class Changed(Net):
            def __init__(self, width: int):
                super().__init__(width)
                self.scale, self.calls, self.seen = 1.0, 0, []
                {setup}

            def forward(self, batch, training=True):
                scale = self.scale * SETTINGS["scale"]
                if training:
                    {body}
                return super().forward({{"x": batch["x"] * scale, "y": batch["y"]}}, training)
    """)
    return ["structure.builder.model={class: Changed, width: 8}", FUSED, *SHORT]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"] if ON_GPU else ["fp32"])
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_all_of_a_step_is_replayed_and_resumes_with_the_eager_bits(replays, stopped_at, precision, optimizer):
    momentum = ", momentum: 0.9" if optimizer == "SGD" else ""
    settings = [
        f"train.scheduler.optimizer={optimizer}",
        f"train.scheduler.optimizer_args={{lr: 0.01, fused: true{momentum}}}",
        f"precision={precision}",
        "points.size=72",
        "train.epochs=6",
        "train.clip_norm=0.5",
    ]
    file = variant(HARD.replace("{learning_rate:", "{optimizer: Adam, learning_rate:"))
    assert messages_of_same_run(*settings, file=file) == []
    assert min(replays) >= 14
    stopped_at(7, GRAPH, *settings, file=file)
    resumed = train(AUTO, GRAPH, *settings, file=file)
    assert resumed_at(resumed.folder) == [7]
    assert_same_run(resumed.folder, "workspace/eager/version_0")


def test_a_replay_skips_a_nan_and_names_its_samples(replays):
    poisoned = ["points={class: Watched, size: 160, poison: [7]}", "structure.builder.model.norm=true"]
    assert messages_of_same_run(FUSED, *poisoned) == []
    assert log(Path("workspace/graphed/version_0")).count("update skipped") == 3
    assert list(replays) == [58, 57, 0]


def test_each_shape_has_its_graph_up_to_the_limit(replays, monkeypatch):
    settings = [FUSED, "points.size=28", "train.data_loader.drop_last=false", "train.epochs=6"]
    assert messages_of_same_run(*settings) == []
    assert next(iter(replays)) == 24 - 2 * 2
    monkeypatch.setattr(step, "MAX_GRAPHS", 1)
    result = train(GRAPH, *settings)
    assert "others run eagerly" in log(result.folder)
    assert_same_run(result.folder, "workspace/eager/version_0")


def test_the_batches_weights_may_differ_between_replays(replays):
    add_parts("""
        class Counting(Net):
            def loss_count(self, batch):
                return batch["y"].sum() + 1
    """)
    model = "structure.builder.model={class: Counting, width: 8}"
    assert messages_of_same_run(FUSED, model, "train.accumulate=2", *SHORT) == []
    assert list(replays) == [22, 21, 0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["train.scheduler={optimizer: RMSprop}"], "not a fused SGD"),
        (
            [FUSED, "train.scheduler.learning_rate={class: OneCycleLR, max_lr: 0.1}"],
            "['betas']` keeps changing",
        ),
        ([FUSED, "hooks=[Halve]"], "`after_backward`"),
    ],
)
def test_an_update_that_cannot_be_captured_follows_replayed_passes(replays, settings, reason):
    add_parts("""
        class Halve:
            def after_backward(self, trainer):
                trainer.model.last.weight.grad /= trainer.step + 1
    """)
    (message,) = messages_of_same_run(*settings, *SHORT)
    assert "the update runs eagerly" in message and reason in message
    assert list(replays) == [22, 0, 0]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("scale = batch['x'].max().item()", "`scale = batch['x'].max().item()` waits for the GPU"),
        ("print('forward')", "`print('forward')` prints"),
        ("sys.stdout.writelines([])", "writes to a file"),
        ("self.calls += 1", "the step changes `model.calls`"),
        ("self.seen.append(batch['x'].mean())", "the step changes `model.seen`"),
        ("SETTINGS['scale'] *= 0.9", "SETTINGS['scale']`"),
        ("scale = random.random()", "Python's `random`"),
        ("scale = np.random.rand()", "`numpy.random`"),
    ],
)
def test_what_a_replay_would_skip_is_named_and_still_happens(replays, body, cause):
    overrides = with_model(body, setup="SETTINGS['scale'] = 1.0")
    (message,) = messages_of_same_run(*overrides)
    assert "the step runs eagerly" in message and cause in message
    if cause.startswith("`") and body in cause:
        line = [one.strip() for one in Path("parts.py").read_text().splitlines()].index(body) + 1
        assert f"parts.py:{line}: " in message
    assert list(replays) == [0, 0, 0]


def test_a_wait_in_a_library_is_named_with_the_users_line_that_leads_to_it():
    setup = "self.mean = nn.BatchNorm1d(2, momentum=None)"
    (message,) = messages_of_same_run(*with_model("self.mean(batch['x'])", setup))
    line, _, route = message.partition(" waits for the GPU")
    assert "batchnorm.py:" in line and "num_batches_tracked" in line
    assert "parts.py:" in route and "`self.mean(batch['x'])`" in route


def test_a_scaled_update_without_the_check_for_nan_is_replayed(replays):
    """The optimizer is fused after its construction, as labrig does it on a GPU."""
    add_parts("""
        class Fuse:
            def before_train(self, trainer):
                trainer.optimizers[""].param_groups[0].update(fused=True, foreach=None)

            def before_step(self, trainer):
                trainer.model.scale_up.fill_(1e9 if trainer.step == 12 else 1)
    """)
    model, _, *length = with_model(
        "scale = self.scale_up", "self.register_buffer('scale_up', torch.ones(()))"
    )
    settings = [model, *length, "precision=fp16", "train.non_finite_limit=null", "hooks=[Fuse]"]
    assert messages_of_same_run(*settings, "train.scheduler={optimizer: AdamW}") == []
    assert list(replays) == [22, 21, 0]
    final_weights = weights("workspace/graphed/version_0")
    assert all(tensor.isfinite().all() for tensor in final_weights.values())  # The overflow was skipped.


@pytest.mark.parametrize(
    "change",
    [
        "model.scale = 0.5",
        "SETTINGS['scale'] = 0.5",
        "model.first.requires_grad_(False)",
        "model.first.weight.data = model.first.weight.data / 2",
        "model.last.register_forward_hook(lambda module, inputs, output: output / 2)",
        "trainer.optimizers[''].param_groups[0]['weight_decay'] = 0.5",
        "model.first.weight.register_hook(lambda gradient: gradient * 0)",
        "trainer.optimizers[''].state.clear()",
    ],
)
def test_a_hooks_change_is_captured_anew(replays, change):
    overrides = with_model("pass", setup="SETTINGS['scale'] = 1.0")
    add_parts(f"""
        class Change:
            def before_step(self, trainer):
                model = trainer.model
                if trainer.step == 12:
                    {change}
    """)
    assert messages_of_same_run(*overrides, "hooks=[Change]", "train.ema=0.9") == []
    assert min(replays) >= 18


def test_a_change_inside_an_object_of_torchs_is_captured_anew(replays):
    overrides = with_model(
        "scale = self.prior.scale",
        setup=f"self.prior = torch.distributions.Normal(torch.zeros((), device={DEVICE!r}), 1.0)",
    )
    add_parts("""
        class Widen:
            def before_step(self, trainer):
                if trainer.step == 12:
                    trainer.model.prior.scale = trainer.model.prior.scale * 2
    """)
    assert messages_of_same_run(*overrides, "hooks=[Widen]") == []
    assert min(list(replays)[:2]) >= 18


class Holder(torch.nn.Linear):
    """A model with objects that change as it runs, though its result does not depend on them."""

    def __init__(self):
        super().__init__(2, 2)
        self.handle = self.register_forward_hook(lambda module, inputs, output: None)
        self.log, self.bar = logging.getLogger("holder"), tqdm(file=io.StringIO())
        self.optimizer = torch.optim.SGD(self.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.autocast = torch.autocast("cpu")

    @torch.enable_grad()
    def forward(self, x):
        with self.autocast:
            return torch.ops.aten.relu.default(super().forward(x))


def test_the_state_of_the_compiler_and_of_exempt_objects_is_no_change():
    model = Holder()
    compiled = torch.compile(model, backend="aot_eager")

    def take_step():
        compiled(torch.ones(2)).sum().backward()
        model.optimizer.step()
        model.schedule.step()
        model.bar.update()
        model(torch.ones(3, 2))  # Validation runs without the compiler.

    take_step()
    snapshot = HostSnapshot({"compute_loss": partial(compiled)}, torch.device("cpu"))
    take_step()
    model.log.isEnabledFor(logging.INFO)
    assert snapshot.find_change() is None and not snapshot.has_new_hooks()
    model.in_features = 3
    assert snapshot.find_change().endswith(".in_features")


def test_a_torch_whose_hooks_cannot_be_counted_is_refused(monkeypatch):
    monkeypatch.setattr(hook_count, "RemovableHandle", lambda hooks: object())
    with pytest.raises(InputError, match="cannot tell when a hook is registered"):
        train(GRAPH)


def test_a_value_that_changes_at_each_step_is_named_unless_it_is_a_buffer(replays):
    overrides = with_model(
        "scale = scale * self.factor", setup="self.register_buffer('factor', torch.ones(()))"
    )
    add_parts("""
        class Anneal:
            def __init__(self, in_place: bool):
                self.in_place = in_place

            def before_step(self, trainer):
                if self.in_place:
                    trainer.model.factor.fill_(0.9**trainer.step)
                else:
                    trainer.model.scale = 0.9**trainer.step
    """)
    (message,) = messages_of_same_run(*overrides, "hooks=[{class: Anneal, in_place: false}]")
    assert "`model.scale` keeps changing" in message
    assert messages_of_same_run(*overrides, "hooks=[{class: Anneal, in_place: true}]") == []
    assert list(replays) == [22, 21, 0]


@pytest.mark.parametrize(
    ("body", "least"), [("pass", 22), ("scale = 2.0 if batch['kind'][0] == 'odd' else 1.0", 12)]
)
def test_only_the_plain_values_that_the_model_reads_tell_batches_apart(replays, body, least):
    overrides = with_model(body)
    add_parts("""
        class Named(Points):
            def collate(self, samples):
                batch = torch.utils.data.default_collate(samples)
                names = [str(one["index"]) for one in samples]
                return {**batch, "names": names, "kind": ["odd" if samples[0]["index"] % 2 else "even"]}
    """)
    assert messages_of_same_run(*overrides, "points={class: Named, size: 160}") == []
    assert next(iter(replays)) >= least


@pytest.mark.parametrize(
    ("factor", "cause"), [("(1 + self.step)", "reads the step"), ("factor", "steps were all unlike")]
)
def test_a_trainers_loss_may_depend_on_the_step(replays, monkeypatch, factor, cause):
    monkeypatch.setattr(step, "MAX_UNLIKE_STEPS", 20)
    add_parts(f"""
        import labrig

        class Ramp(labrig.Trainer):
            def train_step(self, batches):
                factor = 1 + self.step
                self.optimize(batches, lambda batch: self.model(batch)[0] * {factor})
    """)
    (message,) = messages_of_same_run(FUSED, "trainer=Ramp", *SHORT)
    assert cause in message and list(replays) == [0, 0, 0]


def with_train_step(body):
    add_parts(f"""
        import labrig

        class Own(labrig.Trainer):
            def build_optimizers(self):
                layers = self.model.first, self.model.last
                first, last = (torch.optim.Adam(one.parameters(), fused=True) for one in layers)
                return dict(first=first, last=last)

            def plain(self, batch):
                return self.model(batch)

            def doubling(self, batch):
                batch.get("alias", batch["x"]).mul_(2)
                return self.model(batch)

            def replacing(self, batch):
                batch["x"] = batch["x"] * 2
                return self.model(batch)

            def train_step(self, batches):
                last = self.optimizers["last"]
                {body}
    """)
    return ["trainer=Own", "train.accumulate=2", "train.steps=12", "validation.enabled=false"]


@pytest.mark.parametrize(
    "body",
    [
        "self.optimize(batches, self.doubling, 'first'); self.optimize(batches, self.plain, 'last')",
        "self.optimize([dict(one, alias=one['x']) for one in batches], self.doubling, 'first')",
        "self.optimize(batches, self.plain, 'first'); self.step % 3 or (last.step(), last.zero_grad())",
    ],
)
def test_a_replay_leaves_the_batches_and_other_gradients_as_an_eager_step_does(replays, body):
    assert messages_of_same_run(*with_train_step(body)) == []
    assert next(iter(replays)) >= 8


@pytest.mark.parametrize(
    ("x", "loss", "cause"),
    [
        ("one['x']", "replacing", "replaces or removes items of its batch"),
        ("one['x'] * self.model.first.bias.sum()", "plain", "`batch['x']` requires a gradient"),
        ("one['x'].repeat(1, 2)[:, :2]", "plain", "`batch['x']` is not contiguous"),
    ],
)
def test_a_batch_that_a_copy_cannot_stand_for_is_named(replays, x, loss, cause):
    body = f"self.optimize([dict(one, x={x}) for one in batches], self.{loss}, 'first')"
    (message,) = messages_of_same_run(*with_train_step(body))
    assert cause in message and list(replays) == [0, 0, 0]


def test_both_updates_of_the_gan_are_replayed(replays):
    settings = ["train.steps=12", "validation.enabled=false", "structure.visualizer=null"]
    assert messages_of_same_run(*settings, "train.scheduler.optimizer_args.fused=true", file="gan") == []
    assert min(list(replays)[:2]) >= 12


def test_on_a_cpu_the_key_is_ignored_with_a_notice(monkeypatch, replays):
    monkeypatch.setattr("experiment.training.graphs.cuda.capturer_for", capturer_for)
    result = train(GRAPH, "device=cpu", "train.steps=4")
    assert "`cuda_graph` is ignored, as the device is cpu" in log(result.folder)
    assert list(replays) == [0, 0, 0]


def test_a_compiled_model_cannot_have_graphs_of_its_own_too():
    assert "makes CUDA graphs of its own" in only_mistake(
        "points.yaml", GRAPH, "train.compile={mode: reduce-overhead}"
    )


def test_the_passes_of_half_precision_weights_are_replayed(replays):
    setup = "self.last.bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())"
    (message,) = messages_of_same_run(*with_model("pass", setup))
    assert "the update runs eagerly: weights in half precision" in message
    assert next(iter(replays)) >= 14
