"""Checking a search before anything trains, and giving it its name."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from concern.config.mistakes import ConfigError, Mistake
from concern.errors import InputError
from experiment.catalogue import RECIPES
from experiment.config import ExperimentConfig
from experiment.run.differences import essential_settings
from experiment.tuning.learning_rate import rate_paths
from experiment.tuning.space import Dimension, Space, place_in
from experiment.tuning.sweep import refuse_unfit


@dataclass(frozen=True)
class Plan:
    space: Space
    load: Callable[[list[str]], ExperimentConfig]
    first: ExperimentConfig  # with the first value of each dimension
    folder: Path  # holds the trials' runs, and its name is the study's

    def config(self, chosen: dict[str, Any]) -> ExperimentConfig:
        return self.load(self.space.overrides(chosen))

    def tag(self, number: int) -> str:
        return "_".join(filter(None, [self.first.settings.tag, f"trial_{number}"]))

    def home(self, number: int) -> Path:
        return self.folder / self.first.home_for(self.tag(number)).name


def plan_search(words: Sequence[str], load: Callable[[list[str]], ExperimentConfig]) -> Plan:
    """Check each bound and each choice, with the other dimensions at their first value."""
    space = Space(words)
    mistakes = list(space.mistakes)

    def checked(chosen: dict[str, Any]) -> ExperimentConfig | None:
        try:
            return load(space.overrides(chosen))
        except ConfigError as error:
            mistakes.extend(as_typed(mistake, space, chosen) for mistake in error.mistakes)
            return None

    first = checked(space.first)
    for dimension in space.dimensions:
        configs = [first, *(checked(space.first | {dimension.path: one}) for one in dimension.probes[1:])]
        if all(configs):
            mistakes += objections(dimension, list(filter(None, configs)))
    if mistakes:
        raise ConfigError(list({str(mistake): mistake for mistake in mistakes}.values()))
    assert first
    if not space.dimensions:
        raise InputError("nothing is searched; give a setting a range, as in 'train.ema=uniform(0.9,0.999)'")
    refuse_unfit(first, "search")
    if not first.settings.validation.data_loaders or not first.settings.validation.enabled:
        raise InputError(
            "a search needs a score to follow; add `validation.data_loaders`, and leave it enabled"
        )
    tag = "_".join(filter(None, [first.settings.tag, "search", digest(space, first)]))
    return Plan(space, load, first, first.home_for(tag))


def as_typed(mistake: Mistake, space: Space, chosen: dict[str, Any]) -> Mistake:
    """A mistake in the override that stood in for a range, at its place in that range."""
    for dimension in space.dimensions:
        value = chosen[dimension.path]
        if mistake.origin.source.text == dimension.override(value):
            offset = mistake.origin.column - 1
            if offset > len(dimension.path):
                offset = dimension.offset_of(value)
            if dimension.kind in ("log", "uniform") and value % 1 and "whole number" in mistake.problem:
                return dimension.mistake(
                    "it takes whole numbers", "use `int(low,high)` or `logint(low,high)`"
                )
            return replace(mistake, origin=place_in(dimension.word, offset))
    return mistake


def objections(dimension: Dimension, configs: list[ExperimentConfig]) -> Iterator[Mistake]:
    def varies(path: str) -> bool:
        return len({config.settings.at_path(path) for config in configs}) > 1

    settings = {tuple(essential_settings(config.yaml())) for config in configs}
    if varies("seed") or dimension.path.endswith(".fold"):
        yield dimension.mistake(
            "a search would pick the lucky one",
            "leave it out, and then `labrig sweep` the best settings over it",
        )
    elif varies("train.model_saver.monitor") or varies("train.model_saver.mode"):
        yield dimension.mistake("the trials would follow different scores", "give one value")
    elif dimension.path == rate_paths(configs[0])[0] and (path := rate_that_wins(configs)):
        yield dimension.mistake("the schedule has a rate of its own, which wins", f"search `{path}`")
    elif len({config.home for config in configs}) > 1:
        yield dimension.mistake("a search names its own runs", "give one value")
    elif len(settings) < len(configs):
        yield dimension.mistake(
            "two of its values give the same experiment",
            "is a value repeated, does a flag win over the setting, or does it change no result?",
        )


def rate_that_wins(configs: list[ExperimentConfig]) -> str | None:
    """The path of a schedule's own rate, if it is the same in all."""
    for path in rate_paths(configs[0])[1:]:
        if len({repr(config.settings.at_path(path)) for config in configs}) == 1:
            return path
    return None


def digest(space: Space, first: ExperimentConfig) -> str:
    """Another range or setting makes another search. Another place for the project or labrig does not."""

    def portable(text: str) -> str:
        for folder in (RECIPES, Path.cwd()):
            if Path(text).is_relative_to(folder):
                return Path(text).relative_to(folder).as_posix()
        return text

    ranges = sorted((one.path, one.kind, one.values) for one in space.dimensions)
    facts = repr((ranges, essential_settings(first.yaml(), portable)))
    return hashlib.blake2b(facts.encode(), digest_size=4).hexdigest()
