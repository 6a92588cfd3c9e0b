"""Finding the run that a script continues: the one with its data and its model."""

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
# These objects commonly differ between a run's starts, so they only choose among runs that match otherwise.
OBSERVERS = ("hooks", "logger")


class RunMatcher:
    """Compares an experiment from a script, with the `objects` that the script built, to its earlier runs."""

    def __init__(self, config: ExperimentConfig, objects: GivenObjects) -> None:
        self.config = config
        self.objects = objects
        self.config_text = config.yaml()

    def find_unfinished_run(self) -> Path | None:
        """Return the run with the same settings, data and model, for a script that resumes by itself.

        Return None if there is no such run, if it has finished, or if the user's code was edited since.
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

        A run that the user chose by its version or its folder is taken as it is.
        """
        if self.config.settings.version is not None or self.config.named_run:
            return self.config.chosen_run()
        return self.best_match(list(versions(self.config.searched_home).values()))

    def best_match(self, runs: list[Path]) -> Path | None:
        """Return the run that is most like the experiment, of those with its data and model, or None.

        `runs` has the oldest first, and the newest wins a tie.
        """
        differences = {run: self.difference(run) for run in reversed(runs)}
        if matches := [run for run, difference in differences.items() if not difference]:
            return max(matches, key=self.likeness)
        if runs:
            log.warning(
                f"{display_path(runs[-1])} is not continued, since {differences[runs[-1]]} differs; "
                "to go on with it all the same, set `train.checkpoint.resume` to its folder"
            )
        return None

    def likeness(self, run: Path) -> tuple[int, ...]:
        """Return a key that is larger, the more a run's settings and objects are like the experiment's."""
        return has_settings_of(run, self.config_text), *self.objects.likeness(read_info(run))

    def difference(self, run: Path) -> str | None:
        """Return the name of something in which a run's model or data differs, or None if nothing does."""
        saved_text = saved_config(run)
        settings = changed_settings(saved_text, self.config_text, Relocation(run)) if saved_text else []
        for path in settings:
            if f"{path}.".startswith(MODEL_SETTINGS):
                return f"`{path}`"
        # A resume does not read the parent, and so need not name it again.
        if PARENT_SETTING in settings and self.config.settings.train.checkpoint.weights:
            return f"`{PARENT_SETTING}`"
        for path in self.objects.differing(read_info(run)):
            if not path.startswith(OBSERVERS):
                return f"the object given as `{path}`"
        record = records_of(run)[-1]
        if record.data and (names := self.data.changed_data(record)):
            return f"the data of {names[0]}"
        # Data without a fingerprint is known only by its settings.
        if not record.data or len(record.data_digests()) < len(record.data):
            for path in settings:
                if "dataset" in path.split("."):
                    return f"`{path}`"
        return None

    @cached_property
    def data(self) -> MadeFrom:
        """The record of the experiment's data. The datasets are built for it, and the model is not."""
        settings = self.config.settings
        sections = {"validation": settings.validation, "evaluation": settings.evaluation}
        skipped = [name for name, section in sections.items() if not section.enabled]
        experiment = self.config.build(structure=(), **dict.fromkeys([*skipped, "trainer", *OBSERVERS]))
        return MadeFrom(data=RunData(self.config, experiment).record())


def is_unfinished(run: Path) -> bool:
    return is_run(run) and read_info(run).get("status") != "finished"
