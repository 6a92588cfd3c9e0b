"""What `predict` or `export` was asked for. With an exported file, nothing here imports torch."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from concern.config.document import Peek
from concern.config.overrides import Override
from concern.config.resolve import absolute

if TYPE_CHECKING:
    from experiment.config import ExperimentConfig

EXPORTED = (".onnx", ".pt2", ".safetensors")


@dataclass
class Request:
    model: str  # as typed: an experiment, a run folder, a checkpoint or an exported file
    inputs: list[str]  # the words after it that are no overrides
    overrides: list[str]
    shorthands: Callable[[Peek], Iterable[Override]]  # the overrides that the flags stand for
    arguments: Namespace  # every flag, the task's own included
    load_config: "Callable[[], ExperimentConfig] | None"  # None if `model` is a file of weights

    @cached_property
    def config(self) -> "ExperimentConfig | None":
        """The experiment that was named, with the overrides and flags."""
        return self.load_config() if self.load_config else None

    @property
    def weights(self) -> Path | None:
        """The checkpoint or exported file, if one was named in place of an experiment."""
        return None if self.load_config else absolute(self.model)

    @property
    def exported(self) -> Path | None:
        return self.weights if self.weights and self.weights.suffix in EXPORTED else None

    @cached_property
    def config_text(self) -> str:
        """The text of the resolved experiment; empty for an exported file or bare weights."""
        if self.config:
            return self.config.yaml()
        if self.exported:
            return ""
        from experiment.checkpoints.file import read_checkpoint

        return read_checkpoint(absolute(self.model), lazily=True).get("config", "")

    @cached_property
    def classes(self) -> set[str]:
        """The names that the experiment may mean as classes. Nothing is imported to learn them."""
        try:
            return set(texts_in(yaml.parse(self.config_text, yaml.SafeLoader)))
        except yaml.YAMLError:
            return set()


def texts_in(events: Iterable[Any]) -> Iterator[str]:
    return (event.value for event in events if isinstance(event, yaml.ScalarEvent))
