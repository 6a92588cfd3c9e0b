"""Reading the scores that `labrig eval` saved in a run, to compare runs by them instead of by training's."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from pydantic import TypeAdapter

from concern.files import display_path
from concern.tables import format_score
from experiment.provenance.differences import THEN, Basis, chain
from experiment.provenance.record import MadeFrom
from experiment.reporting.runs import Run, Values, normalize_value, settings_in
from experiment.run.differences import is_incidental
from experiment.run.folder import EVALS_FOLDER
from experiment.run.metrics import is_number

log = logging.getLogger("labrig")

# These keys of an experiment file only locate the run or configure training, so they do not affect an eval.
TRAINING_KEYS = ("train", "seed", "name", "tag", "cmd", "package")
MAX_NAMED_RUNS = 3


@dataclass(frozen=True)
class KeptEval:
    """A saved result of `labrig eval`: the fields of a run's `evals/N.json` that comparing runs needs."""

    scores: dict[str, dict[str, Any]]
    step: int | None
    checkpoint: str
    date: str
    overrides: dict[str, Any]
    made_from: dict[str, Any]
    config: str

    @property
    def values(self) -> Values:
        """The scores by `loader/metric`."""
        return {
            f"{loader}/{metric}": value
            for loader, scores in self.scores.items()
            for metric, value in scores.items()
            if value is None or is_number(value)
        }


def newest_eval(run: Run) -> KeptEval | None:
    """Return the newest result that `labrig eval` saved in the run, or None if there is none.

    The result is also None if the run was resumed afterwards and is now at another step, or, with a warning,
    if the file is damaged.
    """
    files = [file for file in (run.folder / EVALS_FOLDER).glob("*.json") if file.stem.isdecimal()]
    if not files:
        return None
    file = max(files, key=lambda file: int(file.stem))
    try:
        evaluation = TypeAdapter(KeptEval).validate_python(json.loads(file.read_bytes()))
        settings_in(evaluation.config)
    except (OSError, ValueError, yaml.YAMLError):
        log.warning(f"{display_path(file)} cannot be read; the run is shown without it")
        return None
    is_outdated = evaluation.date < str(run.starts[-1].get("started", "")) and evaluation.step != run.step
    return None if is_outdated else evaluation


class EvaluatedRun(Run):
    """A run whose scores and step are those of its newest `labrig eval`, for `labrig compare --evals`.

    It has no scores if it was never evaluated.
    """

    best_prefix = ""
    ranked_section = "evaluation"

    def __init__(self, folder: Path) -> None:
        """Read the run as training left it into `trained`, and its newest saved eval, if any, into `kept`."""
        super().__init__(folder)
        self.trained = Run(folder)
        self.kept = newest_eval(self.trained)
        if self.kept and self.kept.step is not None:
            self.step = self.kept.step

    @cached_property
    def scores(self) -> Values:
        """The eval's scores by `loader/metric`."""
        return self.kept.values if self.kept else {}

    @property
    def best(self) -> dict[str, Any] | None:
        """The `metric` and `mode` (min or max) to rank runs by, or None if the eval has no such metric.

        They are those by which training chose its best checkpoint. If the eval did not score that loader, the
        same metric of another loader is used.
        """
        if not (best := self.trained.best):
            return None
        metric = best["metric"].partition("/")[2]
        names = [name for name in self.scores if name.partition("/")[2] == metric]
        if not names:
            return None
        return {"metric": best["metric"] if best["metric"] in names else names[0], "mode": best.get("mode")}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's settings, and under `eval.` the checkpoint and each setting that the eval changed."""
        run_settings = self.trained.settings
        if not self.kept:
            return run_settings
        eval_settings = settings_in(self.kept.config)
        candidates = {
            path: value
            for path, value in eval_settings.items()
            if path.partition(".")[0] not in TRAINING_KEYS
        }
        candidates |= {path: normalize_value(value) for path, value in self.kept.overrides.items()}
        changed = {
            f"eval.{path}": "null" if value is None else value  # None would equal a setting that is left out.
            for path, value in candidates.items()
            if value != run_settings.get(path)
            and path not in ("evaluation.resume", "name", "tag")
            and not path.startswith("cmd.")
            and not is_incidental(path, eval_settings)
        }
        # PureWindowsPath splits at both kinds of slash.
        return run_settings | changed | {"eval.checkpoint": PureWindowsPath(self.kept.checkpoint).name}

    @cached_property
    def basis(self) -> Basis:
        """The hashes of the code and data behind the eval's scores, from both training and the eval.

        Code, a hub commit or a library that changed between the two is given as `old→new`.
        """
        trained = self.trained.basis
        data = {name: version for name, version in trained.data.items() if name == "train"}
        if not self.kept:
            return replace(trained, data=data)
        scored = Basis.of_start(MadeFrom.read(vars(self.kept)))
        return replace(
            trained,
            code=followed_by(trained.code, scored.code),
            hub=followed_by(trained.hub, scored.hub),
            libraries=followed_by(trained.libraries, scored.libraries),
            data=data | scored.data,
        )

    @cached_property
    def seed_paths(self) -> list[str]:
        """The dotted keys of the datasets' settings that were written as `${seed}`."""
        return self.trained.seed_paths


def followed_by(earlier: dict[str, str], later: dict[str, str]) -> dict[str, str]:
    """Merge two dicts of hashes by name. A name whose hash differs in `later` gets both, as `old→new`."""
    return earlier | {
        name: chain([*earlier.get(name, digest).split(THEN), digest]) for name, digest in later.items()
    }


def eval_notes(runs: Sequence[Run]) -> Iterator[str]:
    """Yield notes for a comparison table, on runs whose `labrig eval` scores are missing or are not shown."""
    if unscored := [run for run in runs if isinstance(run, EvaluatedRun) and not run.kept]:
        yield f"`labrig eval` has not scored {list_runs(unscored)} since training."
    if rescored := [run for run in runs if not isinstance(run, EvaluatedRun) and has_other_scores(run)]:
        yield f"`labrig eval` gave other scores for {list_runs(rescored)}; see `labrig compare --evals`."


def has_other_scores(run: Run) -> bool:
    """Return whether the run's newest `labrig eval` has a score that is not among those from training."""
    if not (evaluation := newest_eval(run)):
        return False
    shown = {(name.removeprefix("evaluation "), format_score(value)) for name, value in run.scores.items()}
    return any((name, format_score(value)) not in shown for name, value in evaluation.values.items())


def list_runs(runs: Sequence[Run]) -> str:
    """Return the first few runs' names for a message, as in "a, b, c and 2 more"."""
    names = ", ".join(run.name for run in runs[:MAX_NAMED_RUNS])
    return names if len(runs) <= MAX_NAMED_RUNS else f"{names} and {len(runs) - MAX_NAMED_RUNS} more"
