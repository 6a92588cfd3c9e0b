"""Following a batch's labels through one forward pass, to the loss functions of torch that they reach."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from concern.nested import leaves

CROSS_ENTROPIES = (functional.cross_entropy, functional.nll_loss)
CTC_LOSSES = (functional.ctc_loss, torch.ctc_loss)
COMPARISONS = (torch.eq, torch.ne, Tensor.eq, Tensor.ne, Tensor.__eq__, Tensor.__ne__)
LOGITS_AT_ONCE = 1 << 22  # A float32 copy of all of a language model's logits would take gigabytes.


@dataclass(frozen=True)
class CrossEntropyCall:
    """One call of torch's cross-entropy on the labels, without the targets that it ignored."""

    targets: Tensor  # flattened, in the order in which the call got them
    losses: Tensor  # each target's plain cross-entropy, with no smoothing or class weight
    ignore_index: int
    is_mean: bool
    class_weights: Tensor | None = None


class LabelTrace(TorchFunctionMode):
    """A context that records the torch calls on the labels, and on integer tensors derived from them.

    Attributes:
        cross_entropies: The calls of `cross_entropy` and `nll_loss` that took them as targets.
        reaches_ctc: Whether a CTC loss took them.
        compared_values: The numbers that they were compared with, as in `labels != pad_id`.
        class_weights: The first vector of floats that they looked up, as a cross-entropy's `weight` or as in
            `weights[labels]`. It is None if there was none.
        may_be_indices: Whether a call other than a cross-entropy may have used them as indices.
    """

    def __init__(self, labels: Tensor) -> None:
        """Prepare to record the torch calls that use `labels`, or integer tensors derived from them."""
        super().__init__()
        self.derived = {id(labels): labels}  # Keeping each tensor alive stops its id from being reused.
        self.cross_entropies: list[CrossEntropyCall] = []
        self.reaches_ctc = False
        self.compared_values: list[int] = []
        self.class_weights: Tensor | None = None
        self.may_be_indices = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and record the call if an argument derives from the labels.

        Its integer results then count as derived too, so the labels are followed through slicing, reshaping
        and assignment into other tensors.
        """
        kwargs = kwargs or {}
        if func in CROSS_ENTROPIES:
            arguments = inspect.signature(func).bind(*args, **kwargs)
            arguments.apply_defaults()
            require_valid_targets(arguments.arguments)
        result = func(*args, **kwargs)
        if not any(id(argument) in self.derived for _, argument in leaves((args, kwargs))):
            return result
        if func in (functional.one_hot, torch.bincount, Tensor.bincount):
            self.may_be_indices = True
        elif func not in CROSS_ENTROPIES:
            self.may_be_indices |= any(self.may_be_table(argument) for _, argument in leaves((args, kwargs)))
        output = args[0] if func is Tensor.__setitem__ else result
        self.derived.update({id(value): value for _, value in leaves(output) if is_integer_tensor(value)})
        if func in CROSS_ENTROPIES:
            self.note_cross_entropy(arguments.arguments, result)
        elif func in CTC_LOSSES:
            self.reaches_ctc = True
        elif func in COMPARISONS and type(args[-1]) is int and args[-1] not in self.compared_values:
            self.compared_values.append(args[-1])
        elif func is Tensor.__getitem__ and id(args[1]) in self.derived:
            self.note_class_weights(args[0])
        return result

    def may_be_table(self, argument: Any) -> bool:
        """Return whether a call's argument is a tensor that the labels could index, as in `gather`."""
        return (
            isinstance(argument, Tensor) and id(argument) not in self.derived and argument.dtype != torch.bool
        )

    def note_class_weights(self, table: Tensor | None) -> None:
        """Record `table`, which the labels index, as the loss's class weights if it is a vector of floats.

        Only the first such tensor is kept.
        """
        if self.class_weights is None and table is not None and table.ndim == 1 and table.is_floating_point():
            # A buffer is not copied, so that later changes to it are seen. A parameter is copied, since it
            # may be resharded.
            self.class_weights = table.detach().clone() if isinstance(table, torch.nn.Parameter) else table

    def note_cross_entropy(self, arguments: dict[str, Any], result: Tensor) -> None:
        """Record a cross-entropy call, with its per-target losses, if its target derives from the labels."""
        logits, targets = arguments["input"], arguments["target"]
        if id(targets) not in self.derived or not targets.ndim:
            return
        is_target = targets != arguments["ignore_index"]
        losses = token_losses(logits.movedim(1, -1), targets)
        is_mean = arguments["reduction"] == "mean" and not result.ndim
        self.note_class_weights(arguments["weight"])
        self.cross_entropies.append(
            CrossEntropyCall(
                targets[is_target], losses[is_target], arguments["ignore_index"], is_mean, arguments["weight"]
            )
        )


def require_valid_targets(arguments: dict[str, Any]) -> None:
    """Raise an IndexError if a cross-entropy call with these arguments has a target that is not a class.

    A synthetic label can be one. On a GPU, torch would end the process for it with a device-side assert.
    """
    logits, targets = arguments["input"], arguments["target"]
    if is_integer_tensor(targets):
        class_count = logits.shape[1] if logits.ndim > 1 else len(logits)
        is_invalid = (targets != arguments["ignore_index"]) & ((targets < 0) | (targets >= class_count))
        if is_invalid.any():
            raise IndexError(f"the label {targets[is_invalid][0].item()} is not one of {class_count} classes")


def is_integer_tensor(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each target, in float32, from logits whose last axis holds the classes.

    A target that is out of range, such as -100, gives a meaningless value instead of an error. The logits are
    converted in chunks, to save memory.
    """
    classes = logits.shape[-1]
    rows = logits.reshape(-1, classes)
    indices = targets.reshape(-1, 1).long().clamp(0, classes - 1).to(logits.device)
    rows_at_once = max(LOGITS_AT_ONCE // classes, 1)
    parts = [
        part.float().logsumexp(1) - part.gather(1, part_indices)[:, 0].float()
        for part, part_indices in zip(rows.split(rows_at_once), indices.split(rows_at_once), strict=True)
    ]
    return torch.cat(parts).view(targets.shape).to(targets.device)
