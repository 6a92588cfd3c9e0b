"""The call that peft's AdaLoRA and AdaMSS need after each step, to prune their adapters."""

import logging
from typing import Any

import torch
from torch import nn

from concern.code_origin import is_library_instance
from concern.errors import InputError
from concern.shards import is_sharded
from concern.tensors import map_tensors

log = logging.getLogger("labrig")

# peft keeps the importance of each rank in these attributes, which are in no state dict.
ADALORA_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")
ADAMSS_SCORES = ("exp_avg_ipt_A", "exp_avg_ipt_B", "exp_avg_unc_A", "exp_avg_unc_B")


def rank_allocations(model: nn.Module, total_steps: int | None) -> list["RankAllocation"]:
    """Return a hook for each of the model's trained peft tuners that needs `update_and_allocate`."""
    hooks: list[RankAllocation] = []
    tuner: Any
    for tuner in model.modules():
        if not (
            is_library_instance(tuner, "peft.tuners.tuners_utils", "BaseTuner")
            and hasattr(type(tuner), "update_and_allocate")
            and any(parameter.requires_grad for parameter in tuner.parameters())
        ):
            continue
        if "rankallocator" in vars(tuner):
            hooks.append(AdaLoraAllocation(tuner, total_steps))
        elif any(getattr(config, "use_asa", False) for config in tuner.peft_config.values()):
            hooks.append(RankAllocation(tuner))
    return hooks


class RankAllocation:
    """A hook that calls a peft tuner's `update_and_allocate` after each step, unless the user's code does."""

    def __init__(self, tuner: Any) -> None:
        if any(map(is_sharded, tuner.parameters())):
            raise InputError(
                f"{type(tuner).__name__} needs `update_and_allocate` after each step, which cannot rank "
                "sharded weights; leave `train.sharding` out, or use LoRA"
            )
        self.tuner = tuner
        self.is_called_by_user: bool | None = None  # The first step shows it.

    def before_step(self, trainer: Any) -> None:
        """Before the first step, wrap the tuner's method, to see whether a hook or a Trainer calls it."""
        if self.is_called_by_user is not None:
            return
        self.is_called_by_user = False
        method = self.tuner.update_and_allocate

        def observed_method(*args: Any, **kwargs: Any) -> Any:
            self.is_called_by_user = True
            return method(*args, **kwargs)

        self.tuner.update_and_allocate = observed_method

    def after_step(self, trainer: Any) -> None:
        """Let the tuner rank and prune its adapters, by the gradients of the step that has just ended."""
        vars(self.tuner).pop("update_and_allocate", None)
        if self.is_called_by_user:
            return
        gradients = [parameter.grad for parameter in self.tuner.parameters() if parameter.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():  # The update was skipped.
            for gradient in gradients:
                gradient.zero_()
        self.allocate(trainer.step - 1)

    def allocate(self, step: int) -> None:
        """Call `update_and_allocate` for `step`, which counts from 0."""
        self.tuner.update_and_allocate(step)

    def places(self) -> list[tuple[Any, str]]:
        """Return `(object, attribute's name)` for each value that the tuner keeps from step to step."""
        return [
            (layer, name) for layer in self.tuner.modules() for name in ADAMSS_SCORES if name in vars(layer)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"values": [getattr(owner, name) for owner, name in self.places()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.tuner.parameters()).device
        values = map_tensors(state["values"], lambda tensor: tensor.to(device, copy=True))
        for (owner, name), value in zip(self.places(), values, strict=False):
            setattr(owner, name, value)


class AdaLoraAllocation(RankAllocation):
    """The RankAllocation of AdaLoRA, which fixes its ranks at one step and masks the others from then on."""

    def __init__(self, tuner: Any, total_steps: int | None) -> None:
        """Prepare the hook, and warn if a run of `total_steps` ends before the ranks are fixed."""
        super().__init__(tuner)
        self.config = tuner.rankallocator.peft_config
        self.last_step = self.config.total_step - self.config.tfinal
        if total_steps and total_steps <= self.last_step:
            log.warning(
                f"AdaLoRA reaches `target_r` after step {self.last_step + 1}, but the run has {total_steps} "
                "steps; make its `total_step` the run's length, and its `tfinal` at least 1"
            )

    def allocate(self, step: int) -> None:
        """Call `update_and_allocate`. If the run started past the step that fixes the ranks, fix them now."""
        if step >= self.last_step and not (self.config.rank_pattern or self.tuner.rankallocator.ipt):
            self.tuner.rankallocator.update_ipt(self.tuner.model)
            step = self.last_step
        super().allocate(step)

    def places(self) -> list[tuple[Any, str]]:
        return [(self.config, "rank_pattern"), *((self.tuner.rankallocator, name) for name in ADALORA_SCORES)]
