"""The training loop."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from concern.errors import InputError
from concern.seeding import seed_globals
from concern.tensors import to_device
from data.feeds import Batch
from experiment.accounts import Accounts
from experiment.evaluator import plot
from experiment.findings import Outputs
from experiment.forward import own_name, scalar
from experiment.journal import Journal
from experiment.monitor import Scores, full_name
from experiment.run_folder import WORST
from experiment.saver import periodic_name
from experiment.settings import TrainSettings
from experiment.state import RunState
from experiment.stopping import Stopped, StopRequests

if TYPE_CHECKING:
    from experiment.experiment import Experiment

log = logging.getLogger("labrig")


class Trainer:
    """Runs the loop. A subclass may replace `build_optimizers` and `train_step`, and add a `state_dict`.

    Subclasses and hooks may read `experiment`, `settings`, `model`, `optimizers`, `device`, `folder`, `step`,
    `epoch`, `total_steps`, `process_index` and `process_count`, and call `optimize`, `record` and `stop`.
    """

    experiment: "Experiment"
    settings: TrainSettings
    model: nn.Module
    optimizers: dict[str, Optimizer]
    device: torch.device
    folder: Path

    def build_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name. A name leads the values logged for it; the usual single one has none."""
        return {"": self.settings.scheduler.create_optimizer(self.model)}

    def train_step(self, batches: list[Any]) -> None:
        """Take one step on `accumulate` batches, which are already on the device."""
        self.optimize(batches, self._forward)

    def optimize(self, batches: list[Any], compute_loss: Callable[[Any], Any], optimizer: str = "") -> None:
        """Update one optimizer, with the file's precision, clipping and logging.

        `compute_loss(batch)` returns what a model does, or just the loss.
        """
        if optimizer not in self.optimizers or len(batches) != len(self._batches):
            raise InputError(f"optimize() takes the step's batches and one of {list(self.optimizers)}")
        given = [Batch(batch, *fetched[1:]) for fetched, batch in zip(self._batches, batches, strict=True)]
        self._state.updater.update(given, compute_loss, optimizer, self.optimizers[optimizer], self.step + 1)

    def record(self, name: str, value: Any) -> None:
        """Log the mean of a value over the steps until the next logging step."""
        value = scalar(value)
        self._state.updater.outcomes.tally.add(
            own_name(name), value.detach() if torch.is_tensor(value) else value
        )

    def stop(self, reason: str) -> None:
        """Make this step the run's last."""
        self._state.progress.ended_by = str(reason)

    @property
    def step(self) -> int:
        return self._state.progress.step

    @property
    def epoch(self) -> int:
        return self._state.progress.epoch

    @property
    def total_steps(self) -> int | None:
        return self._state.course.steps

    @property
    def process_index(self) -> int:
        return self._state.group.rank

    @property
    def process_count(self) -> int:
        return self._state.group.size

    def _fit(self, state: RunState, journal: Journal, stops: StopRequests, accounts: Accounts) -> None:
        self._state, self._journal, self._stops, self._accounts = state, journal, stops, accounts
        stops.background = accounts.background
        self._forward = partial(
            torch.compile(self.model) if self.settings.compile else self.model, training=True
        )
        self.folder = journal.folder
        self._whole = False  # whether a checkpoint taken now would be one that a straight run passes through
        self._saved_step = self.step
        for optimizer in self.optimizers.values() if state.updater.exchanges else ():
            optimizer.register_step_pre_hook(self._before_optimizer_step)
        seed_globals(self.experiment.seed, "start", self.step, device=self.device)
        self._call_hooks("before_train")
        state.agree_on_end()
        try:
            self._loop()
        except Exception as error:
            together = isinstance(error, Stopped) or self.process_count == 1  # a checkpoint needs them all
            if together and self._whole:
                self._save_place()
            if isinstance(error, Stopped):
                self._call_hooks("after_train")
            raise
        self._call_hooks("after_train")

    def _loop(self) -> None:
        state, progress = self._state, self._state.progress
        steps = state.course.batches_by_step(progress.position, state.group.share)
        self._do_what_is_owed()
        while not state.course.is_over(progress):
            self._accounts.background.check()
            self._stops.check()
            state.watch.lap("other")
            batches = next(steps)
            state.watch.lap("data")
            self._take_step(batches)
            self._do_what_is_owed()
        self._log()
        self._save([] if self.settings.model_saver.best_suffices else ["final"], wait=True)

    def _take_step(self, batches: list[Batch]) -> None:
        state = self._state
        self._whole, self._batches = False, batches
        state.begin_step(batches)
        stream = f"step of process {state.group.rank}" if state.group.rank else "step"
        seed_globals(self.experiment.seed, stream, state.progress.step, device=self.device)
        self._call_hooks("before_step")
        self.train_step([to_device(batch.content, self.device) for batch in batches])
        state.end_step(batches)
        self._call_hooks("after_step")
        state.progress.ended_by = self._stops.confer(state.progress.ended_by, self.model)
        state.progress.owed = state.due()
        self._journal.bar.update()

    def _do_what_is_owed(self) -> None:
        """Each duty is struck off when done, so a run stopped in the middle of one does it on resuming."""
        owed, saver, group = self._state.progress.owed, self.settings.model_saver, self._state.group
        self._whole = True
        if not (owed or saver.signal_path):
            return
        names = []
        while owed:
            if owed[0] == "log":
                self._log()
            elif owed[0] == "plot":
                self._plot()
            elif owed[0] == "validate":
                names += ["best"] * self._validate()
            else:
                names.append(periodic_name(self.epoch, self.step))
            self._state.timetables[owed.pop(0)].restart()
        requests = group.first_does(lambda: saver.requests(self.folder)) if saver.signal_path else []
        if requests:
            names.append(periodic_name(self.epoch, self.step))
        if names:
            self._save(list(dict.fromkeys(names)), wait=bool(requests))
        for request in requests if group.is_first else ():
            request.unlink(missing_ok=True)
            log.info(f"saved {names[-1]}, as asked")
        self._whole = True

    def _log(self) -> None:
        whole, self._whole = self._whole, False
        if means := self._state.updater.outcomes.take_means():
            last = self._state.course.is_over(self._state.progress)
            self._journal.losses(means | self._state.optimizers.rates(), last)
        self._whole = whole

    def _plot(self) -> None:
        if self.process_index:
            return
        with self._state.average.applied():
            album = plot(self.experiment, self.model, self.device, self._picture_folder())
        self._journal.pictures({"plot": album})
        self._state.watch.lap("plots")

    def _validate(self) -> bool:
        """Score the model, and say whether it is the best so far."""
        state, saver, evaluator = self._state, self.settings.model_saver, self._state.evaluator
        assert evaluator
        pictures = self._picture_folder() if evaluator.settings.visualize else None
        outputs = Outputs(
            pictures, evaluator.settings.max_pictures, worst=self.folder / WORST / f"step_{self.step}"
        )
        state.group.settle(state.average.values)  # each averaged its own buffers
        with state.average.applied():
            scores = evaluator.evaluate(self.model, outputs, self._stops.check)
        monitor = saver.monitor or evaluator.main_metric(scores)
        for name in (monitor, *state.monitored()):
            full_name(name, scores)  # a wrong name must fail while the run can still be saved
        self._whole = False
        state.scores, state.progress.validated = scores, self.step
        self._journal.scores(scores)
        self._journal.pictures(outputs.albums)
        is_best = saver.record.update(scores, self.step, monitor, saver.mode)
        self._call_hooks("after_validation", scores)
        state.agree_on_end()
        state.watch.lap("validation")
        return is_best

    def _save(self, names: list[str], wait: bool = False) -> None:
        self._whole = False
        self._state.watch.lap("other")
        if names:
            self._accounts.save(names)
            self._saved_step = self.step
        if wait:
            self._accounts.background.wait()
        self._state.watch.lap("checkpoints")

    def _save_place(self) -> None:
        """Before the run ends early. It may have saved this step already, and be writing still."""
        names = [periodic_name(self.epoch, self.step)] * (self.step > self._saved_step)
        self._save(names, wait=True)
        for name in names:
            log.info(f"saved {name}")

    def _before_optimizer_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        assert self._state.updater.exchanges
        share = sum(len(one.samples) for one in self._batches) / sum(one.total for one in self._batches)
        self._state.updater.exchanges.before_step(optimizer, share)

    def _picture_folder(self) -> Path:
        return self.folder / "visualize" / f"step_{self.step}"

    def _call_hooks(self, point: str, *arguments: Scores) -> None:
        for method in self._state.hooks[point]:
            method(self, *arguments)
