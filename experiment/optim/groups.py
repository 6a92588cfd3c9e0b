"""Parameter groups that join an optimizer during a run: those of unfrozen parameters, and a hook's own."""

import logging
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from experiment.optim.kernels import choose_kernels
from experiment.optim.settings import OptimizerScheduler

log = logging.getLogger("labrig")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class AddedGroups:
    """Of one optimizer."""

    def __init__(self, optimizer: Optimizer, scheduler: OptimizerScheduler) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.built = len(optimizer.param_groups)
        self.module = scheduler.made_for.get(optimizer, nn.Module())
        self.frozen = [parameter for parameter in self.module.parameters() if not parameter.requires_grad]
        self.from_file: set[int] = set()  # the indices of the added groups that have the file's options

    def add_unfrozen(self, taken: set[Tensor]) -> None:
        """Add the parameters that have been unfrozen, except those that an optimizer has `taken` already."""
        unfrozen = [one for one in self.frozen if one.requires_grad and one not in taken]
        self.frozen = [one for one in self.frozen if not one.requires_grad]
        if unfrozen:
            self.add_from_file(unfrozen)
            log.info(f"{sum(one.numel() for one in unfrozen):,} unfrozen parameters are trained from now on")

    def add_from_file(self, parameters: list[Any]) -> None:
        for group in self.scheduler.grouped(parameters, self.module):
            self.from_file.add(len(self.optimizer.param_groups))
            self.optimizer.add_param_group(group)
        choose_kernels(self.optimizer, self.module)

    def state_dict(self, configured: list[dict[str, Any]]) -> list[dict[str, Any] | None]:
        """For each added group, the options that a hook gave it, or None if it has the file's."""
        defaults = self.optimizer.defaults
        return [
            None
            if index in self.from_file
            else {key: value for key, value in options.items() if value != defaults.get(key)}
            for index, options in enumerate(configured)
            if index >= self.built
        ]

    def restore(self, groups: list[tuple[list[Any], dict[str, Any] | None]]) -> None:
        """Add the groups that a checkpoint had, each as its parameters and its options."""
        for parameters, options in groups:
            present = set(parameters_of(self.optimizer))  # if the file no longer freezes them
            if not (missing := [one for one in parameters if one not in present]):
                continue
            if options is None:
                self.add_from_file(missing)
            else:
                self.optimizer.add_param_group(options | {"params": missing})
        if groups:
            ignore_repeats(self.optimizer, {one for parameters, _ in groups for one in parameters})


def ignore_repeats(optimizer: Any, restored: set[Tensor]) -> None:
    """A hook that does not remember having added its group adds it again after a resume."""
    add = optimizer.add_param_group

    def add_unless_restored(group: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if not (given and restored.issuperset(one[1] if isinstance(one, tuple) else one for one in given)):
            add(group | {"params": given})

    optimizer.add_param_group = add_unless_restored
