"""Finding where the stopped and resumed runs first differ from the straight one, and the likely cause."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from experiment.config import ExperimentConfig
from experiment.model.weights import first_few
from experiment.rehearsal.attributes import Attribute, OwnerKind, Section
from experiment.rehearsal.dry_run import DryRun

MAX_CAUSES = 3


class Stage(NamedTuple):
    """A stage of a step at which two runs can begin to differ."""

    name: str
    section: Section  # The cause is looked for in this part of the experiment first.
    component_key: str  # The component at this key is named if no attribute explains the difference.


START = Stage("the model's first weights", "model", "structure.builder.model")
BATCH = Stage("the batch", "data", "train.data_loader.dataset")
OUTPUT = Stage("the model's output", "model", "structure.builder.model")
UPDATE = Stage("the update", "other", "train.scheduler.optimizer")
LOGGED = Stage("a logged value", "other", "structure.builder.model")
VALIDATION = Stage("the validation", "validation", "structure.measurer")

FIX_BY_OWNER_KIND: dict[OwnerKind, str] = {
    "metric": "log the metric of one batch, or call its `persistent(True)`",
    "library": "it is private to a library; keep it in a `state_dict` of your own if it matters",
    "module": "make it a buffer, with `register_buffer`",
    "stateful": "add it to the `state_dict` and `load_state_dict` of its class",
    "plain": "its class has no `state_dict`; add that and `load_state_dict`",
    "global": "it is a global variable; move it into a component that has a `state_dict`",
}
USE_GLOBAL_GENERATORS = "draw from the global generators of Python, NumPy or torch, which labrig seeds"

# An attribute in an earlier snapshot and in a later one. The later is None if the attribute is missing there.
AttributeChange = tuple[Attribute, Attribute | None]


@dataclass
class Rehearsal:
    """The records of a rehearsal's three dry runs, which test that training repeats and resumes exactly.

    The `straight` run is uninterrupted. The `stopped` run ends early, and the `resumed` run continues it.
    """

    straight: DryRun
    stopped: DryRun
    resumed: DryRun

    @property
    def stop_step(self) -> int:
        """The last step of the stopped run."""
        return max(self.stopped.weights)

    @property
    def last_step(self) -> int:
        """The last step that both the straight run and the stopped or resumed run reached."""
        return min(max(self.straight.weights), max(self.resumed.weights, default=self.stop_step))

    def lost_by_resume(self, with_metrics: bool = False) -> list[AttributeChange]:
        """Return `(before the stop, after the resume)` for each attribute that the resume did not restore.

        A torchmetrics metric always loses its running sums, which matters only if they are logged. So its
        attributes are left out, unless `with_metrics` is true.
        """
        if not self.resumed.weights:
            return []
        changes = changed_attributes(self.stopped.attributes_at_end, self.resumed.attributes_at_start)
        return [(before, after) for before, after in changes if with_metrics or before.owner_kind != "metric"]

    def built_differently(self) -> list[Attribute]:
        """Return the attributes that already differ between two fresh runs before their first step."""
        changes = changed_attributes(self.straight.attributes_at_start, self.stopped.attributes_at_start)
        return [attribute for attribute, _ in changes]


def changed_attributes(before: list[Attribute], after: list[Attribute]) -> list[AttributeChange]:
    """Return `(earlier, later)` for each attribute that differs between two snapshots.

    `later` is None if the attribute is missing from the snapshot `after`.
    """
    after_by_key = {attribute.key: attribute for attribute in after}
    pairs = [(attribute, after_by_key.get(attribute.key)) for attribute in before]
    return [(earlier, later) for earlier, later in pairs if earlier != later]


def differing_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the keys whose values differ between two dicts, or that only one of them has."""
    return [key for key in first | second if first.get(key) != second.get(key)]


def logged_values(run: DryRun, step: int) -> dict[str, Any]:
    """Return the values that a dry run logged for a step of training."""
    rows = [row for row in run.rows if row["step"] == step and row["split"] == "train"]
    return {key: value for row in rows for key, value in row.items()}


def validation_scores(run: DryRun, step: int) -> dict[str, Any]:
    """Return the scores of a dry run's validation at a step, each under `loader/name`."""
    rows = [row for row in run.rows if row["step"] == step and row["split"] != "train"]
    return {f"{row['split']}/{key}": value for row in rows for key, value in row.items()}


def differences(rehearsal: Rehearsal) -> Iterator[tuple[int, Stage, list[str]]]:
    """Yield each difference between the straight run and the stopped or resumed run, the earliest first.

    Each item is the step, the stage of that step, and the names of the weights or values that differ.
    """
    straight = rehearsal.straight
    first_step = min(straight.weights)
    if names := differing_keys(straight.weights[first_step], rehearsal.stopped.weights[first_step]):
        yield first_step, START, names
    for step in range(first_step + 1, rehearsal.last_step + 1):
        repeat = rehearsal.stopped if step <= rehearsal.stop_step else rehearsal.resumed
        if straight.batches[step] != repeat.batches[step]:
            yield step, BATCH, []
        logged_names = differing_keys(logged_values(straight, step), logged_values(repeat, step))
        if loss_names := [name for name in logged_names if name.rpartition("/")[2] == "loss"]:
            yield step, OUTPUT, loss_names
        if weight_names := differing_keys(straight.weights[step], repeat.weights[step]):
            yield step, UPDATE, [*logged_names, *weight_names]
        if logged_names:
            yield step, LOGGED, logged_names
        if score_names := differing_keys(validation_scores(straight, step), validation_scores(repeat, step)):
            yield step, VALIDATION, score_names


def diagnose(rehearsal: Rehearsal, config: ExperimentConfig) -> str | None:
    """Return a message that says what differed first and why, or None if the runs are bit-identical."""
    first_difference = next(differences(rehearsal), None)
    if first_difference is None:
        return None
    step, stage, names = first_difference
    is_after_resume = step > rehearsal.stop_step
    if is_after_resume:
        finding = "a resumed run differs from a straight one"
        causes = causes_after_resume(rehearsal, stage)
    else:
        finding = "two straight runs differ"
        causes = causes_before_stop(rehearsal, stage)
    causes = causes or [general_cause(rehearsal, stage, is_after_resume, config)]
    place = f"{stage.name} ({first_few(names)})" if names else stage.name
    heading = f"{finding}, first in {place} at step {step}. The likely cause:"
    return "\n  ".join([heading, *causes[:MAX_CAUSES]])


def causes_after_resume(rehearsal: Rehearsal, stage: Stage) -> list[str]:
    """Return a message for each attribute that the resume lost, and that may explain a difference at `stage`.

    Attributes in the stage's own part of the experiment, such as the model, are preferred. If none of those
    was lost, all lost attributes outside the training data are reported.
    """
    lost = rehearsal.lost_by_resume(with_metrics=stage is LOGGED)
    suspects = [(before, after) for before, after in lost if before.section == stage.section]
    suspects = suspects or [(before, after) for before, after in lost if before.section != "data"]
    return [describe_lost_state(before, after) for before, after in suspects]


def causes_before_stop(rehearsal: Rehearsal, stage: Stage) -> list[str]:
    """Return a message for each attribute that may explain why two fresh runs differ at `stage`.

    Such an attribute is in the stage's part of the experiment, such as the data. It is either built
    differently each time, or changes as samples load while each data worker has its own copy.
    """
    causes = []
    for attribute in rehearsal.built_differently():
        if attribute.section == stage.section:
            fix = USE_GLOBAL_GENERATORS
            if not attribute.is_generator:
                fix = f"sort any set, and {fix}"
            causes.append(f"{attribute.component}: `{attribute.name}` is built differently each time; {fix}")
    if not rehearsal.straight.worker_count or stage not in (BATCH, VALIDATION):
        return causes
    stopped = rehearsal.stopped
    for attribute, _ in changed_attributes(stopped.attributes_at_start, stopped.attributes_at_end):
        if attribute.section == stage.section:
            problem = f"`{attribute.name}` changes as samples load, and each worker has its own copy"
            fix = "make a sample depend on its index alone"
            if attribute.is_generator:
                fix = USE_GLOBAL_GENERATORS
            causes.append(f"{attribute.component}: {problem}; {fix}")
    return causes


def describe_lost_state(before: Attribute, after: Attribute | None) -> str:
    """Return a line that gives an attribute's values before the stop and after the resume, and the fix."""
    if before.is_generator:
        return f"{before.component}: its own generator `{before.name}` starts again; {USE_GLOBAL_GENERATORS}"
    change = f"is {before.value} before the stop and {after.value if after else 'missing'} after the resume"
    return f"{before.component}: `{before.name}` {change}; {FIX_BY_OWNER_KIND[before.owner_kind]}"


def general_cause(rehearsal: Rehearsal, stage: Stage, is_after_resume: bool, config: ExperimentConfig) -> str:
    """Return a line with the usual causes of a difference at `stage`, for when no attribute explains it.

    `is_after_resume` says that the difference appeared after resuming, and not in a plain repeat of the run.
    """
    component = config.settings.at_path(stage.component_key) or config.settings.structure.builder
    repeat = rehearsal.resumed if is_after_resume else rehearsal.stopped
    if stage is BATCH and repeat.worker_count != rehearsal.straight.worker_count:
        problem = (
            "a sample may depend on which process loads it, as through `get_worker_info`, or on the time"
        )
    elif is_after_resume:
        problem = (
            "it, or a hook, keeps something that no `state_dict` holds, such as an iterator or a closure"
        )
    else:
        problem = "it, or a hook, may use the time, a fresh generator or a kernel that does not repeat"
    return f"{component}: {problem}; for random numbers, {USE_GLOBAL_GENERATORS}"


def lost_counter_warnings(rehearsal: Rehearsal) -> list[str]:
    """Return a warning for each integer attribute that the resume lost, since it may change later results.

    A number that differs between any two processes, such as a hash of some settings, is not a counter and is
    skipped.
    """
    unsteady_keys = {attribute.key for attribute in rehearsal.built_differently()}
    warnings = []
    for before, after in rehearsal.lost_by_resume():
        is_number = before.is_whole_number and after is not None and after.is_whole_number
        if is_number and before.section in ("model", "other") and before.key not in unsteady_keys:
            warnings.append(f"{describe_lost_state(before, after)}. No bit has differed yet")
    return warnings[:MAX_CAUSES]
