"""Finding the parameters that get no gradient, and those that get one but that no optimizer updates."""

from functools import partial

from torch import Tensor, nn

from experiment.model.weights import first_few


class GradientRecorder:
    """Records which of a model's parameters get a gradient other than zero, until it is closed.

    It uses hooks, so it also sees a gradient that the user's own `train_step` clears afterwards.
    """

    def __init__(self, model: nn.Module) -> None:
        """Register a hook on each trainable parameter, to record which ones get a nonzero gradient."""
        self.trainable = {
            name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
        }
        self.names_with_gradient: set[str] = set()
        self.handles = [
            parameter.register_hook(partial(self.record, name)) for name, parameter in self.trainable.items()
        ]

    def record(self, name: str, gradient: Tensor | None) -> None:
        """Remember the parameter's name if its gradient has any value other than zero."""
        if name not in self.names_with_gradient and gradient is not None and gradient.to_dense().any():
            self.names_with_gradient.add(name)

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()

    def warnings(self, optimized_parameters: set[Tensor]) -> list[str]:
        """Return warnings about parameters without a gradient, and those with one but no optimizer.

        `optimized_parameters` are the parameters of all the optimizers.
        """
        without_gradient, without_optimizer = [], []
        for name, parameter in self.trainable.items():
            has_gradient = name in self.names_with_gradient
            if not has_gradient and parameter.requires_grad:
                without_gradient.append(name)
            if has_gradient and parameter not in optimized_parameters:
                without_optimizer.append(name)
        warnings = []
        if without_gradient:
            warnings.append(
                f"no gradient reached {first_few(without_gradient)}; the loss does not use them, or they lie "
                "behind a detach(). If that is meant, list them under `train.frozen`"
            )
        if without_optimizer:
            warnings.append(
                f"no optimizer has {first_few(without_optimizer)}, though they get a gradient; give them to "
                "one, or list them under `train.frozen`"
            )
        return warnings
