"""From a recipe to a finished run: everything around the loop."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from concern.errors import InputError
from concern.files import shown
from concern.state_dicts import InvalidCheckpoint
from concern.tables import table
from concern.tensors import bytes_in
from experiment.accounts import Accounts
from experiment.bookkeeping import conclude, furnish, open_version, recording_failure
from experiment.checkpoint import processes_of, read_checkpoint, with_arrays
from experiment.evaluator import Evaluator
from experiment.findings import Outputs
from experiment.journal import Bystander, Journal, as_json
from experiment.machine import configured, group_for
from experiment.monitor import Scores
from experiment.parameters import parameter_rows
from experiment.preparation import has_finished, prepare, would_rewind
from experiment.recipe import Recipe
from experiment.result import Result
from experiment.resume import find_start, model_folder, newest_first
from experiment.run_folder import WORST, RunFolder
from experiment.state import RunState
from experiment.stopping import TIME_LIMIT, Stopped, StopRequests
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
        group, device = stack.enter_context(group_for(recipe))
        start = group.first_does(lambda: find_start(recipe, stack))
        same_share = processes_of(start.checkpoint) == group.size  # of the cores
        stack.enter_context(configured(recipe, start.checkpoint.get("threads") if same_share else None))
        state = stack.enter_context(closing(prepare(recipe, start, device, group)))
        if start.run and has_finished(start, state):
            ending = f" ({state.progress.ended_by})" * bool(state.progress.ended_by)
            log.info(f"{shown(start.run.path)} has finished{ending}; raise its length to go on")
            return result_of(state, start.run)
        stops = StopRequests(state.settings.time_limit, started, group)
        size = bytes_in(state.capture(0))  # a state that no checkpoint can hold fails here, not hours in
        stops.save_seconds = CHECKPOINTS_AT_ONCE * size / SLOW_DISK
        test = final_evaluator(state, stack)
        stack.enter_context(stops.listening())
        version = recipe.setting("version")
        if start.run and would_rewind(start, state):
            start.run = version = None
        run = start.run or group.first_does(lambda: open_version(recipe, version, stack))
        with recording_failure(run, group):
            kept = group.first_does(lambda: furnish(run, recipe, start, state))
            saver = state.settings.model_saver
            saver.record = group.first_does(lambda: saver.record)  # it is dropped if its checkpoint is gone
            kind = Journal if group.is_first else Bystander
            journal = kind(run.path, state.experiment.logger, state.progress, kept, state.watch)
            stack.enter_context(closing(journal.open(state.course.steps, terminal.hand_over())))
            start.checkpoint.clear()  # its tensors need not stay in memory
            introduce(run, state)
            return fit(run, state, journal, stops, test)


def final_evaluator(state: RunState, stack: ExitStack) -> Evaluator | None:
    settings = state.experiment.evaluation
    if not (settings and settings.data_loaders):
        return None
    return stack.enter_context(closing(Evaluator(state.experiment, settings, state.device, state.group)))


def introduce(run: RunFolder, state: RunState) -> None:
    place = "a temporary folder" if state.experiment.fast_dev_run else shown(run.path)
    threads = torch.get_num_threads()
    several = state.group.size > 1
    where = f"{state.device.type}, in {state.group.size} processes" if several else f"{state.device},"
    log.info(
        f"training into {place} on {where} with {threads} thread{'s' * (threads > 1)}{' each' * several}"
    )
    log.info(table(parameter_rows(state.model)))
    state.watch.lap("start")
    state.watch.seconds.clear()


def fit(
    run: RunFolder, state: RunState, journal: Journal, stops: StopRequests, test: Evaluator | None
) -> Result:
    first_step, accounts = state.progress.step, Accounts(run, state, journal)
    try:
        with closing(accounts.background):
            state.experiment.trainer._fit(state, journal, stops, accounts)
        evaluation = evaluate_best(run, state, journal, stops, test) if test else {}
    except Stopped as stop:
        if state.progress.step == first_step and str(stop) == TIME_LIMIT and state.group.is_first:
            log.warning("`train.time_limit` left no time for a step; raise it")
        conclude(accounts, status="stopped", stopped_by=str(stop))
    else:
        conclude(
            accounts, status="finished", stopped_by=state.progress.ended_by, evaluation=as_json(evaluation)
        )
        state.group.first_does(lambda: state.settings.model_saver.tidy(run.path))
    return result_of(state, run)


def evaluate_best(
    run: RunFolder, state: RunState, journal: Journal, stops: StopRequests, test: Evaluator
) -> Scores:
    best = model_folder(run.path) / "best"
    weights = state.group.first_does(lambda: sound_weights(best))
    name = "final" if weights is None else "best"
    state.group.settle(state.average.values)
    with state.average.applied():
        last: dict[str, Any] = {
            key: one.clone() if torch.is_tensor(one) else one for key, one in state.model.state_dict().items()
        }
        if weights is not None:
            load_exactly(state.model, with_arrays(weights), best)
        outputs = Outputs(
            run.path / "visualize" / name if test.settings.visualize else None,
            test.settings.max_pictures,
            worst=run.path / WORST / name,
        )
        try:
            scores = test.evaluate(state.model, outputs, stops.check)
        finally:
            state.model.load_state_dict(last)
    journal.scores(scores, checkpoint=name)
    state.watch.lap("validation")
    return scores


def sound_weights(best: Path) -> dict[str, Any] | None:
    try:
        return read_checkpoint(best)["model"] if best.exists() else None
    except InvalidCheckpoint as damage:
        log.warning(f"{damage}; scoring the final weights instead")
        return None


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
        checkpoint=state.group.first_does(lambda: next(iter(newest_first(run.path, [])), None)),
        pictures=pictures if pictures.is_dir() else None,
    )
    return (
        replace(result, folder=None, checkpoint=None, pictures=None)
        if state.experiment.fast_dev_run
        else result
    )
