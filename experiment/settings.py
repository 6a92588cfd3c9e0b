"""The `train`, `validation` and `evaluation` sections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from concern.config.slots import Objection
from concern.interval import Duration, Interval
from data.loader import DataLoader
from experiment.monitor import EarlyStopping
from experiment.saver import ModelSaver
from experiment.scheduler import OptimizerScheduler


@dataclass(kw_only=True)
class Checkpoint:
    """What training starts from.

    Args:
        resume: `auto` for the newest run, or a checkpoint or run folder.
        weights: A checkpoint or state dict to fine-tune; whatever fits is loaded.
        start_epoch: The epoch to count from when there is no position to resume.
        start_iter: The same for the step.
    """

    resume: Literal["auto"] | Path | None = None
    weights: Path | None = None
    start_epoch: NonNegativeInt = 0
    start_iter: NonNegativeInt = 0


@dataclass(kw_only=True)
class TrainSettings:
    """How the model is trained. A step is one optimizer update.

    Args:
        data_loader: The training batches.
        scheduler: The optimizer and its learning rate.
        epochs: The length of the run.
        steps: The length in steps, in place of `epochs`; the data is cycled.
        model_saver: Which checkpoints are kept.
        checkpoint: What to resume or fine-tune.
        accumulate: Batches in a step.
        clip_norm: The largest norm of the gradient; the norm is then logged.
        non_finite_limit: Steps in a row that may be skipped for NaN or infinity; null turns the check off.
        ema: The decay of a moving average of the weights, which is then what is validated and saved.
        frozen: Modules or parameters that are not trained, by name or with `*`.
        sync_batch_norm: With several processes, BatchNorm takes its statistics over the whole batch.
        compile: Train through torch.compile.
        early_stopping: End the run when validation stops improving.
        time_limit: Save and stop before this much time has passed since the start of the command.
        plot_interval: How often the visualizer's `plot` is called; by default with each validation.
        trace: Write a Chrome trace of a few early steps to `trace.json`.
    """

    data_loader: DataLoader
    scheduler: OptimizerScheduler
    epochs: PositiveInt = 10
    steps: PositiveInt | None = None
    model_saver: ModelSaver = field(default_factory=ModelSaver)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    accumulate: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    non_finite_limit: PositiveInt | None = 10
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    frozen: Sequence[str] = ()
    sync_batch_norm: bool = False
    compile: bool = False
    early_stopping: EarlyStopping | None = None
    time_limit: Duration | None = None
    plot_interval: Interval | None = None
    trace: bool = False

    alternatives = ("epochs", "steps")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        loader = arguments["data_loader"]
        if (
            loader.component is DataLoader
            and not loader.arguments.get("dataset")
            and not arguments.get("steps")
        ):
            fix = "add `dataset`, or give `steps` if the model draws its own samples"
            yield Objection("data_loader", "DataLoader needs `dataset` for there to be epochs", fix)


@dataclass(kw_only=True)
class ValidationSettings:
    """What is scored, and when.

    Args:
        data_loaders: By name. The first gives the score that `best` follows.
        interval: How often; there is always a validation after the last step too.
        exempt: No validation up to this step.
        enabled: False skips this section in training.
        loss: Report the loss as well as the measurer's scores.
        visualize: Save the visualizer's pictures.
        max_pictures: The most that training saves for each loader each time.
        resume: The checkpoint that `labrig eval` scores: `final`, `best` or a path.
    """

    data_loaders: dict[str, DataLoader] = field(default_factory=dict)
    interval: Interval = Interval(100)
    exempt: int = -1
    enabled: bool = True
    loss: bool = False
    visualize: bool = False
    max_pictures: PositiveInt = 8
    resume: Literal["final", "best"] | Path | None = None

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if "train" in arguments.get("data_loaders", ()):
            problem = "`train` names the training losses in metrics.jsonl"
            yield Objection("data_loaders", problem, "call the loader `train_set`")


class EvaluationSettings(ValidationSettings):
    """What is scored after training, with the best checkpoint, and by `labrig eval`."""
