"""Finding out before the run whether one of torch's optimizers can take a step with its arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.errors import InputError
from experiment.optim.kernels import needs_closure


class OptimizerError(InputError):
    """A mistake in the file's `scheduler` that shows only once the model is known."""

    keys: tuple[str, ...] = ()  # its place within that section


@contextmanager
def located(*keys: str) -> Iterator[None]:
    try:
        yield
    except OptimizerError as error:
        error.keys = (*keys, *error.keys)
        raise


def try_on_stand_ins(
    create: Callable[..., Optimizer],
    groups: list[dict[str, Any]],
    sparse: set[Tensor],
    check: Callable[[Optimizer], None],
) -> None:
    """Take a step on tiny tensors of the parameters' kinds. Torch checks many arguments only then."""
    try:
        optimizer = create([group | {"params": stand_ins(group["params"], sparse)} for group in groups])
        check(optimizer)  # first, as it has the better messages
        if not needs_closure(optimizer):
            optimizer.step()
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
        name = getattr(create, "func", create).__name__
        raise OptimizerError(
            f"{name} cannot train this model: {str(error).rstrip('.')}; change `optimizer` or its arguments"
        ) from None


def stand_ins(parameters: list[Tensor], sparse: set[Tensor]) -> list[nn.Parameter]:
    kinds = dict.fromkeys((one.ndim, one.dtype, one.device, one in sparse) for one in parameters)
    tensors = []
    for dimensions, dtype, device, is_sparse in kinds:
        tensor = nn.Parameter(torch.ones([1] * dimensions, dtype=dtype, device=device))
        tensor.grad = torch.ones_like(tensor).to_sparse(1) if is_sparse else torch.ones_like(tensor)
        tensors.append(tensor)
    return tensors
