"""Checking a search before anything trains, and finding the folder that it goes in."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from concern.config.mistakes import ConfigError, Mistake
from concern.config.plan import calls_in
from concern.errors import InputError
from experiment.catalogue import RECIPES
from experiment.config import ExperimentConfig
from experiment.migrations.searches import settings_in_old_digest
from experiment.run.differences import essential_settings, settings_of
from experiment.run.folder import saved_config
from experiment.tuning.rate_settings import (
    OPTIMIZER_RATE_PATH,
    SCHEDULE_PATH,
    is_optimizer_rate_ignored,
    schedule_rate_paths,
)
from experiment.tuning.space import Dimension, Space, origin_in
from experiment.tuning.sweep import extend_tag, require_tunable
from experiment.workflows.folds import folds_of

ConfigLoader = Callable[[list[str]], ExperimentConfig]  # It returns the experiment with these overrides.


@dataclass(frozen=True)
class CheckedSearch:
    """A search that has passed the check: what it may choose from, and where its runs go.

    Args:
        first_config: The experiment with the first value of each searched setting.
        folder: The folder that holds the trials' runs. The Optuna study has its name.
    """

    space: Space
    load_config: ConfigLoader
    first_config: ExperimentConfig
    folder: Path

    def config_with(self, values: dict[str, Any]) -> ExperimentConfig:
        """Return the experiment with these values, by path, for the searched settings."""
        return self.load_config(self.space.overrides(values))

    def trial_tag(self, number: int) -> str:
        """Return the tag that a trial's run is trained under."""
        return extend_tag(self.first_config, f"trial_{number}")

    def trial_home(self, number: int) -> Path:
        """Return the folder that holds the versions of a trial's run."""
        return self.folder / self.first_config.home_for(self.trial_tag(number)).name


def check_search(overrides: Sequence[str], load_config: ConfigLoader) -> CheckedSearch:
    """Check a search's overrides, and return the search or raise one error with all of its mistakes.

    Each bound and each choice is checked, with the other searched settings at their first value.
    """
    space = Space(overrides)
    mistakes = list(space.mistakes)

    def try_load(values: dict[str, Any]) -> ExperimentConfig | None:
        """Return the experiment with these values, or else add its mistakes to the list and return None."""
        try:
            return load_config(space.overrides(values))
        except ConfigError as error:
            mistakes.extend(locate_in_range(mistake, space, values) for mistake in error.mistakes)
            return None

    first_config = try_load(space.first_values)
    for dimension in space.dimensions:
        configs = [first_config]
        for value in dimension.values_to_check[1:]:
            configs.append(try_load(space.first_values | {dimension.path: value}))
        sound_configs = [config for config in configs if config]
        if len(sound_configs) == len(configs):
            mistakes += reasons_not_to_search(dimension, sound_configs)
    if mistakes:
        unique_mistakes = {str(mistake): mistake for mistake in mistakes}
        raise ConfigError(list(unique_mistakes.values()))
    assert first_config
    if not space.dimensions:
        raise InputError("nothing is searched; give a setting a range, as in 'train.ema=uniform(0.9,0.999)'")
    require_tunable(first_config, "search")
    validation = first_config.settings.validation
    if not validation.data_loaders or not validation.enabled:
        raise InputError(
            "a search needs a score to follow; add `validation.data_loaders`, and leave it enabled"
        )
    return CheckedSearch(space, load_config, first_config, find_search_folder(space, first_config))


def locate_in_range(mistake: Mistake, space: Space, values: dict[str, Any]) -> Mistake:
    """Return the mistake with its place in the range that the user typed, if it is about a searched value.

    The check saw an override with one of `values` in place of each range, which the user never wrote.
    """
    for dimension in space.dimensions:
        value = values[dimension.path]
        if mistake.origin.source.text != dimension.override(value):
            continue
        if dimension.kind in ("log", "uniform") and value % 1 and "whole number" in mistake.problem:
            return dimension.mistake("it takes whole numbers", "use `int(low,high)` or `logint(low,high)`")
        offset = mistake.origin.column - 1
        if offset > len(dimension.path):  # The mistake is in the value, not in the path.
            offset = dimension.offset_of(value)
        return replace(mistake, origin=origin_in(dimension.typed_override, offset))
    return mistake


def reasons_not_to_search(dimension: Dimension, configs: list[ExperimentConfig]) -> Iterator[Mistake]:
    """Yield a mistake if searching this setting would mislead or have no effect.

    `configs` are the experiment with a few values of the setting. What differs among them shows what the
    setting does, whatever its name is.
    """

    def varies(read: Callable[[ExperimentConfig], Any]) -> bool:
        """Return whether what `read` takes from an experiment differs among the `configs`."""
        return any(read(config) != read(configs[0]) for config in configs)

    def followed_score(config: ExperimentConfig) -> tuple[str | None, str | None]:
        """Return the `monitor` and `mode` that the file gives for the best checkpoint."""
        return config.settings.train.model_saver.monitor, config.settings.train.model_saver.mode

    distinct_experiments = {tuple(essential_settings(config.yaml())) for config in configs}
    if varies(lambda config: config.seed) or has_differing_folds(configs):
        yield dimension.mistake(
            "a search would pick the lucky one",
            "leave it out, and then `labrig sweep` the best settings over it",
        )
    elif varies(followed_score):
        yield dimension.mistake("the trials would follow different scores", "give one value")
    elif (
        dimension.path == OPTIMIZER_RATE_PATH
        and not varies(schedule_values)
        and is_optimizer_rate_ignored(configs[0])
    ):
        paths = schedule_rate_paths(configs[0])
        fix = f"search `{paths[0]}`" if paths else f"search the key of `{SCHEDULE_PATH}` that sets its rate"
        yield dimension.mistake("the schedule has a rate of its own, which wins", fix)
    elif varies(lambda config: config.home):
        yield dimension.mistake("a search names its own runs", "give one value")
    elif len(distinct_experiments) < len(configs):
        yield dimension.mistake(
            "two of its values give the same experiment",
            "is a value repeated, does a flag win over the setting, or does it change no result?",
        )


def has_differing_folds(configs: list[ExperimentConfig]) -> bool:
    """Return whether some SplitDataset holds out another fold in one of these experiments than in another."""
    folds_by_path: dict[str, set[int]] = {}
    for config in configs:
        for path, fold in folds_of(config).items():
            folds_by_path.setdefault(path, set()).add(fold)
    return any(len(folds) > 1 for folds in folds_by_path.values())


def schedule_values(config: ExperimentConfig) -> list[Any]:
    """Return the plain values among the arguments of the main schedule, and of the components inside it."""
    calls = calls_in(config.settings.train.scheduler.learning_rate)
    return [value for call in calls for value in call.arguments.values() if not any(calls_in(value))]


def find_search_folder(space: Space, first_config: ExperimentConfig) -> Path:
    """Return the search's folder, whose name ends with a digest of its ranges and settings.

    Another range or setting thus makes another search, while another place for the project or for labrig does
    not. If an earlier release began this search under a digest that left out some settings, its folder is
    returned.
    """
    config_text = first_config.yaml()
    ranges = sorted((dimension.path, dimension.kind, dimension.values) for dimension in space.dimensions)

    def folder_for(settings: list[tuple[str, str]]) -> Path:
        """Return the folder that is named by the digest of the ranges and these settings."""
        digest = hashlib.blake2b(repr((ranges, settings)).encode(), digest_size=4).hexdigest()
        return first_config.home_for(extend_tag(first_config, f"search_{digest}"))

    settings = essential_settings(config_text, without_machine_folders)
    old_settings = settings_in_old_digest(settings_of(config_text, without_machine_folders))
    folder, old_folder = folder_for(settings), folder_for(old_settings)
    if not folder.exists() and has_trial_with(old_folder, set(settings) - set(old_settings)):
        return old_folder
    return folder


def has_trial_with(folder: Path, settings: set[tuple[str, str]]) -> bool:
    """Return whether some trial in a search's folder was run with all of these (path, value) settings."""
    for run in folder.glob("*/version_*"):
        config_text = saved_config(run)
        if config_text and settings <= settings_of(config_text, without_machine_folders).items():
            return True
    return False


def without_machine_folders(text: str) -> str:
    """Return a path inside labrig's recipes or the working directory as relative, and other text as it is."""
    for folder in (RECIPES, Path.cwd()):
        if Path(text).is_relative_to(folder):
            return Path(text).relative_to(folder).as_posix()
    return text
