"""The training loop, which only decides the order in which its parts are called."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from concern.meters import PhaseTimer
from data.loading.feeds import Batch
from experiment.checkpoints.checkpointer import Checkpointer
from experiment.optim.averaging import WeightAverage
from experiment.optim.optimizers import Optimizers
from experiment.run.logger import RunLogger
from experiment.run.progress import Progress
from experiment.run.scores import Scores
from experiment.training.batches import StepBatches
from experiment.training.epochs import Epochs
from experiment.training.hooks import Hooks
from experiment.training.length import RunLength
from experiment.training.model_edits import ModelEdits
from experiment.training.seeds import Seeds
from experiment.training.stopping import Stopped, Stopper
from experiment.training.timetable import Timetable
from experiment.training.trainer import Trainer
from experiment.training.updater import Updater
from experiment.training.validator import Validator

log = logging.getLogger("labrig")


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    """Runs the training steps, and between them the periodic actions: log, plot, validate and save."""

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
    edits: ModelEdits
    logger: RunLogger
    timer: PhaseTimer

    def train(self) -> None:
        """Take steps until the run's length is reached, and save the final checkpoint."""
        if self.progress.unfinished:
            with self.checkpointer.unsafe_to_save:
                self.finish_step()
        self.do_pending_actions()  # A resumed run may have been stopped before it had done them all.
        while not self.length.is_over(self.progress):
            self.stopper.check()
            self.epochs.begin_if_due()
            batches = self.batches.fetch()
            with self.checkpointer.unsafe_to_save:
                self.step(batches)
            self.do_pending_actions()
        self.log()
        self.checkpointer.save_final()

    def step(self, batches: list[Batch]) -> None:
        """Train on one step's batches, advance the progress, and note which periodic actions are now due."""
        progress = self.progress
        progress.epoch = batches[0].epoch
        inputs = self.updater.begin_step(batches)
        self.optimizers.set_learning_rates(progress.epoch, progress.step)
        self.seeds.seed_step(progress.step)
        self.hooks.call("before_step")
        self.optimizers.add_new_parameters()
        self.trainer.run_train_step(inputs)
        progress.step += 1
        progress.position = batches[-1].after
        self.average.update()
        self.hooks.call("after_step")
        self.finish_step()
        self.logger.count_step()

    def finish_step(self) -> None:
        """End the epoch if the step was its last, and note which periodic actions are now due."""
        self.epochs.end_if_due()
        self.stopper.sync_processes()
        self.timetable.add_due_actions()

    def do_pending_actions(self) -> None:
        """Run the periodic actions that are due: log, plot, validate and save, in that order.

        An action stays in `progress.pending` until it is done, so a resumed run finishes an interrupted one.
        """
        if not self.length.is_over(self.progress):
            self.batches.check()  # The actions must follow `after_epoch`, which a failed read has put off.
        pending = self.progress.pending
        if "log" in pending:
            self.log()
        if "plot" in pending:
            self.plot()
        if "validate" in pending:
            self.validate()
        is_save_due = "save" in pending
        if is_save_due:
            self.timetable.mark_done("save")  # This comes first, so no checkpoint lists its own save as due.
        self.checkpointer.save_if_due(periodic=is_save_due)

    def log(self) -> None:
        """Log the means of the training values since the last call, with the current learning rates."""
        with self.checkpointer.unsafe_to_save:
            if means := self.updater.metrics.take_means():
                values = means | self.optimizers.learning_rates()
                self.logger.log_training(values, is_last=self.length.is_over(self.progress))
            self.optimizers.warn_of_unused_gradients()
            self.timetable.mark_done("log")

    def plot(self) -> None:
        """Save and log the visualizer's plots of the model."""
        self.logger.log_pictures(self.validator.plot(self.progress.step))
        self.timetable.mark_done("plot")
        self.timer.lap("plots")

    def validate(self) -> None:
        """Score the validation loaders, and pass the scores to the hooks."""
        scores = self.score(self.stopper.check)
        with self.checkpointer.unsafe_to_save:
            self.edits.after_validation(scores)
            self.stopper.agree_on_end()
            self.timetable.mark_done("validate")
        self.timer.lap("validation")

    def score(self, check_stop: Callable[[], None]) -> Scores:
        """Return the scores of the validation loaders, and log them and pass them to the checkpointer."""
        scores, monitored, pictures = self.validator.validate(self.progress.step, check_stop)
        with self.checkpointer.unsafe_to_save:
            self.progress.scores, self.progress.validated_step = scores, self.progress.step
            self.logger.log_scores(scores)
            self.logger.log_pictures(pictures)
            self.checkpointer.update_best(scores, monitored, self.validator.declared_modes)
        return scores

    def run(self) -> None:
        """Call `train` between the hooks' `before_train` and `after_train`.

        If the run is asked to stop, save a checkpoint and re-raise Stopped. After any other error, try to
        save a checkpoint only if the run has a single process, and do not call `after_train`.
        """
        self.seeds.seed_start(self.progress.step)
        self.hooks.call("before_train")
        self.stopper.agree_on_end()
        try:
            self.train()
        except Stopped:
            self.checkpointer.save_before_exit()
            self.keep_scored_weights()
            self.hooks.call("after_train")
            raise
        except Exception:
            if self.trainer.process_count == 1:  # A save needs all processes, and only this one failed.
                self.checkpointer.save_before_exit()
            raise
        self.keep_scored_weights()
        if self.edits.after_train():
            self.finish_again()

    def keep_scored_weights(self) -> None:
        """Give the model, for good, the weights that are scored and saved, such as the averaged ones."""
        self.optimizers.switch_to_eval_mode()
        self.average.copy_to_model()

    def finish_again(self) -> None:
        """Score and save a finished run's model once more, since a hook has changed it."""
        log.info("a hook has changed the weights after the last step, so `final` is replaced")
        self.average.restart()
        if self.validator.validation:
            self.score(check_stop=lambda: None)
        self.checkpointer.save_final_again()
