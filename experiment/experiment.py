"""The root of an experiment file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from concern.config.slots import Objection, Role
from concern.errors import suggest
from concern.files import safe_name
from concern.interval import Duration
from concern.logger import Logger
from data.splitting import leaking_folds
from experiment.distributed.devices import device_name
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.evaluator import Evaluator
from experiment.evaluation.settings import ValidationSettings
from experiment.training.hooks import Hook, hook_mistakes, leftover_callbacks
from experiment.training.settings import TrainSettings
from experiment.training.trainer import Trainer
from structure.structure import Structure


def folder_name(text: str) -> str:
    if safe_name(text) != text:
        raise ValueError(f"it names a folder, so use a name such as `{safe_name(text)}`")
    return text


FolderName = Annotated[str, AfterValidator(folder_name)]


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
    seed: NonNegativeInt = 0
    name: FolderName | None = None
    tag: FolderName | None = None
    version: NonNegativeInt | None = None
    load_root: Path = Path("datasets")
    device: Annotated[str, AfterValidator(device_name)] = "auto"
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
        def given(*keys: str) -> Any:
            value = arguments.get(keys[0])
            for key in keys[1:]:
                value = getattr(value, "arguments", {}).get(key)
            return value

        validates = given("validation", "data_loaders")
        for keys in (("early_stopping",), ("model_saver", "monitor"), ("model_saver", "best_only")):
            if given("train", *keys) and not validates:
                yield Objection(
                    "train", f"`{keys[-1]}` needs scores to follow", "add `validation.data_loaders`"
                )
        trains_on_data = given("train", "data_loader", "dataset") or given("train", "data_loader", "loaders")
        for section in ("validation", "evaluation"):
            if given(section, "visualize") and not given("structure", "visualizer"):
                yield Objection(section, "`visualize` needs a visualizer", "add `structure.visualizer`")
            for name, loader in (given(section, "data_loaders") or {}).items():
                if "dataset" not in loader.arguments and trains_on_data:
                    others = [one for one in given(section, "data_loaders") if one != name]
                    fix = suggest(name, others, "add one, or `dataset: null` if the model draws its own")
                    yield Objection(loader, f"the loader `{name}` has no `dataset`", fix)
            yield from leaking_folds(given("train", "data_loader"), given(section, "data_loaders"))
        for hook in arguments.get("hooks", ()):
            yield from (Objection(hook, *mistake) for mistake in hook_mistakes(hook.component))
            yield from (Objection(hook, *one, is_warning=True) for one in leftover_callbacks(hook.component))
        trainer = getattr(arguments.get("trainer"), "component", Trainer)
        needs_optimizer = getattr(trainer, "build_optimizers", None) is Trainer.build_optimizers
        has_optimizer = given("train", "scheduler", "optimizer") or given("train", "scheduler", "parts")
        if given("train") and needs_optimizer and not has_optimizer:
            problem = (
                f"{trainer.__name__} has no `build_optimizers` of its own, and the file names no optimizer"
            )
            yield Objection("train", problem, "add `scheduler: {optimizer: …}`")
        if given("train", "sharding", "mixed_precision") and given("precision") in (None, "fp32"):
            yield Objection(
                "train", "`sharding.mixed_precision` needs a half precision", "add `precision: bf16`"
            )
        if given("train", "plot_interval"):
            visualizer = getattr(given("structure", "visualizer"), "component", None)
            if not hasattr(visualizer, "plot"):
                yield Objection("train", "`plot_interval` needs a visualizer with `plot(model)`", "add one")

    @property
    def max_batches(self) -> int | None:
        """The cap on each dataset, and on the run at twice as many steps."""
        if self.fast_dev_run:
            return 1
        return 2 if self.debug else None

    def evaluator(
        self, section: ValidationSettings, device: torch.device, parallelism: Parallelism
    ) -> Evaluator:
        """For the `validation` or `evaluation` section. It must be closed."""
        return Evaluator(
            self.structure,
            section,
            seed=self.seed,
            precision=self.precision,
            flags=self.cmd,
            max_batches=self.max_batches,
            device=device,
            parallelism=parallelism,
        )
