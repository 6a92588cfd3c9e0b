"""A run's optimizers: their rates, and their state in a form that survives a changed file."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.shards import state_placed_like
from concern.tensors import map_values
from experiment.model.layout import laid_out_like
from experiment.model.weights import first_few
from experiment.optim.groups import AddedGroups, parameters_of
from experiment.optim.named_schedulers import SchedulerRates
from experiment.optim.rates import rates_by_name
from experiment.optim.settings import OptimizerScheduler

log = logging.getLogger("labrig")

# What torch's optimizers keep for a parameter only if an option is on.
STATE_OF_OPTION = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


def options_of(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


class Optimizers:
    """`configured` holds the options of each group as they were before any schedule."""

    def __init__(
        self,
        by_name: dict[str, Optimizer],
        model: nn.Module,
        scheduler: OptimizerScheduler,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self.by_name = by_name
        self.model = model
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.configured = {name: options_of(optimizer.param_groups) for name, optimizer in by_name.items()}
        self.added = {name: AddedGroups(optimizer, scheduler) for name, optimizer in by_name.items()}
        self.reported: set[Tensor] = set()  # as having a gradient and no optimizer
        self.rates = rates_by_name(by_name, self.configured, scheduler, epochs, steps)
        self.schedules = list(dict.fromkeys(self.rates.values()))  # one may drive several optimizers
        self.score_followers = {
            name: one
            for name, one in self.rates.items()
            if isinstance(one, SchedulerRates) and one.follows_scores
        }

    def set_learning_rates(self, epoch: int, step: int) -> None:
        for schedule in self.schedules:
            schedule.move_to(epoch, step)

    def take_up_new_parameters(self) -> None:
        """Hooks may have unfrozen parameters, or added groups. Both train, and follow the schedule."""
        for name, added in self.added.items():
            if added.frozen and any(parameter.requires_grad for parameter in added.frozen):
                added.add_unfrozen(self.all_parameters())
            if len(added.optimizer.param_groups) > (known := len(self.configured[name])):
                self.configured[name] += options_of(added.optimizer.param_groups[known:])
                if name in self.rates:
                    self.rates[name].set_groups(added.optimizer, known)

    def all_parameters(self) -> set[Tensor]:
        return {parameter for optimizer in self.by_name.values() for parameter in parameters_of(optimizer)}

    def without_optimizer(self) -> dict[str, Tensor]:
        """The parameters that have a gradient, which no optimizer takes."""
        taken = self.all_parameters()
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None and parameter not in taken
        }

    def warn_of_unused_gradients(self) -> None:
        strays = self.without_optimizer()
        if names := [name for name, parameter in strays.items() if parameter not in self.reported]:
            self.reported.update(strays.values())
            log.warning(
                f"these parameters get a gradient, but no optimizer of the run has them: {first_few(names)}. "
                "Give them to one, or list them under `train.frozen`"
            )

    def learning_rates(self) -> dict[str, float]:
        """As they are logged: `lr`, `lr_1` and so on, after the optimizer's name if it has one."""
        rates = {}
        for name, optimizer in self.by_name.items():
            prefix = f"{name}/" if name else ""
            for index, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:
                    rates[f"{prefix}lr_{index}" if index else f"{prefix}lr"] = float(group["lr"])
        return rates

    def layout(self, optimizer: Optimizer) -> list[list[str]]:
        """The names of the parameters in each group."""
        return [
            [
                self.names.get(parameter, f"#{number}.{index}")
                for index, parameter in enumerate(group["params"])
            ]
            for number, group in enumerate(optimizer.param_groups)
        ]

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, optimizer in self.by_name.items():
            configured = self.configured.get(name, [])
            configured = configured + options_of(optimizer.param_groups[len(configured) :])  # added just now
            states[name] = {
                "class": type(optimizer).__name__,
                "parameters": self.layout(optimizer),
                "configured": configured,
                "added": self.added[name].state_dict(configured) if name in self.added else [],
                "state_dict": optimizer.state_dict(),
            }
            if name in self.score_followers:
                states[name]["plateau"] = self.score_followers[name].record
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name in states.keys() - self.by_name.keys():
            log.warning(f"the run no longer builds the optimizer `{name}`; its state is left behind")
        for name, optimizer in self.by_name.items():
            saved = states.get(name)
            if saved is None or saved["class"] != type(optimizer).__name__:
                log.warning(f"the checkpoint has no state for {type(optimizer).__name__}; it starts afresh")
                continue
            self.restore_added_groups(name, saved)
            if saved["parameters"] == self.layout(optimizer):
                self.load_alike(optimizer, saved, self.configured[name])
            else:
                self.load_regrouped(optimizer, saved)
            complete_state(optimizer)
            if name in self.score_followers and "plateau" in saved:
                self.score_followers[name].restore(saved["plateau"])

    def restore_added_groups(self, name: str, saved: dict[str, Any]) -> None:
        # A checkpoint without `added` has no record of unfreezing, and `configured` lacks those groups.
        added = saved.get(
            "added", options_of(saved["state_dict"]["param_groups"][len(saved["configured"]) :])
        )
        named, groups = dict(self.model.named_parameters()), []
        for names, options in zip(
            saved["parameters"][len(saved["parameters"]) - len(added) :], added, strict=True
        ):
            if not named.keys() >= set(names):
                log.warning(
                    "a group that was added to the optimizer has parameters from outside the model, and its "
                    "state is lost; make them in the model, or in a Trainer's `build_optimizers`"
                )
                continue
            groups.append(([named[one] for one in names], options))
            if "added" not in saved:
                for one in names:
                    named[one].requires_grad_(True)
        self.added[name].restore(groups)
        self.configured[name][:] = options_of(self.by_name[name].param_groups)  # its schedule has the list

    def load_alike(
        self, optimizer: Optimizer, saved: dict[str, Any], configured: list[dict[str, Any]]
    ) -> None:
        """Loading brings back the old options too. Where the file has changed one, the file wins."""
        groups = saved["state_dict"]["param_groups"]
        for group, old, new in zip(groups, saved["configured"], configured, strict=False):
            group.update({key: value for key, value in new.items() if old.get(key) != value})
        load_state(optimizer, saved["state_dict"])

    def load_regrouped(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """After `frozen` or `parameter_groups` changed, each parameter still gets its own state."""
        old_names = [name for group in saved["parameters"] for name in group]
        by_name = {old_names[index]: state for index, state in saved["state_dict"]["state"].items()}
        names = [name for group in self.layout(optimizer) for name in group]
        state = {index: by_name[name] for index, name in enumerate(names) if name in by_name}
        load_state(optimizer, {**optimizer.state_dict(), "state": state})


def load_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Torch casts a parameter's state to the parameter's dtype, which would round counts and precise sums."""
    parameters = parameters_of(optimizer)
    state_dict = state_dict | {
        "state": {
            index: map_values(partial(state_placed_like, parameters[index]), state)
            if index in range(len(parameters))
            else state
            for index, state in state_dict["state"].items()
        }
    }
    optimizer.load_state_dict(state_dict)
    for index, parameter in enumerate(parameters):
        saved = state_dict["state"].get(index, {})
        for key, value in optimizer.state.get(parameter, {}).items():
            if torch.is_tensor(value) and torch.is_tensor(saved.get(key)) and value.dtype != saved[key].dtype:
                optimizer.state[parameter][key] = value = saved[key].to(value.device)
            if torch.is_tensor(value):
                optimizer.state[parameter][key] = laid_out_like(parameter, value)


def complete_state(optimizer: Optimizer) -> None:
    """An option that was switched on since the checkpoint starts from zeros, as it does in a new run."""
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.RMSprop):
        return
    for group in optimizer.param_groups:
        needed = [key for option, key in STATE_OF_OPTION.items() if group.get(option)]
        for parameter in group["params"]:
            if state := optimizer.state.get(parameter):
                state.update({key: torch.zeros_like(parameter) for key in needed if key not in state})
