"""The root of an experiment file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from concern.config.slots import Objection, Role
from concern.errors import suggest
from concern.files import safe_name
from concern.interval import Duration
from concern.logger import Logger
from data.splitting import split_objections
from experiment.distributed.devices import validate_device_name
from experiment.evaluation.settings import ValidationSettings
from experiment.task import Task
from experiment.task_table import check_task_name
from experiment.training.hooks import Hook, hook_mistakes, leftover_callbacks
from experiment.training.settings import TrainSettings
from experiment.training.trainer import Trainer
from structure.structure import Structure


def check_folder_name(text: str) -> str:
    """Return the text if it can name a folder on any system, and otherwise raise ValueError."""
    if safe_name(text) != text:
        raise ValueError(f"it names a folder, so use a name such as `{safe_name(text)}`")
    return text


FolderName = Annotated[str, AfterValidator(check_folder_name)]
TaskName = Annotated[str, AfterValidator(check_task_name)]


@dataclass(kw_only=True)
class Experiment:
    """Everything that a run depends on.

    Args:
        structure: The model and how it is judged.
        train: The data, the optimizer and the length of training.
        validation: What is scored during training.
        evaluation: What is scored after it, and by `labrig eval`.
        logger: Where runs are kept and how they report.
        trainer: A subclass of Trainer, to change the step.
        task: What `predict` and `export` treat the model as; by default what its classes declare.
        hooks: Called at a few points of the loop.
        seed: All randomness is derived from it.
        name: The name of the runs' folder; by default the file's stem.
        tag: Added to that name.
        version: The number of the run; by default the next, or the newest to resume or score.
        load_root: What `$load_root$` stands for.
        device: `auto` is CUDA where there is any, or else the CPU.
        precision: Of the forward pass.
        tf32: Whether a GPU may round float32 to TF32; by default as in torch, for convolutions alone.
        channels_last: Keep 2D convolutions' weights, and so their outputs, in the layout that GPUs prefer.
        threads: Torch's CPU threads; by default its own choice, or the checkpoint's.
        cudnn_benchmark: Let cuDNN pick its fastest algorithms, which need not repeat their results.
        hang_timeout: End the run, with each process's step and stack, if it stands still for this long.
        debug: A toy-sized run, kept apart under the tag `debug`.
        fast_dev_run: Two steps through every stage, saving nothing.
        cmd: The flags that DB-style components receive; labrig fills it in.
    """

    structure: Structure
    train: TrainSettings | None = None
    validation: ValidationSettings | None = None
    evaluation: ValidationSettings | None = None
    logger: Logger = field(default_factory=Logger)
    trainer: Annotated[Trainer, Role("trainer")] = field(default_factory=Trainer)
    hooks: Sequence[Annotated[Hook, Role("hook")]] = ()
    task: TaskName | Annotated[Task, Role("task")] | None = None
    seed: NonNegativeInt = 0
    name: FolderName | None = None
    tag: FolderName | None = None
    version: NonNegativeInt | None = None
    load_root: Path = Path("datasets")
    device: Annotated[str, AfterValidator(validate_device_name)] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool | None = None
    channels_last: bool = False
    threads: PositiveInt | None = None
    cudnn_benchmark: bool = False
    hang_timeout: Duration | None = None
    debug: bool = False
    fast_dev_run: bool = False
    cmd: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield the mistakes in which the file's sections do not fit together."""
        yield from scoring_objections(arguments)
        yield from hook_objections(arguments)
        yield from training_objections(arguments)

    @property
    def max_batches(self) -> int | None:
        """The most batches that a debug run takes from each dataset, or None for an ordinary run.

        Such a run also stops after twice as many steps.
        """
        if self.fast_dev_run:
            return 1
        return 2 if self.debug else None


def value_at(arguments: dict[str, Any], first_key: str, *inner_keys: str) -> Any:
    """Return the checked value that the file gives at a path of keys, or None if it gives none."""
    value = arguments.get(first_key)
    for key in inner_keys:
        value = getattr(value, "arguments", {}).get(key)
    return value


def scoring_objections(arguments: dict[str, Any]) -> Iterator[Objection]:
    """Yield the mistakes in what `validation` and `evaluation` need from, or give to, the other sections."""
    value = partial(value_at, arguments)
    for keys in (("early_stopping",), ("model_saver", "monitor"), ("model_saver", "best_only")):
        if value("train", *keys) and not value("validation", "data_loaders"):
            yield Objection("train", f"`{keys[-1]}` needs scores to follow", "add `validation.data_loaders`")
    trains_on_data = value("train", "data_loader", "dataset") or value("train", "data_loader", "loaders")
    for section in ("validation", "evaluation"):
        if value(section, "visualize") and not value("structure", "visualizer"):
            yield Objection(section, "`visualize` needs a visualizer", "add `structure.visualizer`")
        loaders = value(section, "data_loaders")
        for name, loader in (loaders or {}).items():
            if "dataset" not in loader.arguments and trains_on_data:
                other_names = [other_name for other_name in loaders if other_name != name]
                fix = suggest(name, other_names, "add one, or `dataset: null` if the model draws its own")
                yield Objection(loader, f"the loader `{name}` has no `dataset`", fix)
        yield from split_objections(value("train", "data_loader"), loaders)


def hook_objections(arguments: dict[str, Any]) -> Iterator[Objection]:
    """Yield the mistakes in the hooks' methods, and a warning for each method that labrig
    would never call.
    """
    for hook in arguments.get("hooks", ()):
        for problem, fix in hook_mistakes(hook.component):
            yield Objection(hook, problem, fix)
        for problem, fix in leftover_callbacks(hook.component):
            yield Objection(hook, problem, fix, is_warning=True)


def training_objections(arguments: dict[str, Any]) -> Iterator[Objection]:
    """Yield the mistakes in what `train` needs from the trainer, the precision and the visualizer."""
    value = partial(value_at, arguments)
    trainer = getattr(arguments.get("trainer"), "component", Trainer)
    needs_optimizer = getattr(trainer, "build_optimizers", None) is Trainer.build_optimizers
    has_optimizer = value("train", "scheduler", "optimizer") or value("train", "scheduler", "parts")
    if value("train") and needs_optimizer and not has_optimizer:
        problem = f"{trainer.__name__} has no `build_optimizers` of its own, and the file names no optimizer"
        yield Objection("train", problem, "add `scheduler: {optimizer: …}`")
    if value("train", "sharding", "mixed_precision") and value("precision") in (None, "fp32"):
        yield Objection("train", "`sharding.mixed_precision` needs a half precision", "add `precision: bf16`")
    if value("train", "plot_interval"):
        visualizer = getattr(value("structure", "visualizer"), "component", None)
        if not hasattr(visualizer, "plot"):
            yield Objection("train", "`plot_interval` needs a visualizer with `plot(model)`", "add one")
