"""Several optimizers that take one update together."""

from typing import Any

from torch.optim import Optimizer

from experiment.optim.groups import parameters_of
from experiment.optim.kernels import needs_closure
from experiment.optim.trial import OptimizerError


class JointOptimizer:
    """To a step it is one optimizer, so the gradient is summed, unscaled, clipped and skipped as a whole."""

    def __init__(self, by_name: dict[str, Optimizer]) -> None:
        self.joined = list(by_name.values())
        for member in self.joined:
            if needs_closure(member):
                raise OptimizerError(
                    f"{type(member).__name__} computes the loss again, so it cannot share an update with "
                    "other optimizers; use it alone, or choose another"
                )
        parameters = [one for member in self.joined for one in parameters_of(member)]
        if len(set(parameters)) < len(parameters):
            raise OptimizerError(
                f"the optimizers {list(by_name)} share a parameter, so they cannot share an update; "
                "give each parameter to one"
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.joined for group in member.param_groups]

    def step(self) -> None:
        for member in self.joined:
            member.step()
