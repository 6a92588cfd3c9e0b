"""The `train` section of an experiment file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from concern.config.markers import Objection
from concern.interval import Duration, Interval
from concern.roles import DeviceProcess
from data.loading.loader import DataLoader, require_loader
from data.loading.several import MixedLoaders, ZippedLoaders
from data.processes.device import sample_processes_among
from experiment.checkpoints.settings import Checkpoint, ModelSaver
from experiment.optim.settings import OptimizerScheduler
from experiment.sharding.settings import Sharding, Strategy
from experiment.training.compiling import Compile, has_own_graphs
from experiment.training.stopping import EarlyStopping


def require_steps_or_epochs(moment: Interval) -> Interval:
    """Validate a value of `train.unfreeze`: return it if it is in steps or epochs, else raise ValueError."""
    if moment.unit not in ("step", "epoch"):
        raise ValueError("write a number of steps, or `2 epochs`")
    return moment


@dataclass(kw_only=True)
class TrainSettings:
    """How the model is trained. A step is one optimizer update.

    Args:
        data_loader: The training batches, of one loader or of several.
        device_processes: Transforms that are applied to each training batch, in order, on the device.
        scheduler: The optimizer and its learning rate. A Trainer that makes its own optimizers needs none.
        epochs: The length of the run, in passes over the data.
        steps: The length in steps, instead of `epochs`; the data is cycled.
        model_saver: Which checkpoints are kept.
        checkpoint: What to resume or fine-tune.
        accumulate: The number of batches whose gradients are accumulated in a step.
        clip_norm: The norm to which the gradient is clipped; the norm is then logged.
        non_finite_limit: How many steps in a row may be skipped for NaN or infinity before the run fails.
            null turns the check off.
        ema: The decay of an exponential moving average of the weights. The average is what is validated and
            saved.
        frozen: Modules or parameters that are not trained, by name or with `*`.
        unfreeze: Maps names of frozen parts to the number of steps or epochs after which they start to train.
        modes: Maps names or classes of modules to their mode during training. `eval` turns dropout off.
        activation_checkpointing: Modules that compute their activations again in the backward pass. True
            stands for the model's repeated blocks.
        sync_batch_norm: With several processes, BatchNorm takes its statistics over the whole batch.
        sharding: With several processes, shard the model with FSDP: `full`, `hybrid` or a mapping of options.
        compile: Train through torch.compile; true, or its arguments.
        cuda_graph: Capture the step as a CUDA graph and replay it, with bitwise identical results.
        early_stopping: End the run when validation stops improving.
        time_limit: Save and stop before this much time has passed since the start of the command.
        plot_interval: How often the visualizer's `plot` is called; by default with each validation.
        trace: Write a Chrome trace of a few early steps to `trace.json`.
    """

    data_loader: DataLoader | MixedLoaders | ZippedLoaders
    device_processes: Sequence[DeviceProcess] = ()
    scheduler: OptimizerScheduler = field(default_factory=OptimizerScheduler)
    epochs: PositiveInt = 10
    steps: PositiveInt | None = None
    model_saver: ModelSaver = field(default_factory=ModelSaver)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    accumulate: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    non_finite_limit: PositiveInt | None = 10
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    frozen: Sequence[str] = ()
    unfreeze: dict[str, Annotated[Interval, AfterValidator(require_steps_or_epochs)]] = field(
        default_factory=dict
    )
    modes: dict[str, Literal["train", "eval"]] = field(default_factory=dict)
    activation_checkpointing: bool | Sequence[str] = ()
    sync_batch_norm: bool = False
    sharding: Strategy | Sharding | None = None
    compile: bool | Compile = False
    cuda_graph: bool = False
    early_stopping: EarlyStopping | None = None
    time_limit: Duration | None = None
    plot_interval: Interval | None = None
    trace: bool = False

    alternatives = ("epochs", "steps")
    required_unless: ClassVar = {"scheduler": ("trainer",)}

    def __post_init__(self) -> None:
        """Raise an InputError if `data_loader` is a torch DataLoader, which labrig could not resume."""
        require_loader(self.data_loader, "data_loader")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection for each combination of keys in `train` that cannot work."""
        if arguments.get("cuda_graph") and has_own_graphs(getattr(arguments.get("compile"), "arguments", {})):
            problem = "so compiled, the model makes CUDA graphs of its own, which `cuda_graph` cannot capture"
            yield Objection("compile", problem, "leave `mode` out, or use `max-autotune-no-cudagraphs`")
        if (sharding := arguments.get("sharding")) and arguments.get("cuda_graph"):
            yield Objection(
                "cuda_graph", "a graph cannot capture a sharded model's messages", "remove one of the two"
            )
        if getattr(sharding, "arguments", {}).get("mixed_precision") and arguments.get("unfreeze"):
            problem = "FSDP fixes the dtype of a block's gradients at the start, when a frozen block has none"
            yield Objection("unfreeze", problem, "leave `sharding.mixed_precision` out")
        yield from sample_processes_among(arguments.get("device_processes", ()))
        loader = arguments["data_loader"]
        if (
            loader.component is DataLoader
            and not loader.arguments.get("dataset")
            and not arguments.get("steps")
        ):
            fix = "add `dataset`, or give `steps` if the model draws its own samples"
            yield Objection("data_loader", "DataLoader needs `dataset` for there to be epochs", fix)
