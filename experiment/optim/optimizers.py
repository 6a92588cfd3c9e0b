"""A run's optimizers: their rates, and their state in a form that survives a changed file."""

import logging
from typing import Any

from torch import nn
from torch.optim import Optimizer

from concern.roles import LearningRate
from experiment.optim.learning_rates import ScheduleDefaults, bind

log = logging.getLogger("labrig")


def options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]


class Optimizers:
    """One schedule drives them all; each group keeps the ratio of its rate to the first optimizer's."""

    def __init__(
        self,
        by_name: dict[str, Optimizer],
        model: nn.Module,
        schedule: LearningRate | None,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self.by_name = by_name
        self.schedule = schedule
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.configured = {name: options_of(optimizer) for name, optimizer in by_name.items()}
        self.base_lr = float(next(iter(by_name.values())).defaults.get("lr") or 0)
        if schedule:
            bind(schedule, ScheduleDefaults(self.base_lr, epochs, steps))

    def set_learning_rates(self, epoch: int, step: int) -> None:
        if self.schedule is None:
            return
        rate = float(self.schedule.get_learning_rate(epoch, step))
        for name, optimizer in self.by_name.items():
            for group, configured in zip(optimizer.param_groups, self.configured[name], strict=False):
                group["lr"] = rate * (configured["lr"] / self.base_lr) if self.base_lr else rate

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
        return {
            name: {
                "class": type(optimizer).__name__,
                "parameters": self.layout(optimizer),
                "configured": self.configured[name],
                "state_dict": optimizer.state_dict(),
            }
            for name, optimizer in self.by_name.items()
        }

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, optimizer in self.by_name.items():
            saved = states.get(name)
            if saved is None or saved["class"] != type(optimizer).__name__:
                log.warning(f"the checkpoint has no state for {type(optimizer).__name__}; it starts afresh")
            elif saved["parameters"] == self.layout(optimizer):
                # Loading brings back the old options too. Where the file has changed one, the file wins.
                for group, old, new in zip(
                    saved["state_dict"]["param_groups"],
                    saved["configured"],
                    self.configured[name],
                    strict=False,
                ):
                    group.update({key: value for key, value in new.items() if old.get(key) != value})
                optimizer.load_state_dict(saved["state_dict"])
            else:
                self.load_regrouped(optimizer, saved)

    def load_regrouped(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """After `frozen` or `parameter_groups` changed, each parameter still gets its own state."""
        old_names = [name for group in saved["parameters"] for name in group]
        by_name = {old_names[index]: state for index, state in saved["state_dict"]["state"].items()}
        names = [name for group in self.layout(optimizer) for name in group]
        state = {index: by_name[name] for index, name in enumerate(names) if name in by_name}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
