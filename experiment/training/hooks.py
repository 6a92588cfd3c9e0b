"""Hooks: the user's additions to the loop."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import torch

from concern.code_origin import is_labrig_class
from concern.errors import suggest
from concern.files import display_path
from concern.other_tools import CALLBACK_METHODS
from experiment.training.hook_modes import ModeKeeper
from experiment.training.trainer import Trainer

log = logging.getLogger("labrig")


class Hook(Protocol):
    """A hook may have any of these methods. The loop calls them in this order, and hooks in the order listed.

    Checkpoints hold a hook's `state_dict`, or else the attributes that the run has changed.
    """

    any_method_suffices: ClassVar[bool] = True

    def before_train(self, trainer: Trainer) -> None:
        """Run at each start of the run, whether it is resumed or not."""

    def before_epoch(self, trainer: Trainer) -> None:
        """Run once for each epoch, before its first batch is fetched. `trainer.epoch` is its number."""

    def before_step(self, trainer: Trainer) -> None:
        """Run before each step, once its learning rate is set. `trainer.step` counts the earlier steps."""

    def after_backward(self, trainer: Trainer) -> None:
        """Run when the gradients are complete, summed over the processes and unscaled, but not clipped."""

    def after_step(self, trainer: Trainer) -> None:
        """Run after the update, and before that step's logging, validation and checkpoint."""

    def after_epoch(self, trainer: Trainer) -> None:
        """Run once for each epoch that is completed, right after its last `after_step`."""

    def after_validation(self, trainer: Trainer, scores: dict[str, dict[str, float]]) -> None:
        """Run after each validation. `scores` holds each loader's metrics."""

    def after_train(self, trainer: Trainer) -> None:
        """Run when the loop ends, whether finished or stopped, but not after an error.

        The model has the weights that were scored. If the hook changes them, they are scored and saved again.
        """


POINTS = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]


class Hooks:
    """The hooks of a run. A `point` is the name of a hook method, such as "after_step"."""

    def __init__(self, hooks: Sequence[Any], trainer: Trainer) -> None:
        self.trainer = trainer
        self.mode_keeper = ModeKeeper(trainer)
        self.hooks: list[Any] = []
        self.methods: dict[str, list[Callable[..., None]]] = {point: [] for point in POINTS}
        for hook in hooks:
            self.add(hook)

    def add(self, hook: Any) -> None:
        """Add a hook, which is called after those that are there already."""
        self.hooks.append(hook)
        for point, methods in self.methods.items():
            if hasattr(hook, point):
                method = getattr(hook, point)
                is_watched = point != "after_train" and not is_labrig_class(type(hook))
                methods.append(partial(self.mode_keeper.call, method) if is_watched else method)

    def having(self, point: str) -> list[Any]:
        """Return the hooks that define the method named `point`, such as "before_epoch"."""
        return [hook for hook in self.hooks if hasattr(hook, point)]

    def call(self, point: str, *arguments: Any) -> None:
        """Call the method named `point` of each hook that has it, with the trainer and then `arguments`."""
        for method in self.methods[point]:
            method(self.trainer, *arguments)


def hook_mistakes(hook: Any) -> Iterator[tuple[str, str]]:
    """Yield `(problem, fix)` for each method of a hook class that has a wrong name or a wrong signature.

    Only methods whose names start with `before_` or `after_` are checked.
    """
    for name, method in inspect.getmembers(hook, inspect.isfunction):
        if name not in POINTS and name.startswith(("before_", "after_")):
            yield f"the loop never calls {hook.__name__}.{name}", suggest(name, POINTS)
        elif name in POINTS and not isinstance(inspect.getattr_static(hook, name), staticmethod):
            parameters = list(inspect.signature(getattr(Hook, name)).parameters)
            try:
                inspect.signature(method).bind(*parameters)
            except TypeError:
                yield (
                    f"{hook.__name__}.{name} takes other arguments",
                    f"write `{name}({', '.join(parameters)})`",
                )


def leftover_callbacks(hook: Any) -> Iterator[tuple[str, str, bool]]:
    """Yield `(problem, fix, is_sure)` for each method of a hook class that is named like another library's.

    Lightning and transformers call methods such as `on_train_epoch_end`, and labrig's loop does not.
    The mistake is sure if the method is one of their events, and the class lacks labrig's method for it.
    """
    for name, method in inspect.getmembers(hook, inspect.isfunction):
        # Those libraries' base classes have an empty method for every event.
        is_inherited = str(method.__module__).endswith((".callbacks.callback", ".trainer_callback"))
        if (name in CALLBACK_METHODS or name.startswith("on_")) and not is_inherited:
            point = CALLBACK_METHODS.get(name)
            destination = f"`{point}`" if point else f"one of {', '.join(POINTS)}"
            fix = f"move its code to {destination}, or rename it if the hook calls it itself"
            is_sure = name.startswith("on_") and point is not None and not hasattr(hook, point)
            yield f"the loop never calls {hook.__name__}.{name}", fix, is_sure


class Trace:
    """A hook that profiles three steps, after two that warm up, and writes a Chrome trace of them."""

    def before_train(self, trainer: Trainer) -> None:
        """Start the profiler. If fewer than five steps remain, the warm-up is shortened."""
        self.file = trainer.folder / "trace.json"
        steps_left = (trainer.total_steps or trainer.step + 5) - trainer.step
        schedule = torch.profiler.schedule(wait=0, warmup=min(2, max(steps_left - 3, 0)), active=3, repeat=1)
        self.profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=self.write)
        self.profiler.start()

    def after_step(self, trainer: Trainer) -> None:
        self.profiler.step()

    def after_train(self, trainer: Trainer) -> None:
        self.profiler.stop()

    def write(self, profiler: Any) -> None:
        profiler.export_chrome_trace(str(self.file))
        log.info(f"wrote {display_path(self.file)}; open it in chrome://tracing or Perfetto")
