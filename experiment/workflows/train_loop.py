"""Building the loop's parts, and restoring them from a checkpoint."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from concern.errors import InputError
from concern.files import shown
from concern.seeding import CPU, seed_globals
from experiment.checkpoints.checkpointer import Checkpointer, TrainingState
from experiment.checkpoints.components import stateful_components
from experiment.checkpoints.file import processes_of
from experiment.evaluation.plots import plot
from experiment.model.modes import ChangedModes
from experiment.optim.averaging import WeightAverage
from experiment.optim.learning_rates import Schedule, nested
from experiment.optim.optimizers import Optimizers
from experiment.optim.trial import OptimizerError
from experiment.reporting.status import RunStatus
from experiment.run.differences import differences
from experiment.run.folder import RunFolder
from experiment.run.logger import RunLogger
from experiment.run.scores import PlateauCounter
from experiment.training.batches import StepBatches
from experiment.training.device_step import DeviceStep
from experiment.training.hooks import Hooks, Trace
from experiment.training.loop import TrainingLoop
from experiment.training.metrics import StepMetrics
from experiment.training.seeds import Seeds
from experiment.training.stopping import Stopper
from experiment.training.trainer import attach
from experiment.training.updater import Updater
from experiment.training.validator import Validator
from experiment.workflows.train_setup import Setup
from experiment.workflows.train_start import Start

log = logging.getLogger("labrig")


def build_loop(
    setup: Setup, start: Start, run: RunFolder, status: RunStatus, started: float, stack: ExitStack
) -> TrainingLoop:
    experiment, settings, model, device = setup.experiment, setup.settings, setup.model, setup.device
    progress, parallelism, timer = setup.progress, setup.parallelism, setup.timer

    device_step = DeviceStep(model, settings, experiment.precision, device, parallelism, timer)
    updater = Updater(device_step, StepMetrics(settings.non_finite_limit, device, setup.group), device, timer)
    optimizers = build_optimizers(setup, run, updater)
    average = WeightAverage(model, settings.ema)
    batches = StepBatches(setup.feed, progress.position, setup.group.share, settings.accumulate, timer)
    hooks = list_hooks(setup)

    feeds = [setup.feed, *(setup.validation.feeds.values() if setup.validation else ())]
    streams = [feed.dataset for feed in feeds if hasattr(feed, "dataset")]
    saved_elsewhere = [*model.modules(), *optimizers.by_name.values(), *streams]
    state = TrainingState(
        config=setup.recipe.yaml(),
        progress=progress,
        length=setup.length.as_dict(),
        model=model,
        buffers=setup.buffers,
        frozen=setup.frozen,
        modes=ChangedModes(model),
        average=average,
        optimizers=optimizers,
        batches=batches,
        updater=updater,
        components=stateful_components(settings.model_saver, setup.recipe.components(), saved_elsewhere),
        parallelism=parallelism,
    )
    if start.is_resume:
        restore(state, start, setup)

    checkpointer = Checkpointer(state, settings.model_saver, run, timer, status.record_checkpoint)
    deadline = started + settings.time_limit.seconds if settings.time_limit else None
    validator = Validator(
        model=model,
        buffers=setup.buffers,
        average=average,
        parallelism=parallelism,
        build_model=partial(setup.recipe.build_model_alone, CPU),
        folder=run.path,
        validation=setup.validation,
        evaluation=setup.evaluation,
        draw_plot=partial(plot, experiment.structure.visualizer, experiment.seed, device),
        monitor=settings.model_saver.monitor,
        other_monitors=[hook.monitor for hook in hooks if isinstance(hook, PlateauCounter) and hook.monitor],
    )
    logger = RunLogger(progress, setup.length.steps, timer, experiment.logger.verbose)
    return TrainingLoop(
        progress=progress,
        length=setup.length,
        timetable=setup.timetable,
        batches=batches,
        seeds=Seeds(experiment.seed, setup.group.rank, device),
        trainer=experiment.trainer,
        updater=updater,
        optimizers=optimizers,
        average=average,
        validator=validator,
        checkpointer=checkpointer,
        stopper=Stopper(deadline, checkpointer.seconds_to_save, progress, model, parallelism),
        hooks=Hooks(hooks, experiment.trainer),
        logger=stack.enter_context(closing(logger)),
        timer=timer,
    )


def build_optimizers(setup: Setup, run: RunFolder, updater: Updater) -> Optimizers:
    trainer, scheduler, length = setup.experiment.trainer, setup.settings.scheduler, setup.length
    seed_globals(setup.experiment.seed, "optimizers", device=setup.device)
    try:
        attach(trainer, setup.experiment, setup.model, run.path, setup.progress, length, updater)
        optimizers = Optimizers(trainer.optimizers, setup.model, scheduler, length.epochs, length.steps)
    except OptimizerError as error:
        raise InputError(
            f"{setup.recipe.setting('train', 'scheduler').origin}: train.scheduler: {error}"
        ) from None
    for optimizer in trainer.optimizers.values():
        setup.parallelism.prepare_optimizer(optimizer, updater.local_weight)
    given = getattr(scheduler.optimizer, "keywords", {}).get("lr")
    for schedule in nested(scheduler.learning_rate):
        if isinstance(schedule, Schedule) and None not in (given, schedule.lr) and given != schedule.lr:
            name = type(schedule).__name__
            log.warning(f"{name}'s own lr of {schedule.lr} is used, not the optimizer's {given}")
    return optimizers


def list_hooks(setup: Setup) -> list[Any]:
    """labrig's own hooks, and then the file's."""
    settings = setup.settings
    hooks: list[Any] = [*nested(settings.scheduler.learning_rate)]  # a schedule may follow the scores
    if settings.early_stopping:
        hooks.append(settings.early_stopping)
    if settings.trace and setup.group.is_main:
        hooks.append(Trace())
    if not setup.validation:
        for hook in hooks:
            if isinstance(hook, PlateauCounter):
                log.warning(f"without validation, {type(hook).__name__} does nothing")
        if settings.model_saver.best_only:
            log.warning("without validation, `best_only` does nothing")
    return [*hooks, *setup.experiment.hooks]


def restore(state: TrainingState, start: Start, setup: Setup) -> None:
    assert start.path
    state.load_state_dict(start.checkpoint, start.path)
    log.info(f"resuming from {shown(start.path)} at step {state.progress.step}")
    if (before := processes_of(start.checkpoint)) != setup.group.size:
        log.info(f"the number of processes changes from {before} to {setup.group.size}")
    if changes := differences(start.checkpoint["config"], state.config):
        log.info("\n  ".join(["the experiment has changed since; the current values win:", *changes]))
    if setup.settings.checkpoint.start_epoch or setup.settings.checkpoint.start_iter:
        log.info("the checkpoint has its own position, so `start_epoch` and `start_iter` do not apply")
