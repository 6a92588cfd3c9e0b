"""Finding out before the run whether one of torch's optimizers can take a step with its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from experiment.optim.closures import needs_closure
from experiment.optim.errors import OptimizerError


def dry_run_optimizer(
    create: Callable[..., Optimizer],
    groups: list[dict[str, Any]],
    sparse_parameters: set[Tensor],
    check: Callable[[Optimizer], None],
) -> None:
    """Build an optimizer on tiny dummy parameters and step it. Raise OptimizerError if it fails.

    Torch checks many of an optimizer's arguments only at its first step, so this finds mistakes before
    training starts.

    Args:
        create: Makes the optimizer from a list of parameter groups.
        sparse_parameters: The parameters whose gradients are sparse.
        check: Runs labrig's own checks on the optimizer. It is called before the step, since its error
            messages are clearer than torch's.
    """
    try:
        tiny_groups = [
            group | {"params": dummy_parameters(group["params"], sparse_parameters)} for group in groups
        ]
        optimizer = create(tiny_groups)
        check(optimizer)
        if not needs_closure(optimizer):
            optimizer.step()
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        name = getattr(create, "func", create).__name__
        raise OptimizerError(
            f"{name} cannot train this model: {str(error).rstrip('.')}; change `optimizer` or its arguments"
        ) from None


def dummy_parameters(parameters: list[Tensor], sparse_parameters: set[Tensor]) -> list[nn.Parameter]:
    """Return a parameter of one element, with a gradient, for each kind of tensor among these parameters.

    An optimizer can be tested cheaply on these. Tensors are of one kind if they agree in `ndim`, dtype,
    device, and whether their gradient is sparse.
    """
    kinds = dict.fromkeys(
        (parameter.ndim, parameter.dtype, parameter.device, parameter in sparse_parameters)
        for parameter in parameters
    )
    tensors = []
    for dimensions, dtype, device, is_sparse in kinds:
        tensor = nn.Parameter(torch.ones([1] * dimensions, dtype=dtype, device=device))
        tensor.grad = torch.ones_like(tensor).to_sparse(1) if is_sparse else torch.ones_like(tensor)
        tensors.append(tensor)
    return tensors
