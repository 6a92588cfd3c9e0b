"""The training loop. It is given its parts, and says in which order they act."""

from dataclasses import dataclass

from concern.meters import PhaseTimer
from data.loading.feeds import Batch
from experiment.checkpoints.checkpointer import Checkpointer
from experiment.optim.averaging import WeightAverage
from experiment.optim.optimizers import Optimizers
from experiment.run.logger import RunLogger
from experiment.run.progress import Progress
from experiment.training.batches import StepBatches
from experiment.training.epochs import Epochs
from experiment.training.hooks import Hooks
from experiment.training.length import RunLength
from experiment.training.seeds import Seeds
from experiment.training.stopping import Stopped, Stopper
from experiment.training.timetable import Timetable
from experiment.training.trainer import Trainer
from experiment.training.updater import Updater
from experiment.training.validator import Validator


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    progress: Progress
    length: RunLength
    timetable: Timetable
    epochs: Epochs
    batches: StepBatches
    seeds: Seeds
    trainer: Trainer
    updater: Updater
    optimizers: Optimizers
    average: WeightAverage
    validator: Validator
    checkpointer: Checkpointer
    stopper: Stopper
    hooks: Hooks
    logger: RunLogger
    timer: PhaseTimer

    def train(self) -> None:
        self.do_pending_tasks()  # any that a stop cut short
        while not self.length.is_over(self.progress):
            self.stopper.check()
            self.epochs.begin_if_due()
            batches = self.batches.fetch()
            with self.checkpointer.unsafe_to_save:
                self.step(batches)
            self.do_pending_tasks()
        self.log()
        self.checkpointer.save_final()

    def step(self, batches: list[Batch]) -> None:
        progress = self.progress
        progress.epoch = batches[0].epoch
        inputs = self.updater.begin_step(batches)
        self.optimizers.set_learning_rates(progress.epoch, progress.step)
        self.seeds.seed_step(progress.step)
        self.hooks.call("before_step")
        self.optimizers.take_up_new_parameters()
        self.trainer.train_step(inputs)
        progress.step += 1
        progress.position = batches[-1].after
        self.average.update()
        self.hooks.call("after_step")
        self.epochs.end_if_due()
        self.stopper.sync_processes()
        self.timetable.add_due_tasks()
        self.logger.bar.update()

    def do_pending_tasks(self) -> None:
        """A task stays pending until it is done, so one that a stop cuts short is done on resuming."""
        pending = self.progress.pending
        if "log" in pending:
            self.log()
        if "plot" in pending:
            self.plot()
        if "validate" in pending:
            self.validate()
        if is_save_due := "save" in pending:
            self.timetable.mark_done("save")  # first, so that a checkpoint does not list its own save
        self.checkpointer.save_if_due(periodic=is_save_due)

    def log(self) -> None:
        with self.checkpointer.unsafe_to_save:
            if means := self.updater.metrics.take_means():
                values = means | self.optimizers.learning_rates()
                self.logger.log_training(values, is_last=self.length.is_over(self.progress))
            self.optimizers.warn_of_unused_gradients()
            self.timetable.mark_done("log")

    def plot(self) -> None:
        self.logger.log_pictures(self.validator.plot(self.progress.step))
        self.timetable.mark_done("plot")
        self.timer.lap("plots")

    def validate(self) -> None:
        scores, monitored, pictures = self.validator.validate(self.progress.step, self.stopper.check)
        with self.checkpointer.unsafe_to_save:
            self.progress.scores, self.progress.validated_step = scores, self.progress.step
            self.logger.log_scores(scores)
            self.logger.log_pictures(pictures)
            self.checkpointer.update_best(scores, monitored, self.validator.declared_modes)
            self.hooks.call("after_validation", scores)
            self.stopper.agree_on_end()
            self.timetable.mark_done("validate")
        self.timer.lap("validation")

    def run(self) -> None:
        """`train`, with what comes before and after. Raises Stopped if the run was asked to stop."""
        self.seeds.seed_start(self.progress.step)
        self.hooks.call("before_train")
        self.stopper.agree_on_end()
        try:
            self.train()
        except Stopped:
            self.checkpointer.save_before_exit()
            self.hooks.call("after_train")
            raise
        except Exception:
            if self.trainer.process_count == 1:  # a save needs all processes, and only this one is here
                self.checkpointer.save_before_exit()
            raise
        self.hooks.call("after_train")
