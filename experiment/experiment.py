"""The top level of an experiment file, and the checks that span several of its sections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from concern.config.markers import Objection, Role
from concern.errors import suggest
from concern.file_names import safe_name
from concern.interval import Duration
from concern.logger import Logger
from data.classes import match_classes, unite_classes
from data.loading.loader import DataLoader
from data.loading.several_feed import SeveralLoaders
from data.loading.stream_cuts import keep_cuts_apart
from data.splitting import split_objections
from experiment.distributed.devices import validate_device_name
from experiment.evaluation.settings import ValidationSettings
from experiment.run.home import run_of_config_file
from experiment.task import Task
from experiment.task_table import check_task_name
from experiment.training.hooks import Hook, hook_mistakes, leftover_callbacks
from experiment.training.settings import TrainSettings
from experiment.training.trainer import Trainer
from structure.structure import Structure


def check_folder_name(text: str) -> str:
    """Return `text` if `safe_name` leaves it unchanged as a folder's name, and otherwise raise ValueError."""
    if safe_name(text) != text:
        raise ValueError(f"it names a folder, so use a name such as `{safe_name(text)}`")
    return text


FolderName = Annotated[str, AfterValidator(check_folder_name)]
TaskName = Annotated[str, AfterValidator(check_task_name)]


@dataclass(kw_only=True)
class Experiment:
    """Everything that a run depends on.

    Args:
        structure: The model, and how its outputs are decoded, scored and drawn.
        train: The data, the optimizer and the length of training.
        validation: What is scored during training.
        evaluation: What is scored after training, and by `labrig eval`.
        logger: Where runs are kept and how they report.
        trainer: A subclass of Trainer, to change the step.
        task: The kind of model, for `predict` and `export`; by default what the model's classes declare.
        hooks: Objects whose methods are called at fixed points of the training loop.
        seed: The seed from which all randomness is derived.
        name: The name of the runs' folder; by default the file's stem.
        tag: A suffix for the name of the runs' folder.
        version: The number of the run; by default the next, or the newest to resume or score.
        load_root: The folder that replaces `$load_root$` in the file's values.
        not_secret: The keys whose values labrig takes for secrets by mistake, and is to store as they are.
        unchecked: The keys whose values go to a library as they are, whatever its annotations say.
        device: The device to run on. `auto` is CUDA if it is available, and otherwise the CPU.
        precision: The precision of the forward pass.
        tf32: Whether a GPU may round float32 to TF32; by default only in convolutions, as in torch.
        channels_last: Keep 2D convolutions' weights, and so their outputs, in the layout that GPUs prefer.
        threads: The number of CPU threads; by default torch's choice, or the number in the checkpoint.
        cudnn_benchmark: Let cuDNN pick its fastest algorithms, whose results may not be reproducible.
        hang_timeout: If the run makes no progress for this long, end it and print each process's step and
            stack.
        debug: A toy-sized run, kept apart under the tag `debug`.
        fast_dev_run: Two steps through every stage, saving nothing.
        cmd: The command-line flags, for components written for DB (the DBNet authors' project); labrig fills
            it in.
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
    not_secret: Sequence[str] = ()
    unchecked: Sequence[str] = ()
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

    def __post_init__(self) -> None:
        """Make the scored datasets agree with the training data on class numbers and on a stream's cut."""
        if self.train is None:
            return
        loaders = self.loaders()
        training = {name: loader for name, loader in loaders.items() if is_training(name)}
        scored = {name: loader for name, loader in loaders.items() if not is_training(name)}
        datasets = {name: loader.dataset for name, loader in training.items()}
        has_named_batches = getattr(self.train.data_loader, "named", True)
        if not has_named_batches:  # The model cannot tell the loaders' batches apart.
            unite_classes(datasets.values())
        numberings = [unite_classes([dataset]) for dataset in datasets.values()]
        for name, loader in scored.items():
            match_classes(loader.dataset, numberings, name)
        keep_cuts_apart(training, scored)

    def loaders(self) -> dict[str, DataLoader]:
        """Return each built loader that has a dataset, by a name such as `train` or `validation.dev`.

        Several training loaders have names such as `train.real`.
        """
        loaders: dict[str, Any] = {}
        if self.train and isinstance(self.train.data_loader, DataLoader | SeveralLoaders):
            for name, loader in self.train.data_loader.by_name().items():
                loaders[f"train.{name}" if name else "train"] = loader
        for title, section in (("validation", self.validation), ("evaluation", self.evaluation)):
            for name, loader in section.data_loaders.items() if section else ():
                loaders[f"{title}.{name}"] = loader
        return {
            name: loader
            for name, loader in loaders.items()
            if isinstance(loader, DataLoader) and loader.dataset is not None
        }

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield an objection for each conflict between sections of the experiment file."""
        yield from scoring_objections(arguments)
        yield from hook_objections(arguments)
        yield from training_objections(arguments)

    @property
    def max_batches(self) -> int | None:
        """The maximum number of batches that a debug run takes from each dataset, or None for a normal run.

        A debug run also stops after `2 * max_batches` steps.
        """
        if self.fast_dev_run:
            return 1
        return 2 if self.debug else None


def is_training(loader_name: str) -> bool:
    """Return whether a name from `Experiment.loaders` is that of a training loader."""
    return loader_name.partition(".")[0] == "train"


def value_at(arguments: dict[str, Any], first_key: str, *inner_keys: str) -> Any:
    """Return the checked value that the file gives at a path of keys, or None if it gives none.

    `arguments` holds the file's top-level sections, which are not built yet. For example,
    `value_at(arguments, "train", "epochs")` returns `train.epochs`.
    """
    value = arguments.get(first_key)
    for key in inner_keys:
        value = getattr(value, "arguments", {}).get(key)
    return value


def scoring_objections(arguments: dict[str, Any]) -> Iterator[Objection]:
    """Yield an objection for each conflict that involves the `validation` or `evaluation` section.

    Examples are early stopping without a validation loader, and `visualize` without a visualizer.
    """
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
    """Yield an objection for each hook method that has a wrong name or a wrong signature.

    A leftover method of a Lightning or transformers callback gets only a warning if the hook may call it, or
    in a run's config.yaml, so that the run still opens.
    """
    for hook in arguments.get("hooks", ()):
        for problem, fix in hook_mistakes(hook.component):
            yield Objection(hook, problem, fix)
        for problem, fix, is_sure in leftover_callbacks(hook.component):
            file = hook.origin.source.path
            is_stored = bool(file and run_of_config_file(file))
            yield Objection(hook, problem, fix, is_warning=is_stored or not is_sure)


def training_objections(arguments: dict[str, Any]) -> Iterator[Objection]:
    """Yield an objection if `train` needs an optimizer, half precision or a `plot` method that is missing."""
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
