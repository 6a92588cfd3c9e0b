"""Where a stopped and resumed take first departs from the straight one, and what is likely to blame."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from experiment.config import ExperimentConfig
from experiment.model.weights import first_few
from experiment.rehearsal.attributes import Attribute, Part
from experiment.rehearsal.take import Take

MOST_SUSPECTS = 3


class Stage(NamedTuple):
    name: str
    part: Part  # where to look first
    setting: tuple[str, ...]  # the component that is named when no attribute explains it


START = Stage("the model's first weights", "model", ("structure", "builder", "model"))
BATCH = Stage("the batch", "data", ("train", "data_loader", "dataset"))
OUTPUT = Stage("the model's output", "model", ("structure", "builder", "model"))
UPDATE = Stage("the update", "other", ("train", "scheduler", "optimizer"))
LOGGED = Stage("a logged value", "other", ("structure", "builder", "model"))
VALIDATION = Stage("the validation", "validation", ("structure", "measurer"))

FIX_FOR_HOLDER = {
    "metric": "log the metric of one batch, or call its `persistent(True)`",
    "library": "it is private to a library; keep it in a `state_dict` of your own if it matters",
    "module": "make it a buffer, with `register_buffer`",
    "stateful": "add it to the `state_dict` and `load_state_dict` of its class",
    "plain": "its class has no `state_dict`; add that and `load_state_dict`",
    "global": "it is a global variable; move it into a component that has a `state_dict`",
}
USE_GLOBAL_GENERATORS = "draw from the global generators of Python, NumPy or torch, which labrig seeds"


@dataclass
class Takes:
    straight: Take
    stopped: Take
    resumed: Take
    workers: tuple[int, int, int]  # of each of those

    @property
    def stop(self) -> int:
        return max(self.stopped.weights)

    @property
    def last_step(self) -> int:
        return min(max(self.straight.weights), max(self.resumed.weights, default=self.stop))

    def lost(self, with_metrics: bool = False) -> list[tuple[Attribute, Attribute | None]]:
        """A torchmetrics metric always loses its running sums, which matters only if they are logged."""
        found = changed(self.stopped.at_end, self.resumed.at_start) if self.resumed.weights else []
        return [pair for pair in found if with_metrics or pair[0].holder != "metric"]


def changed(before: list[Attribute], after: list[Attribute]) -> list[tuple[Attribute, Attribute | None]]:
    later = {attribute.key: attribute for attribute in after}
    return [(one, later.get(one.key)) for one in before if one != later.get(one.key)]


def differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]


def values_at(take: Take, step: int, training: bool) -> dict[str, Any]:
    rows = [row for row in take.rows if row["step"] == step and (row["split"] == "train") == training]
    return {key if training else f"{row['split']}/{key}": row[key] for row in rows for key in row}


def departures(takes: Takes) -> Iterator[tuple[int, Stage, list[str]]]:
    """In the order in which they arose: the step, the stage, and the names of what differs."""
    straight, first = takes.straight, min(takes.straight.weights)
    if names := differing(straight.weights[first], takes.stopped.weights[first]):
        yield first, START, names
    for step in range(first + 1, takes.last_step + 1):
        other = takes.stopped if step <= takes.stop else takes.resumed
        if straight.batches[step] != other.batches[step]:
            yield step, BATCH, []
        logged = differing(values_at(straight, step, True), values_at(other, step, True))
        if losses := [name for name in logged if name.rpartition("/")[2] == "loss"]:
            yield step, OUTPUT, losses
        if names := differing(straight.weights[step], other.weights[step]):
            yield step, UPDATE, [*logged, *names]
        if logged:
            yield step, LOGGED, logged
        if scores := differing(values_at(straight, step, False), values_at(other, step, False)):
            yield step, VALIDATION, scores


def diagnose(takes: Takes, config: ExperimentConfig) -> str | None:
    """None if the bits agree."""
    if not (departure := next(departures(takes), None)):
        return None
    step, stage, names = departure
    is_resumed = step > takes.stop
    run = "a resumed run differs from a straight one" if is_resumed else "two straight runs differ"
    what = f"{stage.name} ({first_few(names)})" if names else stage.name
    causes = likely_causes(takes, stage, is_resumed) or [general_cause(takes, stage, is_resumed, config)]
    return "\n  ".join([f"{run}, first in {what} at step {step}. The likely cause:", *causes[:MOST_SUSPECTS]])


def likely_causes(takes: Takes, stage: Stage, is_resumed: bool) -> list[str]:
    """The attributes that were not the same where they should be, from the stage's own part if any is."""
    causes = []
    if is_resumed:
        causes = [(before.part, lost_state(before, after)) for before, after in takes.lost(stage is LOGGED)]
    else:
        for one, _ in changed(takes.straight.at_start, takes.stopped.at_start):
            fix = USE_GLOBAL_GENERATORS if one.is_generator else f"sort any set, and {USE_GLOBAL_GENERATORS}"
            causes.append((one.part, f"{one.component}: `{one.name}` is built differently each time; {fix}"))
        for one, _ in changed(takes.stopped.at_start, takes.stopped.at_end):
            if one.part in ("data", "validation") and takes.workers[0] and stage in (BATCH, VALIDATION):
                fix = USE_GLOBAL_GENERATORS if one.is_generator else "make a sample depend on its index alone"
                problem = f"`{one.name}` changes as samples load, and each worker has its own copy"
                causes.append((one.part, f"{one.component}: {problem}; {fix}"))
    own = [text for part, text in causes if part == stage.part]
    return own or [text for part, text in causes if part != "data" and is_resumed]


def lost_state(before: Attribute, after: Attribute | None) -> str:
    fix = FIX_FOR_HOLDER[before.holder]
    if before.is_generator:
        return f"{before.component}: its own generator `{before.name}` starts again; {USE_GLOBAL_GENERATORS}"
    change = f"is {before.value} before the stop and {after.value if after else 'missing'} after the resume"
    return f"{before.component}: `{before.name}` {change}; {fix}"


def general_cause(takes: Takes, stage: Stage, is_resumed: bool, config: ExperimentConfig) -> str:
    component = config.settings.at_path(".".join(stage.setting)) or config.settings.structure.builder
    if stage is BATCH and takes.workers[0] != takes.workers[2 if is_resumed else 1]:
        problem = (
            "a sample may depend on which process loads it, as through `get_worker_info`, or on the time"
        )
    elif is_resumed:
        problem = (
            "it, or a hook, keeps something that no `state_dict` holds, such as an iterator or a closure"
        )
    else:
        problem = "it, or a hook, may use the time, a fresh generator or a kernel that does not repeat"
    return f"{component}: {problem}; for random numbers, {USE_GLOBAL_GENERATORS}"


def harmless_so_far(takes: Takes) -> list[str]:
    """Counters that a resume loses. They changed no bit in these few steps, but may in later ones."""
    return [
        f"{lost_state(before, after)}. No bit has differed yet"
        for before, after in takes.lost()
        if before.holder != "library"  # such as a hash of its settings
        if after and before.is_whole_number and after.is_whole_number and before.part in ("model", "other")
    ][:MOST_SUSPECTS]
