"""Noticing that each sample's output was compared with the targets of all samples, by broadcasting.

An output of shape (N, 1) minus a target of shape (N,) is a matrix of shape (N, N). That may be meant,
as in a ranking or a contrastive loss, and is then used as a matrix: it is masked, indexed, multiplied or
searched along an axis. It is a mistake if it is merely averaged into the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from concern.errors import InputError
from concern.tensors import is_identical, tensors_in


def functions_named(names: str) -> set[Any]:
    """Return the functions of torch and torch.nn.functional, and the tensor methods, with these names."""
    owners = (torch, functional, Tensor)
    return {getattr(owner, name) for owner in owners for name in names.split() if hasattr(owner, name)}


ELEMENTWISE_LOSSES = functions_named(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss kl_div "
    "binary_cross_entropy binary_cross_entropy_with_logits"
)
ELEMENTWISE_LOSS_CLASSES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss),
    *(nn.KLDivLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
)
MATRIX_USES = functions_named(
    "__getitem__ gather diag diagonal trace triu tril fill_diagonal_ min max amin amax argmin argmax topk "
    "sort argsort any all logsumexp softmax log_softmax cumsum cross_entropy matmul __matmul__ __rmatmul__ "
    "mm bmm addmm addmm_ einsum linear conv1d conv2d sin cos"
)
NEW_AXES = functions_named("__getitem__ unsqueeze")
SELECTIONS = functions_named("__getitem__ masked_select")
READS = functions_named("item tolist numpy __float__ __int__ __array__")
SAMPLE_MAKERS = functions_named("rand randn randint tensor as_tensor")


class BroadcastError(InputError):
    """A loss or a score is a mean over all pairs of an output and a target."""


@dataclass
class Crossing:
    """One broadcast of two tensors with these shapes into a matrix of all pairs of samples.

    Args:
        is_meant: Whether the matrix has met another, as a mask of the pairs does.
        is_read: Whether a value that stems from the matrix has left torch, as through `item`.
    """

    shapes: list[tuple[int, ...]]
    is_meant: bool = False
    is_read: bool = False


class BroadcastTrace(TorchFunctionMode):
    """A context that follows each matrix of all pairs that broadcasting makes. It changes no result.

    Args:
        inputs: The batch. Only tensors that stem from it count, since a constant may happen to have as many
            entries as the batch has samples.
    """

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.crossings: list[Crossing] = []
        self.crossing_of = WeakIdKeyDictionary()  # This has each tensor that stems from such a matrix.
        self.sample_tensors = WeakIdKeyDictionary()  # Each maps to whether the code has just added an axis.
        self.mask_of = WeakIdKeyDictionary()  # This has each tensor whose samples a mask has selected.
        for tensor in tensors_in(inputs):
            self.sample_tensors[tensor] = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and note whether its result stems from a matrix of all pairs."""
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        operands = plain_tensors_among([*args, *(kwargs or {}).values()])
        if func in SAMPLE_MAKERS or any(operand in self.sample_tensors for operand in operands):
            for output in plain_tensors_among([result]):
                self.sample_tensors[output] = func in NEW_AXES and output.ndim > operands[0].ndim
        if operands and is_plain(result):
            if func in SELECTIONS and len(operands) > 1 and operands[1].dtype == torch.bool:
                self.mask_of[result] = operands[1]
            elif len(operands) == 1 and operands[0] in self.mask_of:
                self.mask_of[result] = self.mask_of[operands[0]]
        crossed_operands = [operand for operand in operands if operand in self.crossing_of]
        if crossed_operands:
            self.follow(func, crossed_operands[0], operands, result)
        elif len(operands) > 1 and is_plain(result) and self.are_crossed(func, operands[:2], result):
            self.crossings.append(Crossing([tuple(operand.shape) for operand in operands[:2]]))
            self.crossing_of[result] = self.crossings[-1]
        return result

    def are_crossed(self, func: Any, operands: list[Tensor], result: Tensor) -> bool:
        """Return whether a call has spread the samples of one operand along the other's axis of size 1."""
        narrow, wide = sorted(operands, key=Tensor.dim)
        axis = wide.ndim - narrow.ndim
        if not (axis and narrow.ndim and 1 < narrow.shape[0] == wide.shape[0] and wide.shape[axis] == 1):
            return False
        if func in ELEMENTWISE_LOSSES:
            return True
        if result.ndim != wide.ndim or not result.shape[0] == result.shape[axis] == wide.shape[0]:
            return False
        if narrow not in self.sample_tensors or wide not in self.sample_tensors:
            return False
        # Two groups of samples, such as the positive and the negative ones, have one size only by chance.
        masks = [self.mask_of[operand].flatten() for operand in operands if operand in self.mask_of]
        if len(masks) == 2 and not is_identical(*masks):
            return False
        # `outputs[:, None] - targets` asks for all pairs, whereas `targets[:, None]` should fit the outputs.
        if self.sample_tensors[wide] and (wide.requires_grad or not narrow.requires_grad):
            return False
        return not is_identical(wide.flatten(), narrow.flatten())  # Pairing a tensor with itself is meant.

    def follow(self, func: Any, crossed: Tensor, operands: list[Tensor], result: Any) -> None:
        """Note what a call does with `crossed`, an operand that stems from a matrix of all pairs."""
        crossing = self.crossing_of[crossed]
        crossing.is_read |= func in READS
        if crossed.ndim > 1:
            others = [operand for operand in operands if operand not in self.crossing_of]
            crossing.is_meant |= any(other.shape == crossed.shape for other in others)
            if func in MATRIX_USES and not (len(operands) == 2 and func in (torch.min, torch.max)):
                crossing.is_meant |= result is crossed  # The call has worked in place.
                return
        if is_plain(result):
            self.crossing_of[result] = crossing

    def require_paired(self, result: Any, culprit: str) -> None:
        """Raise BroadcastError, which names the `culprit`, if a value in `result` averages over all pairs."""
        for crossing in self.crossings:
            is_used = any(self.crossing_of.get(tensor) is crossing for tensor in tensors_in(result))
            if (is_used or crossing.is_read) and not crossing.is_meant:
                first, second = crossing.shapes
                raise BroadcastError(
                    f"{culprit} broadcasts a tensor of shape {first} against one of shape {second}, which "
                    "compares each sample with all the others. Give the two the same shape, as with "
                    "`output.squeeze(1)`. If all pairs are meant, set `structure.all_pairs: true`, or give "
                    "the two the same number of axes, as with `target[None]`"
                )


def plain_tensors_among(values: list[Any]) -> list[Tensor]:
    """Return the tensors with a shape that are among the values, or in a list or a tuple among them."""
    groups = [value if isinstance(value, list | tuple) else [value] for value in values]
    return [item for group in groups for item in group if is_plain(item)]


def is_plain(value: Any) -> bool:
    """Return whether the value is a tensor with a shape, which a nested tensor lacks."""
    return isinstance(value, Tensor) and not (value.is_nested or nn.parameter.is_lazy(value))


def is_traceable(model: nn.Module) -> bool:
    """Return whether the model computes the same bits inside a BroadcastTrace.

    torch's attention layers leave their fused kernels for inference inside any TorchFunctionMode.
    """
    return not any(isinstance(module, nn.MultiheadAttention) for module in model.modules())


def is_elementwise_loss(loss: Any) -> bool:
    """Return whether this is one of torch's losses that compare each output with the target at its place."""
    return isinstance(loss, ELEMENTWISE_LOSS_CLASSES) or any(loss is known for known in ELEMENTWISE_LOSSES)


def shaped_like(output: Any, target: Any) -> Any:
    """Return the target in the output's shape if they differ only in axes of size 1, and else as it is."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or output.shape == target.shape:
        return target
    return target.reshape(output.shape) if output.squeeze().shape == target.squeeze().shape else target
