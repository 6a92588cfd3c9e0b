"""From a recipe to a finished run: everything around the loop."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from time import monotonic
from typing import Any

import torch

from concern.errors import InputError
from concern.files import shown
from concern.state_dicts import Unsound
from concern.tensors import bytes_in
from experiment.bookkeeping import conclude, furnish, open_version, recording_failure
from experiment.checkpoint import read_checkpoint, with_arrays
from experiment.console import table
from experiment.evaluator import Evaluator, Outputs
from experiment.journal import Journal, as_json
from experiment.machine import machine_for
from experiment.monitor import Scores
from experiment.parameters import parameter_rows
from experiment.preparation import has_finished, prepare, would_rewind
from experiment.recipe import Recipe
from experiment.result import Result
from experiment.resume import find_start, model_folder, newest_first
from experiment.run_folder import RunFolder
from experiment.state import RunState
from experiment.stopping import Stopped, StopRequests
from experiment.weights import load_exactly

log = logging.getLogger("labrig")

CHECKPOINTS_AT_ONCE = 3  # best, periodic and final
SLOW_DISK = 50e6  # bytes a second: the guess for a save until one has been timed


def train(recipe: Recipe, started: float | None = None) -> Result:
    """Train or resume. Whatever can fail before the first step fails before a run folder is made."""
    started = started or monotonic()
    if recipe.setting("train") is None:
        raise InputError(f"{shown(recipe.path)} has no `train` section")
    with recipe.reporting() as terminal, ExitStack() as stack:
        start = find_start(recipe, stack)
        device = stack.enter_context(machine_for(recipe, start.checkpoint.get("threads")))
        state = stack.enter_context(closing(prepare(recipe, start, device)))
        if start.run and has_finished(start, state):
            ending = f" ({state.progress.ended_by})" * bool(state.progress.ended_by)
            log.info(f"{shown(start.run.path)} has finished{ending}; raise its length to go on")
            return result_of(state, start.run)
        stops = StopRequests(state.settings.time_limit, started)
        size = bytes_in(state.capture(0))  # a state that no checkpoint can hold fails here, not hours in
        stops.save_seconds = CHECKPOINTS_AT_ONCE * size / SLOW_DISK
        test = final_evaluator(state, stack)
        stack.enter_context(stops.listening())
        version = recipe.setting("version")
        if start.run and would_rewind(start, state):
            start.run = version = None
        run = start.run or open_version(recipe, version, stack)
        with recording_failure(run):
            kept = furnish(run, recipe, start, state)
            journal = Journal(run.path, state.experiment.logger, state.progress, kept, state.watch)
            stack.enter_context(closing(journal.open(state.course.steps, terminal.hand_over())))
            start.checkpoint.clear()  # its tensors need not stay in memory
            introduce(run, state)
            return fit(run, state, journal, stops, test)


def final_evaluator(state: RunState, stack: ExitStack) -> Evaluator | None:
    settings = state.experiment.evaluation
    if not (settings and settings.data_loaders):
        return None
    return stack.enter_context(closing(Evaluator(state.experiment, settings, state.device)))


def introduce(run: RunFolder, state: RunState) -> None:
    place = "a temporary folder" if state.experiment.fast_dev_run else shown(run.path)
    threads = torch.get_num_threads()
    log.info(f"training into {place} on {state.device}, with {threads} thread{'s' * (threads > 1)}")
    log.info(table(parameter_rows(state.model)))
    state.watch.lap("start")
    state.watch.seconds.clear()


def fit(
    run: RunFolder, state: RunState, journal: Journal, stops: StopRequests, test: Evaluator | None
) -> Result:
    first_step = state.progress.step
    try:
        state.experiment.trainer._fit(state, journal, stops)
        evaluation = evaluate_best(run, state, journal, stops, test) if test else {}
    except Stopped as stop:
        if state.progress.step == first_step and not stops.signal:
            log.warning("`train.time_limit` left no time for a step; raise it")
        conclude(run, state, status="stopped", stopped_by=str(stop))
    else:
        conclude(
            run, state, status="finished", stopped_by=state.progress.ended_by, evaluation=as_json(evaluation)
        )
        state.settings.model_saver.tidy(run.path)
    return result_of(state, run)


def evaluate_best(
    run: RunFolder, state: RunState, journal: Journal, stops: StopRequests, test: Evaluator
) -> Scores:
    best, name = model_folder(run.path) / "best", "final"
    with state.average.applied():
        last: dict[str, Any] = {
            key: one.clone() if torch.is_tensor(one) else one for key, one in state.model.state_dict().items()
        }
        try:
            if best.exists():
                load_exactly(state.model, with_arrays(read_checkpoint(best)["model"]), best)
                name = "best"
        except Unsound as damage:
            log.warning(f"{damage}; scoring the final weights instead")
        outputs = Outputs(
            run.path / "visualize" / name if test.settings.visualize else None, test.settings.max_pictures
        )
        try:
            scores = test.evaluate(state.model, outputs, stops.check)
        finally:
            state.model.load_state_dict(last)
    journal.scores(scores, checkpoint=name)
    state.watch.lap("validation")
    return scores


def result_of(state: RunState, run: RunFolder) -> Result:
    if state.average.values:
        torch._foreach_copy_(state.average.live(), state.average.values)
    pictures = run.path / "visualize" / f"step_{state.progress.step}"
    evaluation = run.facts.get("evaluation", {}) if run.facts["status"] == "finished" else {}
    result = Result(
        status=run.facts["status"],
        stopped_by=run.facts.get("stopped_by"),
        step=state.progress.step,
        scores=state.scores,
        evaluation={
            name: {key: float("nan" if one is None else one) for key, one in metrics.items()}
            for name, metrics in evaluation.items()
        },
        model=state.model,
        folder=run.path,
        checkpoint=next(iter(newest_first(run.path, [])), None),
        pictures=pictures if pictures.is_dir() else None,
    )
    return (
        replace(result, folder=None, checkpoint=None, pictures=None)
        if state.experiment.fast_dev_run
        else result
    )
