"""Finding the earlier run that a Python script should resume: the one with the same data and model."""

import logging
from functools import cached_property
from pathlib import Path

from concern.files import display_path
from experiment.config import ExperimentConfig
from experiment.provenance.objects import GivenObjects
from experiment.provenance.record import MadeFrom, records_of
from experiment.run.differences import changed_settings
from experiment.run.folder import is_run, saved_config, versions
from experiment.run.info import read_info
from experiment.run.moving import Relocation, has_settings_of
from experiment.workflows.run_data import RunData

log = logging.getLogger("labrig")

MODEL_SETTINGS = ("structure.builder.model.", "seed.")
PARENT_SETTING = "train.checkpoint.weights"
# These objects often differ when a run is resumed, so they only break ties among runs that match otherwise.
OBSERVERS = ("hooks", "logger")


class RunMatcher:
    """Compares an experiment from a Python script with its earlier runs, to find the one to resume."""

    def __init__(self, config: ExperimentConfig, objects: GivenObjects) -> None:
        """Keep the config, and the hashes (`objects`) of the Python objects that the script passed in it."""
        self.config = config
        self.objects = objects
        self.config_text = config.yaml()

    def find_unfinished_run(self) -> Path | None:
        """Return the unfinished run with the same settings, data and model, to resume it automatically.

        This is for a script that is simply run again. Return None if there is no such run, if the best match
        has finished, or if the user's code was edited since.
        """
        runs = [
            run
            for number, run in versions(self.config.home).items()
            if self.config.settings.version in (None, number) and has_settings_of(run, self.config_text)
        ]
        run = self.best_match(runs) if any(map(is_unfinished, runs)) else None
        if not (run and is_unfinished(run)):
            return None
        earlier = records_of(run)[-1].with_code_of(run)
        if edited_files := MadeFrom(code=self.config.sources().record()).edited_files(earlier):
            log.warning(
                f"{edited_files[0]} was edited after {display_path(run)} stopped, so a new version starts; "
                'to go on with that run instead, set `train.checkpoint.resume` to "auto"'
            )
            return None
        log.info(f"{display_path(run)} is unfinished; to start afresh, set `train.checkpoint.resume` to None")
        return run

    def find_run(self) -> Path | None:
        """Return the run that `resume: auto` continues, whose other settings may differ, or None.

        A run that the user chose by its version or its folder is returned without any comparison.
        """
        if self.config.settings.version is not None or self.config.named_run:
            return self.config.chosen_run()
        return self.best_match(list(versions(self.config.searched_home).values()))

    def best_match(self, runs: list[Path]) -> Path | None:
        """Return the most similar of the runs that have this experiment's data and model, or None.

        `runs` has the oldest first, and the newest wins a tie. If none matches, warn how the newest differs.
        """
        differences = {run: self.difference(run) for run in reversed(runs)}
        if matches := [run for run, difference in differences.items() if not difference]:
            run = max(matches, key=self.likeness)
            self.objects.take_up(read_info(run))
            return run
        if runs:
            log.warning(
                f"{display_path(runs[-1])} is not continued, since {differences[runs[-1]]} differs; "
                "to go on with it all the same, set `train.checkpoint.resume` to its folder"
            )
        return None

    def likeness(self, run: Path) -> tuple[int, ...]:
        """Return a sort key that is larger the better a run's settings and objects match the experiment's."""
        return has_settings_of(run, self.config_text), *self.objects.likeness(read_info(run))

    def difference(self, run: Path) -> str | None:
        """Return a phrase that names a way in which a run's model or data differs, or None if both match."""
        saved_text = saved_config(run)
        changed_paths = changed_settings(saved_text, self.config_text, Relocation(run)) if saved_text else []
        for path in changed_paths:
            if f"{path}.".startswith(MODEL_SETTINGS):
                return f"`{path}`"
        # A resume does not load the initial weights, so omitting their setting is not a difference.
        if PARENT_SETTING in changed_paths and self.config.settings.train.checkpoint.weights:
            return f"`{PARENT_SETTING}`"
        for path in self.objects.differing(read_info(run)):
            if not path.startswith(OBSERVERS):
                return f"the object given as `{path}`"
        record = records_of(run)[-1]
        if record.data and (names := self.data.changed_data(record)):
            return f"the data of {names[0]}"
        # Data that could not be hashed can be compared only by its settings.
        if not record.data or len(record.data_digests()) < len(record.data):
            for path in changed_paths:
                if "dataset" in path.split("."):
                    return f"`{path}`"
        return None

    @cached_property
    def data(self) -> MadeFrom:
        """The hashes of the experiment's data. Computing them builds the datasets, but not the model."""
        settings = self.config.settings
        sections = {"validation": settings.validation, "evaluation": settings.evaluation}
        skipped = [name for name, section in sections.items() if not section.enabled]
        experiment = self.config.build(structure=(), **dict.fromkeys([*skipped, "trainer", *OBSERVERS]))
        return MadeFrom(data=RunData(self.config, experiment).record())


def is_unfinished(run: Path) -> bool:
    """Return whether the folder holds a run whose status is anything other than "finished"."""
    return is_run(run) and read_info(run).get("status") != "finished"
