"""A seeded mix of awkward pieces and settings, trained by labrig with a stop and by a plain PyTorch loop."""

import random
import signal
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch.utils.data import TensorDataset

import labrig
from concern.seeding import seed_globals
from tests.model.pieces import PIECES, WIDTH, Chain

SAMPLES, BATCH = 20, 4
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.5},
    "AdamW": {"lr": 0.01, "eps": 1e-3},
    "RMSprop": {"lr": 0.003, "eps": 1e-3, "centered": True},
    "Adagrad": {"lr": 0.03, "eps": 1e-3},
}


@dataclass
class Mix:
    seed: int
    pieces: list[str]
    optimizer: str
    steps: int
    stop: int
    ema: float | None
    accumulate: int
    clip_norm: float | None
    frozen: str | None
    thaw: int | None  # the step before which a hook unfreezes it
    one_cycle: bool
    poisoned: int | None  # a sample whose target is NaN

    @classmethod
    def draw(cls, seed):
        rng, names = random.Random(seed), list(PIECES)
        pieces = list(dict.fromkeys([names[seed % len(names)], *rng.sample(names, rng.randint(1, 4))]))
        rng.shuffle(pieces)
        steps, frozen = rng.randint(4, 8), rng.choice([None, rng.choice(pieces), rng.choice(pieces)])
        return cls(
            seed=seed,
            pieces=pieces,
            optimizer=rng.choice(["SGD", "Adagrad"] if "sparse_embedding" in pieces else list(OPTIMIZERS)),
            steps=steps,
            stop=rng.randrange(1, steps),
            ema=rng.choice([None, 0.5, 0.99]),
            accumulate=rng.randint(1, 3),
            clip_norm=rng.choice([None, 0.3]),
            frozen=frozen,
            thaw=rng.choice([None, rng.randrange(steps)]) if frozen else None,
            one_cycle=rng.random() < 0.3,
            poisoned=rng.choice([None, None, rng.randrange(SAMPLES)]),
        )

    def model(self):
        torch.manual_seed(self.seed)
        return Chain(self.pieces)

    def data(self, poisoned=None):
        torch.manual_seed(self.seed + 1)
        x, target = torch.randn(2, SAMPLES, WIDTH)
        mask = (torch.rand(SAMPLES, WIDTH) < 0.6).float()
        mask[::BATCH, 0] = 1
        if poisoned is not None:
            target[poisoned] = torch.nan
        return TensorDataset(x, target, mask)


class Meddler:
    def __init__(self, mix):
        self.mix = mix

    def before_step(self, trainer):
        if trainer.step == self.mix.thaw:
            trainer.model.body.get_submodule(self.mix.frozen).requires_grad_(True)

    def after_step(self, trainer):
        if trainer.step == self.mix.stop:
            signal.raise_signal(signal.SIGUSR1)


def experiment(mix):
    one_cycle = {"class": "BuiltinLearningRate", "klass": "OneCycleLR", "kwargs": {"max_lr": 0.02}}
    return labrig.load(
        {
            "name": f"mix_{mix.seed}",
            "logger": {"level": "error"},
            "hooks": [Meddler(mix)],
            "structure": {"builder": {"model": mix.model()}},
            "train": {
                "data_loader": {"dataset": mix.data(mix.poisoned), "batch_size": BATCH, "shuffle": False},
                "scheduler": {
                    "optimizer": mix.optimizer,
                    "optimizer_args": OPTIMIZERS[mix.optimizer],
                    "learning_rate": one_cycle if mix.one_cycle else None,
                },
                "steps": mix.steps,
                "ema": mix.ema,
                "accumulate": mix.accumulate,
                "clip_norm": mix.clip_norm,
                "frozen": [f"body.{mix.frozen}"] if mix.frozen else [],
            },
            "validation": {
                "data_loaders": {"dev": {"dataset": mix.data(), "batch_size": SAMPLES}},
                "interval": 2,
            },
        }
    )


def set_modes(model, mix):
    model.train()
    if "teacher" in mix.pieces:
        model.body.teacher[2].eval()
    if mix.frozen:
        part = model.body.get_submodule(mix.frozen).requires_grad_(False)
        if mix.frozen == "from_a_hub":
            part[2].eval()
        for module in part.modules():
            if list(module.buffers()) and not list(module.children()):
                module.eval()


def averaged_tensors(model):
    statistics = [
        one for name, one in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    ]
    return [*model.parameters(), *statistics]


def clip(parameters, most):
    gradients = [one.grad for one in parameters if one.grad is not None]
    norm = torch.nn.utils.get_total_norm(
        [one.coalesce().values() if one.is_sparse else one for one in gradients]
    )
    torch.nn.utils.clip_grads_with_norm_(parameters, most, norm)


def train_plainly(mix):
    """The model as it is validated, and its state as it was trained."""
    model = mix.model()
    set_modes(model, mix)
    trained = [one for one in model.parameters() if one.requires_grad]
    masters = {one: one.detach().float() for one in model.parameters() if one.itemsize == 2}
    stepped = [masters.get(one, one) for one in trained]
    optimizer = getattr(torch.optim, mix.optimizer)(stepped, **OPTIMIZERS[mix.optimizer])
    scale = 1024 if any(one.dtype == torch.float16 for one in trained) else 1
    if mix.one_cycle:
        has_momentum = mix.optimizer != "Adagrad"
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.02, mix.steps, cycle_momentum=has_momentum
        )
    batches = list(torch.utils.data.DataLoader(mix.data(mix.poisoned), BATCH))
    epoch = [batches[start : start + mix.accumulate] for start in range(0, len(batches), mix.accumulate)]
    averages = None
    for step, group in enumerate(islice(cycle(epoch), mix.steps)):
        if step == mix.thaw:
            thawed = list(model.body.get_submodule(mix.frozen).requires_grad_(True).parameters())
            optimizer.add_param_group(
                optimizer.param_groups[0] | {"params": [masters.get(one, one) for one in thawed]}
            )
            trained += thawed
        seed_globals(0, "step", step)  # for dropout, which must draw the same
        buffers = {name: one.clone() for name, one in model.named_buffers()}
        model.zero_grad()
        total, losses = sum(batch[2].sum().item() for batch in group), []
        for batch in group:
            losses.append(model(batch)[0] * (batch[2].sum().item() / total))
            (losses[-1] * scale).backward()
        reached = [one for one in trained if one.grad is not None]
        if scale > 1:
            for one in reached:
                one.grad.data = (one.grad.float() if one in masters else one.grad) / scale
        if mix.clip_norm:
            clip(trained, mix.clip_norm)
        is_finite = all(one.isfinite().all() for one in [*losses, *(one.grad.to_dense() for one in reached)])
        if is_finite:
            for one, master in masters.items():
                master.grad = None if one.grad is None else one.grad.float()
            optimizer.step()
            for one, master in masters.items():
                one.detach().copy_(master)
        else:
            scale = max(scale / 2, 1)
            for name, now in list(model.named_buffers()):
                owner, _, leaf = name.rpartition(".")
                is_reshaped = name not in buffers or buffers[name].shape != now.shape
                if name in model.state_dict() or not is_reshaped:
                    setattr(model.get_submodule(owner), leaf, buffers.get(name))
        if mix.one_cycle and step + 1 < mix.steps:
            schedule.step()
        if mix.ema:
            now = [
                one.detach().float() if one.itemsize == 2 else one.detach() for one in averaged_tensors(model)
            ]
            pairs = zip(averages or now, now, strict=True)
            averages = [torch.where(one.isinf(), one, mean.lerp(one, 1 - mix.ema)) for mean, one in pairs]
    state = {name: one.clone() for name, one in tensors_of(model.state_dict()).items()}
    for tensor, average in zip(averaged_tensors(model), averages or (), strict=bool(averages)):
        tensor.detach().copy_(average)
    return model.eval(), state


def tensors_of(state):
    return {name: one.to_dense() for name, one in state.items() if torch.is_tensor(one)}


def check(seed):
    mix = Mix.draw(seed)
    stopped, resumed = experiment(mix).train(), experiment(mix).train()
    assert (stopped.step, resumed.step, resumed.folder) == (mix.stop, mix.steps, stopped.folder), mix
    saved = torch.load(resumed.checkpoint, weights_only=True)
    model, trained = train_plainly(mix)
    exactly = {"rtol": 0, "atol": 0, "msg": lambda message: f"{mix}\n{message}"}
    torch.testing.assert_close(tensors_of(saved.get("trained_model", saved["model"])), trained, **exactly)
    torch.testing.assert_close(tensors_of(saved["model"]), tensors_of(model.state_dict()), **exactly)
    with torch.no_grad():
        loss = model(mix.data().tensors)[0].item()
    for result in (resumed, experiment(mix).evaluate()):
        assert abs(result.scores["dev"]["loss"] - loss) <= 1e-6 * loss, (mix, result.scores, loss)
