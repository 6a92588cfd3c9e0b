"""Building what a run trains, and bringing it to where it starts."""

import logging
from contextlib import closing
from dataclasses import replace

import torch
from torch import nn

from concern.errors import InputError
from concern.files import shown
from concern.seeding import seed_globals
from concern.tensors import to_device
from data.loader import DataLoader
from experiment.checkpoint import processes_of, read_checkpoint, with_arrays
from experiment.differences import differences
from experiment.distributed.batch_norm import synchronise_batch_norms
from experiment.distributed.group import Group
from experiment.evaluator import evaluating
from experiment.progress import Progress
from experiment.recipe import Recipe
from experiment.resume import Start
from experiment.settings import TrainSettings
from experiment.state import RunState
from experiment.weights import load_exactly, load_pretrained, load_what_fits

log = logging.getLogger("labrig")


def prepare(recipe: Recipe, start: Start, device: torch.device, group: Group) -> RunState:
    skipped = [name for name in ("validation", "evaluation") if recipe.setting(name, "enabled") is False]
    experiment = group.first_leads(lambda: recipe.build(**dict.fromkeys(skipped)))
    assert experiment.train
    given, trainer = experiment.train.checkpoint, experiment.trainer
    model = recipe.build_model(experiment, device).train()
    materialize(model, recipe, experiment.train.data_loader, device)
    progress = Progress(step=given.start_iter, epoch=given.start_epoch, next_epoch=given.start_epoch)
    if start.is_full:
        progress = Progress(**start.checkpoint["progress"])
    elif start.path:
        load_exactly(model, start.checkpoint["model"], start.path)
        recipe.document.remember("train", "checkpoint", "weights", text=str(start.path))  # for a repeat
        log.info(
            f"{shown(start.path)} holds weights alone; training starts from them at epoch {progress.epoch}"
        )
    elif given.weights:
        path = given.weights
        load_what_fits(model, with_arrays(group.first_does(lambda: read_checkpoint(path)["model"])), path)
    else:
        group.first_leads(lambda: load_pretrained(model))
    if group.size > 1:
        share_out(model, experiment.train, group)
    state = RunState(experiment, model, device, progress, recipe.yaml(), group)
    trainer.experiment, trainer.settings, trainer.model, trainer.device = (
        experiment,
        experiment.train,
        model,
        device,
    )
    seed_globals(recipe.seed, "optimizers", device=device)
    experiment.train.scheduler.whole_model = model
    trainer.optimizers = trainer.build_optimizers()
    state.adopt(trainer.optimizers, recipe.components())
    if start.is_full:
        resume(state, start)
        if experiment.most_batches and not start.run and state.course.is_over(progress):
            raise InputError("a debug or fast run ends before that checkpoint's step; give it as --weights")
    elif state.course.is_over(progress):
        raise InputError(
            "`start_epoch` or `start_iter` is at or past the end of the run, so there is no step to take"
        )
    return state


def share_out(model: nn.Module, settings: TrainSettings, group: Group) -> None:
    group.settle([*model.parameters(), *model.buffers()])
    if settings.sync_batch_norm:
        synchronise_batch_norms(model)
    if (size := settings.data_loader.batch_size) < group.size:
        log.warning(f"`batch_size` is the total, so {group.size - size} of the processes get no sample")


def resume(state: RunState, start: Start) -> None:
    assert start.path
    state.restore(start.checkpoint, start.path)
    log.info(f"resuming from {shown(start.path)} at step {state.progress.step}")
    if (before := processes_of(start.checkpoint)) != state.group.size:
        log.info(f"the number of processes changes from {before} to {state.group.size}")
    if changes := differences(start.checkpoint["config"], state.config):
        log.info("\n  ".join(["the experiment has changed since; the current values win:", *changes]))
    if state.settings.checkpoint.start_epoch or state.settings.checkpoint.start_iter:
        log.info("the checkpoint has its own position, so `start_epoch` and `start_iter` do not apply")
    if is_longer(state, start.checkpoint["length"]):
        state.progress.ended_by = None
    if (
        state.course.is_over(state.progress)
        and state.evaluator
        and state.progress.validated != state.progress.step
    ):
        state.progress.owed = list(dict.fromkeys([*state.progress.owed, "validate"]))  # the run was shortened


def is_longer(state: RunState, before: dict[str, int | None]) -> bool:
    unit = "steps" if before["steps"] and state.course.steps else "epochs"
    return (state.course.length[unit] or 0) > (before[unit] or 0)


def has_finished(start: Start, state: RunState) -> bool:
    assert start.run
    finished = start.run.facts.get("status") == "finished" and start.is_full and not start.skipped
    ended = state.course.is_over(state.progress) or state.settings.model_saver.best_suffices
    return finished and ended and not is_longer(state, start.checkpoint["length"])


def would_rewind(start: Start, state: RunState) -> bool:
    """Whether going on in the same folder would overwrite a finished run, as when it kept only `best`."""
    assert start.run
    facts = start.run.facts
    return facts.get("status") == "finished" and facts["step"] > state.progress.step and not start.skipped


def materialize(model: nn.Module, recipe: Recipe, loader: DataLoader, device: torch.device) -> None:
    """Lazy modules take their shapes from a first batch."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with closing(
            replace(loader, num_workers=0).feed(recipe.seed, training=True).first_epoch()
        ) as batches:
            batch = to_device(next(batches).content, device)
        seed_globals(recipe.seed, "materialize", device=device)
        with evaluating(model):
            model(batch, training=True)
