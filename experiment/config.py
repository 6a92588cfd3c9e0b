"""A checked experiment, of which a command builds only what it needs."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.config.compose import FileOrDict
from concern.config.document import Overrides, Peek, load_document
from concern.config.mistakes import Budget, Report
from concern.config.nodes import KeyPath
from concern.config.overrides import Override, python_override
from concern.config.plan import Construction
from concern.config.python_reader import PythonReader
from concern.config.resolve import absolute_path
from concern.config.writing import as_yaml
from concern.errors import InputError
from concern.files import display_path, safe_name
from concern.seeding import seed_globals
from experiment.catalogue import RECIPES, locate, new_registry
from experiment.experiment import Experiment
from experiment.model.db_calls import builder_call
from experiment.model.layout import to_channels_last
from experiment.run.folder import VERSION, is_run, saved_value, versions
from experiment.run.info import read_info
from experiment.run.metrics import METRICS_FILE
from experiment.run.moving import Relocation
from experiment.settings_view import ExperimentView

ONE_TIME_FLAGS = ("resume", "version")
LONGEST_NAME = 120  # in bytes; a tag must fit beside it in a folder's name

Given = str | Path | Mapping[str, Any]


def run_with(file: Path) -> Path | None:
    """The run whose config.yaml this is. A user's own folder may have files of both those names."""
    run = absolute_path(str(file.parent))
    if file.name != "config.yaml" or not is_run(run):
        return None
    return run if "status" in read_info(run) or (run / METRICS_FILE).exists() else None


def running_script() -> Path | None:
    """None in a notebook or at the prompt."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    if file is None or not Path(file).is_file() or Path(file).stem == "__main__":
        return None
    return Path(file).absolute()


def default_name(files: Sequence[Path]) -> str:
    """`base+model-big`: the later files bring their folders, since `data/big.yaml` may exist too."""
    first, *others = (absolute_path(str(file)) for file in files)
    if not others:
        return safe_name(first.stem)
    parts = [first.stem]
    for file in others:
        starts = (first.parent, RECIPES, Path.cwd(), file.parent.parent)
        path = file.relative_to(next(filter(file.is_relative_to, starts)))
        parts.append("-".join(path.with_suffix("").parts))
    name = "+".join(map(safe_name, parts)).encode()
    if len(name) <= LONGEST_NAME:
        return name.decode()
    return f"{name[:LONGEST_NAME].decode(errors='ignore')}+{hashlib.blake2b(name, digest_size=4).hexdigest()}"


class ExperimentConfig:
    """Made from files or dicts, or by `with_overrides` from another recipe.

    Args:
        source: A dict or what `locate` takes, or a list of them, each laid over those before.
        shorthands: Gives the overrides that the command's flags stand for.
        flags: The same flags, for DB-style components.
        later_overrides: Those of `with_overrides`, which win over all others.
    """

    def __init__(
        self,
        source: Given | Sequence[Given],
        overrides: Overrides = (),
        shorthands: Callable[[Peek], Iterable[Override]] | None = None,
        flags: Mapping[str, Any] | None = None,
        later_overrides: Sequence[Overrides] = (),
    ) -> None:
        given = [source] if isinstance(source, str | Path | Mapping) else source
        if not given:
            raise InputError("the list of experiment files is empty")
        resolved: list[FileOrDict] = [
            one if isinstance(one, Mapping) else locate(one).absolute() for one in given
        ]
        self.arguments, self.later_overrides = (resolved, overrides, shorthands, flags), later_overrides
        self.files = [one for one in resolved if isinstance(one, Path)]
        runs = {file: run for file in self.files if (run := run_with(file))}
        relocations = {file: Relocation(run) for file, run in runs.items()}
        self.document = load_document(
            resolved, Experiment, new_registry(), overrides, shorthands, later_overrides, relocations
        )
        self.settings = ExperimentView(self.document.plan)
        self.title = " + ".join(map(display_path, self.files)) or "the experiment"
        self.code = list(self.document.code)
        files = self.files
        if not files and (script := running_script()):  # for a dict, the script stands in for the file
            files = [script]
            self.code.append(script)
        own_files = [file for file in files if not file.is_relative_to(RECIPES)] or files
        self.folder = own_files[0].parent if files else Path.cwd()
        self.name: str = self.settings.name or (default_name(files) if files else "experiment")
        # The run that the user named, unless a flag or an override asks for the runs of another name.
        self.named_run = next(filter(self.keeps_name_of, reversed(runs.values())), None)
        self.flags = {**self.settings.cmd, **(flags or {})}
        self.seed: int = self.settings.seed
        self.construction = Construction(self.seed_for, self.flags)
        # These say where this one start goes on from, so the saved file leaves them out.
        self.document.forget("version")
        self.document.forget("train", "checkpoint", "resume")

    def with_overrides(self, overrides: Overrides) -> "ExperimentConfig":
        return self.loader_with(overrides)()

    def loader_with(self, overrides: Overrides) -> Callable[[], "ExperimentConfig"]:
        """`with_overrides` as a function that can be sent to another process."""
        return partial(ExperimentConfig, *self.arguments, [*self.later_overrides, overrides])

    def require_training(self) -> None:
        if self.settings.train.call is None:
            raise InputError(f"{self.title} has no `train` section")

    @property
    def home(self) -> Path:
        """Where new versions go: by the settings, or beside a named run that is no longer where they say."""
        home, run = self.home_for(self.settings.tag), self.named_run
        if run is None or not VERSION.fullmatch(run.name):
            return home
        save_root = self.settings.logger.written_value("log_dir")
        if save_root and str(save_root) != saved_value(run, "logger.log_dir"):
            return home  # another was asked for
        return run.parent if save_root or run.parent.name != home.name else home

    @property
    def searched_home(self) -> Path:
        """Where a version is looked for."""
        return self.named_run.parent if self.named_run else self.home

    def home_for(self, tag: str | None) -> Path:
        parts = [self.name, tag, "debug" if self.settings.debug else None]
        save_root = self.settings.logger.log_dir.absolute()
        return save_root / "_".join(filter(None, parts))

    def keeps_name_of(self, run: Path) -> bool:
        is_as_saved = all(
            str(self.settings.written_value(key) or unset) == (saved_value(run, key) or str(unset))
            for key, unset in {"name": None, "tag": None, "debug": False}.items()
        )
        return is_as_saved or run.parent.name == self.home_for(self.settings.tag).name

    @property
    def resumes_by_itself(self) -> bool:
        """A script has no --resume flag, so a dict without `resume` continues its unfinished run."""
        checkpoint = self.settings.train.checkpoint.call
        return not self.files and not (checkpoint and "resume" in checkpoint.arguments)

    def chosen_run(self) -> Path | None:
        """The run that `auto` means: the version asked for, `named_run`, or else the newest."""
        runs, version = versions(self.searched_home), self.settings.version
        if version is not None:
            return runs.get(version)
        return self.named_run or (runs[max(runs)] if runs else None)

    def yaml(self, origins: bool = False) -> str:
        tree = self.document.tree()
        extra: dict[str, Any] = {"name": self.name, "seed": self.seed}
        extra = {key: value for key, value in extra.items() if self.settings.written_value(key) is None}
        if self.document.takes_flags:
            extra["cmd"] = {key: value for key, value in self.flags.items() if key not in ONE_TIME_FLAGS}
        for key, value in extra.items():
            tree.put(key, python_override(key, value, PythonReader(Budget(Report())), source="default").value)
        return as_yaml(tree, origins)

    def seed_for(self, path: KeyPath) -> None:
        # Each component has a stream of its own, so it is the same whatever else is built. A loader of one
        # name is the same in `evaluation` as in `validation`.
        seed_globals(
            self.seed, "build", *(("validation", *path[1:]) if path[:1] == ("evaluation",) else path)
        )

    def build(
        self, around_builder: AbstractContextManager[Any] | None = None, /, **replacements: Any
    ) -> Experiment:
        """The experiment, with other plans for some of its fields; None leaves one out."""
        self.construction = Construction(self.seed_for, self.flags)
        if around_builder:
            with around_builder:
                self.construction.build(self.settings.structure.builder)
        arguments = self.document.plan.arguments | {"cmd": self.flags} | replacements
        kept = {key: value for key, value in arguments.items() if value is not None}
        return self.construction.build(replace(self.document.plan, arguments=kept))

    def components(self) -> list[Any]:
        """All that was built, in an order that does not depend on how the file is arranged."""
        return [built for _, built in sorted(self.construction.built.items(), key=lambda item: item[0].path)]

    def build_model_alone(self, device: torch.device) -> nn.Module:
        """A fresh one, for which no data is opened unless the model itself refers to it."""
        builder = Construction(self.seed_for, self.flags).build(self.settings.structure.builder)
        return self.model_from(builder, device)

    def build_model(self, experiment: Experiment, device: torch.device) -> nn.Module:
        return self.model_from(experiment.structure.builder, device)

    def model_from(self, builder: Any, device: torch.device) -> nn.Module:
        seed_globals(self.seed, "model", device=device)
        model = builder_call(builder)(device)
        if not isinstance(model, nn.Module):
            raise InputError(
                f"the builder's build() returned {type(model).__name__}; it must return the model"
            )
        if self.settings.channels_last:
            to_channels_last(model)
        return model
