"""Flags that are shorthands for overrides. This is the one place where a flag becomes a setting."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concern.config.document import Peek
    from concern.config.overrides import Override

Paths = Callable[["Peek"], list[tuple[str, ...]]]


@dataclass(frozen=True)
class Flag:
    names: str
    paths: str | Paths  # a function, where they depend on what the experiment holds
    help: str
    value: str | None = None  # the name of its value; without one it is a switch

    @property
    def long(self) -> str:
        return next(name for name in self.names.split() if name.startswith("--"))

    @property
    def key(self) -> str:
        return self.long.removeprefix("--").replace("-", "_")

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        kind: dict[str, Any] = (
            {"metavar": self.value} if self.value else {"action": argparse.BooleanOptionalAction}
        )
        parser.add_argument(*self.names.split(), dest=self.key, help=self.help, **kind)


def keys_at(peek: "Peek", *path: str) -> list[str]:
    return list(getattr(peek(path), "entries", ()))


def with_schedule(path: str, key: str) -> Paths:
    """A setting, and the same key in any schedule that has its own."""

    def paths(peek: "Peek") -> list[tuple[str, ...]]:
        schedules = [("train", "scheduler", "learning_rate", *["origin_lr"] * depth) for depth in range(3)]
        return [tuple(path.split(".")), *((*one, key) for one in schedules if key in keys_at(peek, *one))]

    return paths


def in_scored_loaders(key: str, *also: str) -> Paths:
    def paths(peek: "Peek") -> list[tuple[str, ...]]:
        sections = [(section, "data_loaders") for section in ("validation", "evaluation")]
        loaders = [
            (*one, name) for one in sections for name in keys_at(peek, *one) if keys_at(peek, *one, name)
        ]
        return [(*loader, key) for loader in [*loaders, *(tuple(one.split(".")) for one in also)]]

    return paths


def in_scored_sections(key: str) -> Paths:
    return lambda peek: (
        [(one, key) for one in ("validation", "evaluation") if keys_at(peek, one)] or [("validation", key)]
    )


OUTPUT = [
    Flag("--thresh", "structure.representer.thresh", "the representer's thresh", "P"),
    Flag("--box-thresh", "structure.representer.box_thresh", "the representer's box_thresh", "P"),
    Flag("--polygon", "structure.representer.polygon", "the representer's polygon"),
    Flag("--dest", "structure.representer.dest", "the representer's dest", "MAP"),
]
COMMON = [
    Flag("--load-root", "load_root", "what $load_root$ stands for (default: datasets)", "DIR"),
    Flag("--save-root", "logger.log_dir", "where runs are kept (default: workspace)", "DIR"),
    Flag("-n --name", "name", "the name of the runs' folder (default: the file's stem)", "NAME"),
    Flag("--tag", "tag", "added to that name", "TAG"),
    Flag("-v --version", "version", "the run's number", "N"),
    Flag("--seed", "seed", "all randomness is derived from it", "N"),
    Flag("--device", "device", "auto, cpu, cuda, cuda:1, mps or xpu", "DEVICE"),
    Flag("--cudnn --benchmark", "cudnn_benchmark", "let cuDNN pick its fastest, unrepeatable algorithms"),
    Flag("--debug", "debug", "a toy-sized run, kept under the tag debug"),
    Flag("--verbose", "logger.verbose", "show the time of each phase"),
    *OUTPUT,
]
TRAIN = [
    Flag("--resume", "train.checkpoint.resume", "auto, a checkpoint or a run folder", "FROM"),
    Flag("--weights", "train.checkpoint.weights", "fine-tune these weights in a new run", "FILE"),
    Flag("--epochs", with_schedule("train.epochs", "epochs"), "the length of the run", "N"),
    Flag("--steps", "train.steps", "the length in steps", "N"),
    Flag("--lr", with_schedule("train.scheduler.optimizer_args.lr", "lr"), "the learning rate", "RATE"),
    Flag("--optimizer", "train.scheduler.optimizer", "a name from torch.optim", "NAME"),
    Flag("-b --batch-size", "train.data_loader.batch_size", "samples in a training batch", "N"),
    Flag("--num-workers", in_scored_loaders("num_workers", "train.data_loader"), "for every loader", "N"),
    Flag("--start-epoch", "train.checkpoint.start_epoch", "the epoch to count from", "N"),
    Flag("--start-iter", "train.checkpoint.start_iter", "the step to count from", "N"),
    Flag("--validate", in_scored_sections("enabled"), "run the file's validation and evaluation"),
    Flag("--visualize", in_scored_sections("visualize"), "save pictures at each validation"),
    Flag("-f --fast-dev-run", "fast_dev_run", "two steps through every stage, saving nothing"),
    Flag("-t --trace", "train.trace", "write a Chrome trace of a few steps"),
    Flag("-w --wandb-upload", "logger.wandb", "also log to Weights & Biases"),
    *COMMON,
]
EVAL = [
    Flag("--resume", "evaluation.resume", "final (the default), best, a checkpoint or a run folder", "FROM"),
    Flag("-b --batch-size", in_scored_loaders("batch_size"), "samples in a batch", "N"),
    Flag("--num-workers", in_scored_loaders("num_workers"), "for every loader", "N"),
    *COMMON,
]

FINDS_A_RUN = ("resume", "load_root", "save_root", "name", "tag", "version", "debug")
PREDICT = [*(flag for flag in EVAL if flag.key in FINDS_A_RUN), *OUTPUT]


def given(flags: list[Flag], arguments: argparse.Namespace) -> dict[Flag, Any]:
    return {flag: value for flag in flags if (value := getattr(arguments, flag.key)) is not None}


def overrides_for(values: dict[Flag, Any], peek: "Peek") -> Iterator["Override"]:
    from concern.config.overrides import flag_override

    for flag, value in values.items():
        paths = [tuple(flag.paths.split("."))] if isinstance(flag.paths, str) else flag.paths(peek)
        for path in paths:
            yield flag_override(path, flag.long, value)
