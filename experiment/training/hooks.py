"""Hooks: the user's additions to the loop."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch

from concern.errors import suggest
from concern.files import shown
from concern.other_tools import CALLBACK_METHODS
from experiment.training.trainer import Trainer

log = logging.getLogger("labrig")


class Hook(Protocol):
    """A hook has any of these methods. They are called in this order, and hooks in the order listed.

    With `state_dict` and `load_state_dict` it is saved in checkpoints, and restored before `before_train`.
    """

    any_method_suffices: ClassVar[bool] = True

    def before_train(self, trainer: Trainer) -> None:
        """At each start, resumed or not."""

    def before_epoch(self, trainer: Trainer) -> None:
        """Once for each epoch, before its first batch is fetched. `trainer.epoch` is its number."""

    def before_step(self, trainer: Trainer) -> None:
        """The learning rate is set, and `trainer.step` counts the steps before this one."""

    def after_backward(self, trainer: Trainer) -> None:
        """The gradients are complete, summed over the processes and unscaled, and not yet clipped."""

    def after_step(self, trainer: Trainer) -> None:
        """After the update, and before that step's logging, validation and checkpoint."""

    def after_epoch(self, trainer: Trainer) -> None:
        """Once for each epoch that is completed, right after its last `after_step`."""

    def after_validation(self, trainer: Trainer, scores: dict[str, dict[str, float]]) -> None:
        """`scores` holds each loader's metrics."""

    def after_train(self, trainer: Trainer) -> None:
        """When the loop ends, whether finished or stopped, but not after an error."""


POINTS = [name for name in vars(Hook) if name.startswith(("before_", "after_"))]


class Hooks:
    """Calls every hook that has a method for the point."""

    def __init__(self, hooks: Sequence[Any], trainer: Trainer) -> None:
        self.trainer = trainer
        self.methods: dict[str, list[Callable[..., None]]] = {point: [] for point in POINTS}
        for hook in hooks:
            self.add(hook)

    def add(self, hook: Any) -> None:
        for point, methods in self.methods.items():
            if hasattr(hook, point):
                methods.append(getattr(hook, point))

    def call(self, point: str, *arguments: Any) -> None:
        for method in self.methods[point]:
            method(self.trainer, *arguments)


def hook_mistakes(hook: Any) -> Iterator[tuple[str, str]]:
    """The methods of a hook's class that look meant for the loop, but that it would not or could not call.

    Each is given as a problem and its fix.
    """
    for name, method in inspect.getmembers(hook, inspect.isfunction):
        if name not in POINTS and name.startswith(("before_", "after_")):
            yield f"the loop never calls {hook.__name__}.{name}", suggest(name, POINTS)
        elif name in POINTS and not isinstance(inspect.getattr_static(hook, name), staticmethod):
            wanted = list(inspect.signature(getattr(Hook, name)).parameters)
            try:
                inspect.signature(method).bind(*wanted)
            except TypeError:
                yield f"{hook.__name__}.{name} takes other arguments", f"write `{name}({', '.join(wanted)})`"


def leftover_callbacks(hook: Any) -> Iterator[tuple[str, str]]:
    """The same for methods of a Lightning or transformers callback, unless the hook calls them itself."""
    methods = dict(inspect.getmembers(hook, inspect.isfunction))
    used = {name for method in methods.values() for name in method.__code__.co_names}
    for name, method in methods.items():
        is_empty_default = str(method.__module__).endswith((".callbacks.callback", ".trainer_callback"))
        if (name in CALLBACK_METHODS or name.startswith("on_")) and not is_empty_default and name not in used:
            ours = CALLBACK_METHODS.get(name)
            fix = f"move its code to `{ours}`" if ours else f"move its code to one of {', '.join(POINTS)}"
            yield f"the loop never calls {hook.__name__}.{name}", fix


class Trace:
    """Profiles a few steps, after two that warm up."""

    def before_train(self, trainer: Trainer) -> None:
        self.file = trainer.folder / "trace.json"
        left = (trainer.total_steps or trainer.step + 5) - trainer.step
        schedule = torch.profiler.schedule(wait=0, warmup=min(2, max(left - 3, 0)), active=3, repeat=1)
        self.profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=self.write)
        self.profiler.start()

    def after_step(self, trainer: Trainer) -> None:
        self.profiler.step()

    def after_train(self, trainer: Trainer) -> None:
        self.profiler.stop()

    def write(self, profiler: Any) -> None:
        profiler.export_chrome_trace(str(self.file))
        log.info(f"wrote {shown(self.file)}; open it in chrome://tracing or Perfetto")
