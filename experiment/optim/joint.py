"""Several optimizers that take one update together."""

from typing import Any

from torch.optim import Optimizer

from experiment.optim.closures import needs_closure
from experiment.optim.errors import OptimizerError


class JointOptimizer:
    """Several optimizers that look like one to the training step.

    Their gradients are all-reduced, unscaled and clipped together, and a non-finite value skips the step of
    all of them.
    """

    def __init__(self, by_name: dict[str, Optimizer]) -> None:
        """Combine optimizers into one update. Refuse any that needs a closure or shares parameters."""
        self.joined = list(by_name.values())
        for member in self.joined:
            if needs_closure(member):
                raise OptimizerError(
                    f"{type(member).__name__} computes the loss again, so it cannot share an update with "
                    "other optimizers; use it alone, or choose another"
                )
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise OptimizerError(
                f"the optimizers {list(by_name)} share a parameter, so they cannot share an update; "
                "give each parameter to one"
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all the joined optimizers."""
        return [group for member in self.joined for group in member.param_groups]

    def step(self) -> None:
        for member in self.joined:
            member.step()


def members_of(optimizer: Any) -> list[Any]:
    """Return the optimizers inside a JointOptimizer, or `[optimizer]` for an ordinary optimizer."""
    return optimizer.joined if isinstance(optimizer, JointOptimizer) else [optimizer]
