"""Giving modules their modes back after a hook has switched the model to eval mode only to run it."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from experiment.training.hook_count import uncounted
from experiment.training.trainer import Trainer

log = logging.getLogger("labrig")


class ModeKeeper:
    """Calls the user's hook methods, and undoes an `eval()` that a method made only to run the model.

    Otherwise a hook that forgets `train()` would leave the run without dropout, and one that calls it would
    turn on dropout and running statistics in the frozen parts. A change of mode is kept if the hook does not
    run the model, or switches only a part of it.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.has_reported = False

    @cached_property
    def modules(self) -> dict[nn.Module, None]:
        """The model's modules, as an ordered set. Walking the model for each call would slow the steps."""
        return dict.fromkeys(self.trainer.model.modules())

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.trainer.model.parameters())

    def call(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call a hook's method, and restore the modes if it has run the model in eval mode."""
        root = self.trainer.module
        if not root.training:
            method(*arguments)
            return
        modes, trained = [module.training for module in self.modules], self.count_trained()
        if not self.runs_in_eval_mode(method, *arguments):
            return
        earlier_modes = dict(zip(self.modules, modes, strict=True))
        if not root.training:
            root.train()  # This reaches the modules that were added during the run.
        elif self.count_trained() == trained:
            # The hook has called `train()`, and whatever it put in eval mode after that is meant to stay so.
            earlier_modes = {
                module: False for module, mode in earlier_modes.items() if module.training > mode
            }
        else:
            return  # The hook has also frozen or unfrozen a part, and so chooses the modes itself.
        for module, mode in earlier_modes.items():
            module.training = mode
        if earlier_modes and not self.has_reported:
            self.has_reported = True
            log.info("a hook has run the model in eval mode, so each module gets its earlier mode back")

    def runs_in_eval_mode(self, method: Callable[..., None], *arguments: Any) -> bool:
        """Call the method, and return whether the model was in eval mode when the method first ran it."""
        is_in_eval_mode = False

        def observe(module: nn.Module, _: Any) -> None:
            nonlocal is_in_eval_mode
            if module in self.modules:
                is_in_eval_mode = not self.trainer.module.training
                handle.remove()

        # A hook on the model itself would get into any copy that the method makes or saves.
        with uncounted(register_module_forward_pre_hook(observe)) as handle:
            method(*arguments)
        return is_in_eval_mode

    def count_trained(self) -> int:
        return sum(parameter.requires_grad for parameter in self.parameters)
