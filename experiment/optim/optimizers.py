"""A run's optimizers: setting their rates, and saving state that still loads if the experiment is edited."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.shards import place_like, place_state_like
from concern.tensors import map_values
from experiment.model.layout import laid_out_like
from experiment.model.weights import first_few
from experiment.optim.groups import AddedGroups, parameters_of
from experiment.optim.master_weights import MasterWeights
from experiment.optim.modes import OptimizerMode, has_modes
from experiment.optim.rates import RateDriver
from experiment.optim.settings import OptimizerScheduler

log = logging.getLogger("labrig")

# While one of these options is on, torch's optimizers keep one more tensor for each parameter.
STATE_OF_OPTION = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


def options_of(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a copy of each parameter group without its `params`."""
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


class Optimizers:
    """The optimizers of a run, with their schedules and the groups that are added to them during the run.

    `configured` holds, by the optimizer's name, the options of each group as they were before any schedule
    changed them. `hooks` lists the schedules that the loop must call like any other hook.
    """

    def __init__(
        self,
        by_name: dict[str, Optimizer],
        model: nn.Module,
        scheduler: OptimizerScheduler,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        """Record each optimizer's initial options, and build the learning-rate schedules.

        `epochs` and `steps` are the run's length, each None if it is unknown.
        """
        self.by_name = by_name
        self.model = model
        self.parameter_names = {parameter: name for name, parameter in model.named_parameters()}
        self.configured = {name: options_of(optimizer.param_groups) for name, optimizer in by_name.items()}
        self.added_groups = {name: AddedGroups(optimizer, scheduler) for name, optimizer in by_name.items()}
        self.warned_parameters: set[Tensor] = set()  # These have a gradient and no optimizer.
        self.rate_driver = RateDriver(by_name, self.configured, scheduler, epochs, steps)
        self.hooks = self.rate_driver.hooks()
        self.plateau_schedulers = self.rate_driver.plateau_schedulers()
        self.master_weights = MasterWeights(by_name.values(), model)
        self.modes = {
            name: OptimizerMode(optimizer, self.master_weights)
            for name, optimizer in by_name.items()
            if has_modes(optimizer)
        }

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """In the block, each optimizer with an eval mode is in it, and the model has that mode's weights."""
        with ExitStack() as stack:
            for mode in self.modes.values():
                stack.enter_context(mode.evaluating())
            yield

    def switch_to_eval_mode(self) -> None:
        """Call `eval()` of each optimizer that has an eval mode, when training is over."""
        for mode in self.modes.values():
            mode.optimizer.eval()

    def set_learning_rates(self, epoch: int, step: int) -> None:
        """Set each optimizer's learning rates for the next update. `step` is the number of finished steps."""
        self.rate_driver.move_to(epoch, step)

    def add_new_parameters(self) -> None:
        """Add newly unfrozen parameters to the optimizers, and apply the schedule to each new group.

        The loop calls this before each update, since a hook may have unfrozen parameters or called
        `add_param_group`.
        """
        for name, added_groups in self.added_groups.items():
            frozen_parameters = added_groups.frozen_parameters
            if frozen_parameters and any(parameter.requires_grad for parameter in frozen_parameters):
                added_groups.add_unfrozen(self.all_parameters())
            groups, known_count = added_groups.optimizer.param_groups, len(self.configured[name])
            if len(groups) > known_count:
                self.configured[name] += options_of(groups[known_count:])
                self.rate_driver.update_groups(name, known_count)
                if name in self.modes and self.modes[name].is_training:
                    self.modes[name].optimizer.train()  # Each group has a mode of its own.

    def all_parameters(self) -> set[Tensor]:
        """Return the parameters that any of the optimizers has."""
        return {parameter for optimizer in self.by_name.values() for parameter in parameters_of(optimizer)}

    def parameters_without_optimizer(self) -> dict[str, Tensor]:
        """Return the model's parameters that have a gradient but are in no optimizer, by name."""
        optimized_parameters = self.all_parameters()
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None and parameter not in optimized_parameters
        }

    def warn_of_unused_gradients(self) -> None:
        """Warn of parameters that have a gradient but are in no optimizer, once for each."""
        parameters = self.parameters_without_optimizer()
        if names := [
            name for name, parameter in parameters.items() if parameter not in self.warned_parameters
        ]:
            self.warned_parameters.update(parameters.values())
            log.warning(
                f"these parameters get a gradient, but no optimizer of the run has them: {first_few(names)}. "
                "Give them to one, or list them under `train.frozen`"
            )

    def learning_rates(self) -> dict[str, float]:
        """Return the learning rate of each parameter group, under its name in the log.

        The names are `lr`, `lr_1` and so on. A named optimizer adds its name as a prefix, as in `body/lr`.
        """
        rates = {}
        for name, optimizer in self.by_name.items():
            prefix = f"{name}/" if name else ""
            for index, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:
                    rates[f"{prefix}lr_{index}" if index else f"{prefix}lr"] = float(group["lr"])
        return rates

    def names_in_groups(self, optimizer: Optimizer) -> list[list[str]]:
        """Return the names of the parameters in each of the optimizer's groups.

        A parameter from outside the model is named by its position: `#1.0` is parameter 0 of group 1.
        """
        return [
            [
                self.parameter_names.get(parameter, f"#{number}.{index}")
                for index, parameter in enumerate(group["params"])
            ]
            for number, group in enumerate(optimizer.param_groups)
        ]

    def parameters_by_name(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Return the optimizer's parameters, under the names that `names_in_groups` gives them."""
        names = [name for group in self.names_in_groups(optimizer) for name in group]
        return dict(zip(names, parameters_of(optimizer), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint holds under `optimizers`.

        Each optimizer's entry has torch's state dict, the names of its parameters, and its groups' initial
        options. A resume uses the names and options to adapt the state if the experiment file has been
        edited.
        """
        states = {}
        for name, optimizer in self.by_name.items():
            configured = self.configured.get(name, [])
            # A hook may have added groups since the last call of `add_new_parameters`.
            configured = configured + options_of(optimizer.param_groups[len(configured) :])
            states[name] = {
                "class": type(optimizer).__name__,
                "parameters": self.names_in_groups(optimizer),
                "configured": configured,
                "added": self.added_groups[name].state_dict(configured) if name in self.added_groups else [],
                "state_dict": optimizer.state_dict(),
            }
            if name in self.plateau_schedulers:
                states[name]["plateau"] = self.plateau_schedulers[name].record
            parameters = self.parameters_by_name(optimizer)
            if master_weights := self.master_weights.state_dict(parameters):
                states[name]["master_weights"] = master_weights
            if name in self.modes and self.modes[name].is_training:  # The checkpoint's model is in eval mode.
                states[name]["train_weights"] = {key: value.detach() for key, value in parameters.items()}
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """Restore each optimizer from the state saved under its name, unless its class has changed since."""
        for name in states.keys() - self.by_name.keys():
            log.warning(f"the run no longer builds the optimizer `{name}`; its state is left behind")
        for name, optimizer in self.by_name.items():
            saved_state = states.get(name)
            if saved_state is None or saved_state["class"] != type(optimizer).__name__:
                log.warning(f"the checkpoint has no state for {type(optimizer).__name__}; it starts afresh")
                continue
            self.restore_added_groups(name, saved_state)
            self.restore_weights(optimizer, saved_state)
            if saved_state["parameters"] == self.names_in_groups(optimizer):
                state_dict = self.state_for_same_groups(saved_state, self.configured[name])
            else:
                state_dict = self.state_for_changed_groups(optimizer, saved_state)
            with self.master_weights.applied_to(optimizer):
                load_state(optimizer, state_dict)
                add_missing_state(optimizer)
            if name in self.modes:
                self.modes[name].optimizer.train()
            if name in self.plateau_schedulers and "plateau" in saved_state:  # The scheduler may be new.
                self.plateau_schedulers[name].load_record(saved_state["plateau"])

    def restore_weights(self, optimizer: Optimizer, saved_state: dict[str, Any]) -> None:
        """On a resume, restore the weights that the optimizer works on, where they are not the model's."""
        parameters = self.parameters_by_name(optimizer)
        for name, weight in saved_state.get("train_weights", {}).items():
            if name in parameters:
                parameters[name].detach().copy_(place_like(parameters[name], weight))
        self.master_weights.load_state_dict(saved_state.get("master_weights", {}), parameters)

    def restore_added_groups(self, name: str, saved_state: dict[str, Any]) -> None:
        """On a resume, give the optimizer `name` back the parameter groups that were added during the run."""
        parameters = dict(self.model.named_parameters())
        built_count = len(saved_state["parameters"]) - len(saved_state["added"])
        groups = []
        for names, options in zip(saved_state["parameters"][built_count:], saved_state["added"], strict=True):
            if not parameters.keys() >= set(names):
                log.warning(
                    "a group that was added to the optimizer has parameters from outside the model, and its "
                    "state is lost; make them in the model, or in a Trainer's `build_optimizers`"
                )
                continue
            groups.append(([parameters[parameter_name] for parameter_name in names], options))
        self.added_groups[name].restore(groups)
        # The list is changed in place, since the optimizer's schedule holds it too.
        self.configured[name][:] = options_of(self.by_name[name].param_groups)

    def state_for_same_groups(
        self, saved_state: dict[str, Any], configured: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """Return the state dict for an optimizer whose groups hold the same parameters as they did.

        Loading restores the saved options too, such as `weight_decay`. But an option that has been edited in
        the experiment file since the checkpoint keeps its new value from `configured`.
        """
        groups = saved_state["state_dict"]["param_groups"]
        for group, old_options, new_options in zip(
            groups, saved_state["configured"], configured, strict=False
        ):
            group.update({key: value for key, value in new_options.items() if old_options.get(key) != value})
        return saved_state["state_dict"]

    def state_for_changed_groups(self, optimizer: Optimizer, saved_state: dict[str, Any]) -> dict[str, Any]:
        """Return the state dict for an optimizer whose groups have changed, matching parameters by name.

        This is needed when `frozen` or `parameter_groups` was edited before a resume.
        """
        old_names = [name for group in saved_state["parameters"] for name in group]
        by_name = {old_names[index]: state for index, state in saved_state["state_dict"]["state"].items()}
        names = self.parameters_by_name(optimizer)
        state = {index: by_name[name] for index, name in enumerate(names) if name in by_name}
        return {**optimizer.state_dict(), "state": state}


def load_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load an optimizer's state dict, with each tensor sharded and laid out in memory like its parameter.

    Each tensor keeps its saved dtype. Torch alone would cast it to the parameter's dtype, which would round
    counts and sums.
    """
    parameters = parameters_of(optimizer)
    states = dict(state_dict["state"])  # It may also have entries that belong to no parameter.
    for index, parameter in enumerate(parameters):
        if index in states:
            states[index] = map_values(partial(place_state_like, parameter), states[index])
    optimizer.load_state_dict(state_dict | {"state": states})
    for index, parameter in enumerate(parameters):
        for key, value in optimizer.state.get(parameter, {}).items():
            if not torch.is_tensor(value):
                continue
            saved_value = states.get(index, {}).get(key)
            if torch.is_tensor(saved_value) and saved_value.dtype != value.dtype:
                value = saved_value.to(value.device)
            optimizer.state[parameter][key] = laid_out_like(parameter, value)


def add_missing_state(optimizer: Optimizer) -> None:
    """Give Adam or RMSprop the state for an option, such as `amsgrad`, that was off at the checkpoint.

    That state starts from zeros, as it does in a new run.
    """
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.RMSprop):
        return
    for group in optimizer.param_groups:
        needed_keys = [key for option, key in STATE_OF_OPTION.items() if group.get(option)]
        for parameter in group["params"]:
            if state := optimizer.state.get(parameter):
                state.update({key: torch.zeros_like(parameter) for key in needed_keys if key not in state})
