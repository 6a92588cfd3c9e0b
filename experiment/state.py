"""Everything about a run that changes as it trains, and so everything that a checkpoint holds."""

import copy
import logging
import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from concern import __version__
from concern.meters import PhaseTimer, RunningMeans
from data.feeds import Batch
from experiment.averaging import Average
from experiment.checkpoint import FORMAT, storable, with_arrays
from experiment.distributed.group import Group
from experiment.evaluator import Evaluator
from experiment.hooks import POINTS, Trace
from experiment.learning_rates import Schedule, nested
from experiment.monitor import Scores, Watcher
from experiment.optimizers import Optimizers
from experiment.parameters import freeze
from experiment.progress import Course, Progress
from experiment.updater import Updater
from experiment.weights import load_exactly

if TYPE_CHECKING:
    from experiment.experiment import Experiment

log = logging.getLogger("labrig")


class RunState:
    def __init__(
        self,
        experiment: "Experiment",
        model: nn.Module,
        device: torch.device,
        progress: Progress,
        config: str,
        group: Group,
    ) -> None:
        assert experiment.train
        self.group = group
        self.experiment, self.settings = experiment, experiment.train
        self.model, self.device, self.progress, self.config = model, device, progress, config
        self.scores: Scores = {}
        self.feed_state: Any = None
        self.watch = PhaseTimer()
        self.average = Average(model, self.settings.ema)
        self.updater = Updater(model, self.settings, device, experiment.precision, self.watch, group)
        for norm in freeze(model, self.settings.frozen):
            norm.eval()
        self.lay_out_course()
        self.gather_hooks()

    def lay_out_course(self) -> None:
        experiment, settings, most = self.experiment, self.settings, self.experiment.most_batches
        feed = settings.data_loader.feed(experiment.seed, True, self.device.type == "cuda", most)
        self.course = Course(feed, settings.accumulate, settings.epochs, settings.steps, most and 2 * most)
        if not self.progress.step:  # with `start_epoch` alone, schedules by step must agree with it
            self.progress.step = self.progress.next_epoch * self.course.steps_left(0)
        self.course.measure(self.progress)
        self.epochs_before = 0.0
        validation, saver = experiment.validation, settings.model_saver
        validation = validation if validation and validation.enabled and validation.data_loaders else None
        self.evaluator = validation and Evaluator(experiment, validation, self.device, self.group)
        intervals = {"log": experiment.logger.log_interval}  # in the order that they are done
        if hasattr(experiment.structure.visualizer, "plot"):
            intervals["plot"] = settings.plot_interval or (validation.interval if validation else None)  # type: ignore[assignment]
        if validation:
            intervals["validate"] = validation.interval
        if not (saver.best_only and validation):
            intervals["save"] = saver.save_interval
        self.timetables = {duty: self.course.timetable(interval) for duty, interval in intervals.items()}
        units = {interval.unit for interval in intervals.values() if interval}
        self.by_the_clock, self.by_epochs = "second" in units, "epoch" in units
        # With every interval in steps, nothing is due between the multiples of this.
        self.stride = (
            math.gcd(*(int(one.amount) for one in intervals.values() if one)) if units == {"step"} else 1
        )

    def gather_hooks(self) -> None:
        settings = self.settings
        trace = settings.trace and self.group.is_first and Trace()
        own = [*nested(settings.scheduler.learning_rate), settings.early_stopping, trace]
        self.listeners: list[Any] = [*own, *self.experiment.hooks]
        watchers = [type(one).__name__ for one in own if isinstance(one, Watcher)]
        for name in [] if self.evaluator else watchers + ["`best_only`"] * settings.model_saver.best_only:
            log.warning(f"without validation, {name} does nothing")
        self.hooks = {
            point: [getattr(one, point) for one in self.listeners if hasattr(one, point)] for point in POINTS
        }

    def adopt(self, optimizers: dict[str, torch.optim.Optimizer], built: list[Any]) -> None:
        """Take charge of the optimizers, and of every component with a state of its own."""
        schedule = self.settings.scheduler.learning_rate
        given = getattr(self.settings.scheduler.optimizer, "keywords", {}).get("lr")
        for rate in nested(schedule):
            if isinstance(rate, Schedule) and None not in (given, rate.lr) and given != rate.lr:
                log.warning(
                    f"{type(rate).__name__}'s own lr of {rate.lr} is used, not the optimizer's {given}"
                )
        self.optimizers = Optimizers(optimizers, self.model, schedule, self.course.epochs, self.course.steps)
        saved_elsewhere = {id(one) for one in (*self.model.modules(), *optimizers.values())}
        saved_elsewhere |= {id(feed.dataset) for feed in self.streams()}
        counts: Counter[str] = Counter()
        self.components: dict[str, Any] = {}
        for one in {id(one): one for one in [self.settings.model_saver, *built]}.values():
            if (
                id(one) not in saved_elsewhere
                and hasattr(one, "state_dict")
                and hasattr(one, "load_state_dict")
            ):
                # By class rather than by place, so that adding a hook does not hand its state to another.
                name = "ModelSaver" if one is self.settings.model_saver else type(one).__name__
                self.components[name + f"#{counts[name]}" * bool(counts[name])] = one
                counts[name] += 1

    def streams(self) -> list[Any]:
        feeds = [self.course.feed, *(self.evaluator.feeds.values() if self.evaluator else ())]
        return [feed for feed in feeds if hasattr(feed, "dataset")]

    def monitored(self) -> list[str]:
        return [one.monitor for one in self.listeners if isinstance(one, Watcher) and one.monitor]

    def begin_step(self, batches: list[Batch]) -> None:
        if self.by_epochs:
            self.epochs_before = self.course.epochs_done(self.progress)
        self.progress.epoch = batches[0].epoch
        self.optimizers.set_rates(self.progress.epoch, self.progress.step)

    def end_step(self, batches: list[Batch]) -> None:
        self.progress.step += 1
        self.progress.next_epoch, self.progress.next_sample = batches[-1].after
        self.feed_state = self.course.feed.state_dict()
        self.average.update()

    def agree_on_end(self) -> None:
        """A hook may have ended the run in one process only."""
        self.progress.ended_by = self.group.any_wish(self.progress.ended_by)

    def due(self) -> list[str]:
        """The duties after this step. After the last, all are due but the periodic save."""
        step, last = self.progress.step, self.course.is_over(self.progress)
        if step % self.stride and not last:
            return []
        epochs = (self.epochs_before, self.course.epochs_done(self.progress))
        due = [
            duty
            for duty, table in self.timetables.items()
            if table.due(step, *epochs) or (last and duty != "save")
        ]
        if self.evaluator and "validate" in due and step <= self.evaluator.settings.exempt and not last:
            due.remove("validate")
        return self.group.first_does(lambda: due) if self.by_the_clock else due

    def capture(self, metrics_bytes: int) -> dict[str, Any]:
        """All processes take part, but only the first gets a whole checkpoint."""
        own = {
            "updater": self.updater.state_dict(),
            "components": {
                name: storable(one.state_dict(), f"{name}.state_dict()")
                for name, one in self.components.items()
            },
        }
        others = self.group.gather(None if self.group.is_first else own)[1:]
        state = own | {
            "format": FORMAT,
            "labrig": __version__,
            "config": self.config,
            "progress": asdict(self.progress),
            "length": self.course.length,
            "threads": torch.get_num_threads(),
            "metrics_bytes": metrics_bytes,
            "scores": self.scores,
            "optimizers": storable(self.optimizers.state_dict(), "the optimizers' state"),
            "stream": storable(self.feed_state, "the dataset's state_dict()"),
            "model": storable(self.model.state_dict(), "the model's state_dict()"),
        }
        if others:
            state["other_processes"] = others
        if self.average.values:
            state["trained_model"] = state["model"]
            with self.average.applied():
                state["model"] = copy.deepcopy(storable(self.model.state_dict(), "the model's state_dict()"))
        return state

    def restore(self, state: dict[str, Any], path: Path) -> None:
        load_exactly(self.model, with_arrays(state["model"]), path)
        self.average.restart()
        if "trained_model" in state:
            load_exactly(self.model, with_arrays(state["trained_model"]), path)
        self.optimizers.load_state_dict(with_arrays(state["optimizers"]))
        self.feed_state = with_arrays(state["stream"])
        self.course.feed.load_state_dict(self.feed_state)
        self.scores = state["scores"]
        self.progress.owed = [duty for duty in self.progress.owed if duty in self.timetables]
        processes = [state, *state.get("other_processes", ())]
        if len(processes) == self.group.size:
            self.restore_own(processes[self.group.rank])
            return
        self.restore_own(state)
        self.updater.outcomes.tally = RunningMeans()
        for one in processes if self.group.is_first else ():
            self.updater.outcomes.tally.merge(one["updater"]["tally"])

    def restore_own(self, state: dict[str, Any]) -> None:
        """What may differ between processes."""
        self.updater.load_state_dict(state["updater"])
        for name in sorted(self.components.keys() | state["components"].keys()):
            if name not in state["components"]:
                log.info(f"{name} has no state in the checkpoint, and starts afresh")
            elif name not in self.components:
                log.info(f"{name} is no longer in the experiment; its state is left behind")
            else:
                self.components[name].load_state_dict(with_arrays(state["components"][name]))

    def close(self) -> None:
        self.course.feed.close()
        if self.evaluator:
            self.evaluator.close()
