"""Parameter groups that are added to an optimizer during a run, by a hook or for unfrozen parameters."""

import logging
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from experiment.optim.kernels import choose_kernels
from experiment.optim.settings import OptimizerScheduler

log = logging.getLogger("labrig")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all of the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class AddedGroups:
    """The parameter groups that were added to one optimizer during the run."""

    def __init__(self, optimizer: Optimizer, scheduler: OptimizerScheduler) -> None:
        """Record the optimizer's initial group count, and the frozen parameters that may join it later."""
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.built_count = len(optimizer.param_groups)
        # An optimizer that a Trainer made by hand has no module, so no unfrozen parameters are added to it.
        self.module = scheduler.made_for.get(optimizer, nn.Module())
        self.frozen_parameters = [
            parameter for parameter in self.module.parameters() if not parameter.requires_grad
        ]
        self.from_file: set[int] = set()  # These are the indices of added groups with the file's options.

    def add_unfrozen(self, optimized_parameters: set[Tensor]) -> None:
        """Add newly unfrozen parameters to the optimizer, except those in `optimized_parameters`."""
        new_parameters = [
            parameter
            for parameter in self.frozen_parameters
            if parameter.requires_grad and parameter not in optimized_parameters
        ]
        self.frozen_parameters = [
            parameter for parameter in self.frozen_parameters if not parameter.requires_grad
        ]
        if new_parameters:
            self.add_from_file(new_parameters)
            count = sum(parameter.numel() for parameter in new_parameters)
            log.info(f"{count:,} unfrozen parameters are trained from now on")

    def add_from_file(self, parameters: list[Any]) -> None:
        """Add these parameters to the optimizer, grouped as the experiment's `parameter_groups` says."""
        for group in self.scheduler.split_into_groups(parameters, self.module):
            self.from_file.add(len(self.optimizer.param_groups))
            self.optimizer.add_param_group(group)
        choose_kernels(self.optimizer, self.module)

    def state_dict(self, configured: list[dict[str, Any]]) -> list[dict[str, Any] | None]:
        """Return, for a checkpoint, the options of each parameter group that was added during the run.

        For a group that a hook added, the item holds the options that differ from the optimizer's defaults.
        It is None for a group whose options come from the experiment file. `configured` has the options of
        all the optimizer's groups before any schedule changed them.
        """
        defaults = self.optimizer.defaults
        states: list[dict[str, Any] | None] = []
        for index, options in enumerate(configured[self.built_count :], self.built_count):
            if index in self.from_file:
                states.append(None)
            else:
                states.append({key: value for key, value in options.items() if value != defaults.get(key)})
        return states

    def restore(self, groups: list[tuple[list[Any], dict[str, Any] | None]]) -> None:
        """On a resume, add back the parameter groups that had been added to the optimizer during the run.

        Each item of `groups` is `(parameters, options)`. The options are None for a group that takes them
        from the experiment file.
        """
        for parameters, options in groups:
            # If the experiment file was edited to unfreeze a parameter, the optimizer has it already.
            present_parameters = set(parameters_of(self.optimizer))
            missing_parameters = [
                parameter for parameter in parameters if parameter not in present_parameters
            ]
            if not missing_parameters:
                continue
            if options is None:
                self.add_from_file(missing_parameters)
            else:
                self.optimizer.add_param_group(options | {"params": missing_parameters})
        if groups:
            ignore_restored_groups(
                self.optimizer, {parameter for parameters, _ in groups for parameter in parameters}
            )


def ignore_restored_groups(optimizer: Any, restored_parameters: set[Tensor]) -> None:
    """Patch the optimizer's `add_param_group` to ignore a group that was restored from a checkpoint.

    A hook that added a parameter group, and saves no state of its own, adds the group again after a resume.
    torch would then raise an error, because those parameters are already in the optimizer.
    """
    add_param_group = optimizer.add_param_group

    def add_unless_restored(group: dict[str, Any]) -> None:
        """Call the real `add_param_group`, unless a resume has already restored all the group's parameters.

        A hook may add its group a second time after a resume, and torch raises an error for duplicates.
        """
        entries = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        # An entry may be a pair of a name and a parameter, as `named_parameters` gives them.
        parameters = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if not (parameters and restored_parameters.issuperset(parameters)):
            add_param_group(group | {"params": entries})

    optimizer.add_param_group = add_unless_restored
