"""Starting from checkpoints that Lightning itself wrote."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

import labrig
from experiment.config import ExperimentConfig
from tests.fixtures.parts import Net, Points
from tests.support import RUN, log, same, train, weights

pytestmark = pytest.mark.xdist_group("hub")

UNCHANGED = ("train.scheduler.optimizer_args.lr=0", "train.steps=1")


class Marker:
    """Unpickling one leaves a file behind."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def fitted_by_lightning(parts, settings=None):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters(logger=False)
            for name, part in parts.items():
                self.add_module(name, part)

        def training_step(self, batch):
            return next(self.children())(batch)[0]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", default_root_dir="lightning", **quiet)
    trainer.fit(Task(settings), torch.utils.data.DataLoader(Points(16), 8))
    return Path(trainer.checkpoint_callback.best_model_path)


@pytest.mark.parametrize("settings", [None, Namespace(root=Path("data"), marker=Marker())], ids=bool)
def test_the_model_is_found_under_its_prefix_and_no_object_is_unpickled(project, settings):
    net = Net(32)
    net.last.weight = nn.Parameter(torch.randn(40, 2).t()[:, 8:])  # with an offset and strides
    file = fitted_by_lightning({"net": net, "probe": nn.Linear(1, 1)}, settings)
    Path("unpickled").unlink(missing_ok=True)  # Lightning copies the settings
    train(f"train.checkpoint.weights='{file}'", *UNCHANGED)
    assert same(weights(RUN), net.state_dict())
    assert "the prefix `net.`" in log() and "probe.weight" in log()
    assert ("Python objects, which are skipped" in log()) == bool(settings)
    assert same(labrig.load_model(file, "points.yaml").state_dict(), net.state_dict())
    assert not Path("unpickled").exists()


def test_two_models_that_fit_equally_well_are_not_guessed_between(project):
    file = fitted_by_lightning({"student": Net(32), "teacher": Net(32)})
    with pytest.raises(labrig.InputError, match=r"under `student\.` and `teacher\.`"):
        train(f"train.checkpoint.weights='{file}'")


def test_a_damaged_checkpoint_is_refused(project):
    net = Net(32)
    file = fitted_by_lightning({"net": net}, Namespace(root=Path("data")))
    weight = net.first.weight.detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(labrig.InputError, match="damaged"):
        train(f"train.checkpoint.weights='{file}'")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e4m3fn], ids=str)
def test_other_precisions_and_compiled_names_are_read_among_objects(project, dtype):
    state = {name: one.to(dtype) for name, one in Net(32).state_dict().items()}
    named = {f"model._orig_mod.{name}": one for name, one in state.items()}
    torch.save({"state_dict": named, "hyper_parameters": Namespace(rate=1)}, "other.ckpt")
    train("train.checkpoint.weights=other.ckpt", *UNCHANGED)
    assert same(weights(RUN), {name: one.float() for name, one in state.items()})


def test_only_a_callbacks_own_methods_get_a_warning(project):
    from lightning.pytorch import Callback
    from transformers import TrainerCallback

    class Ported(Callback, TrainerCallback):
        def after_step(self, trainer): ...
        def on_step_end(self, args, state, control): ...

    (warning,) = ExperimentConfig("points.yaml", {"hooks": [Ported()]}).document.warnings
    assert warning.fix == "move its code to `after_step`, or rename it if the hook calls it itself"
