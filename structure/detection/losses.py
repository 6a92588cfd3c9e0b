"""DBNet's losses. Each is called with the decoder's maps and the batch, and returns its weighted terms."""

from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy

from concern.errors import InputError

Maps = dict[str, Tensor]

PROCESS_OF_TARGET = {
    "gt": "MakeSegDetectionData",
    "mask": "MakeSegDetectionData",
    "thresh_map": "MakeBorderMap",
    "thresh_mask": "MakeBorderMap",
}


def read_target(batch: dict[str, Any], key: str, like: Tensor) -> Tensor:
    """Return the batch's target map `key`, with the shape and the dtype of the predicted map `like`.

    If the batch lacks it, raise an InputError that names the data process that makes it.
    """
    if not isinstance(batch.get(key), Tensor):
        raise InputError(
            f"the loss needs a stacked `{key}` in the batch; add {PROCESS_OF_TARGET[key]} to the dataset's "
            "`processes`, and leave `collect_fn` out"
        )
    return batch[key].reshape(like.shape).to(like.dtype)


@torch.no_grad()
def weights_of_hardest(losses: Tensor, count: Tensor) -> Tensor:
    """Return weights for hard example mining: 1 for the `count` largest `losses`, and 0 for the rest.

    Losses that are tied at the cutoff get equal fractional weights, so that the weights still add up to
    `count`. `count` is a scalar tensor, and the result has the shape of `losses`.
    """
    flat_losses = losses.flatten()
    cutoff_index = (len(flat_losses) - count.long()).clamp(0, len(flat_losses) - 1)
    if flat_losses.is_cpu:  # On a CPU, selection is many times faster than a sort.
        cutoff = flat_losses.new_tensor(
            np.partition(flat_losses.numpy(), int(cutoff_index))[int(cutoff_index)]
        )
    else:  # Sorting avoids a GPU sync, which topk would need to get `count` as a Python number.
        cutoff = flat_losses.sort().values.gather(0, cutoff_index.view(1))
    # These masks are floats, 0 or 1, so that the weights can be computed in place.
    signs = (losses - cutoff).sign_()
    above_mask = signs.clamp(min=0)
    tied_mask = 1 - signs.abs_()
    return above_mask.add_(tied_mask.mul_((count - above_mask.sum()) / tied_mask.sum()))


def balanced_cross_entropy(binary: Tensor, gt: Tensor, mask: Tensor, ratio: float, eps: float) -> Tensor:
    """Return the mean cross-entropy over all text pixels and the background pixels with the largest losses.

    Args:
        binary: The predicted probability of text at each pixel.
        gt: The target, which is 1 on text and 0 on background.
        mask: The weight of each pixel, which is 0 where it is ignored.
        ratio: The maximum number of background pixels per text pixel.
        eps: Keeps the loss of a batch without text finite.
    """
    positive = gt * mask
    negative = mask - positive
    positive_count = positive.sum()
    negative_count = torch.minimum(negative.sum(), (positive_count * ratio).floor())
    # binary_cross_entropy raises an error for NaN, but a diverged model must show as a NaN loss. So NaN is
    # replaced here, and the `0 * …` term of the result propagates it again.
    losses = binary_cross_entropy(binary.nan_to_num(), gt, reduction="none")
    weights = weights_of_hardest(losses.detach() * negative, negative_count).mul_(negative).add_(positive)
    return (losses * weights).sum() / (positive_count + negative_count + eps) + 0 * binary.detach().sum()


def dice_loss(pred: Tensor, gt: Tensor, mask: Tensor, eps: float) -> Tensor:
    """Return 1 minus the Dice overlap of a predicted map with the target `gt`, weighted by `mask`."""
    masked_pred = pred * mask
    return 1 - 2 * (masked_pred * gt).sum() / (masked_pred.sum() + (gt * mask).sum() + eps)


class BalanceBCELoss(nn.Module):
    """Cross-entropy on the probability map, over the batch's text pixels and its hardest background pixels.

    Args:
        negative_ratio: The maximum number of background pixels per text pixel.
        eps: Keeps the loss of a batch without text finite.
    """

    loss_over = "batch"  # As in DB, each process and each accumulated batch mines its own hardest pixels.

    def __init__(self, negative_ratio: PositiveFloat = 3.0, eps: PositiveFloat = 1e-6) -> None:
        """Store the maximum ratio of background to text pixels. `eps` keeps the loss finite without text."""
        super().__init__()
        self.negative_ratio = negative_ratio
        self.eps = eps

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        """Return the loss term `bce`, from the probability map `binary` and the batch's `gt` and `mask`."""
        binary = pred["binary"]
        gt, mask = read_target(batch, "gt", binary), read_target(batch, "mask", binary)
        return {"bce": balanced_cross_entropy(binary, gt, mask, self.negative_ratio, self.eps)}


class DiceLoss(nn.Module):
    """A loss of 1 minus the Dice overlap of the probability map with its target.

    Args:
        eps: Keeps the loss of a batch without text finite.
    """

    loss_over = "batch"  # As in DB, the overlap is that of one process's batch.

    def __init__(self, eps: PositiveFloat = 1e-6) -> None:
        """Store `eps`, which keeps the Dice loss of a batch without text from dividing by zero."""
        super().__init__()
        self.eps = eps

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        """Return the loss term `dice`, from the probability map `binary` and the batch's `gt` and `mask`."""
        binary = pred["binary"]
        gt, mask = read_target(batch, "gt", binary), read_target(batch, "mask", binary)
        return {"dice": dice_loss(binary, gt, mask, self.eps)}


class BCEDiceLoss(DiceLoss):
    """Cross-entropy over the whole probability map, plus Dice loss. `mask` weights each pixel in both.

    Args:
        eps: Keeps the loss of a batch without text finite.
        bce_scale: The weight of the cross-entropy.
    """

    def __init__(self, eps: PositiveFloat = 1e-6, bce_scale: NonNegativeFloat = 3) -> None:
        """Store the cross-entropy's weight. `eps` keeps the loss of a batch without text finite."""
        super().__init__(eps)
        self.bce_scale = bce_scale

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        """Return the weighted loss terms `bce` and `dice`, from the probability map `binary`."""
        binary = pred["binary"]
        gt, mask = read_target(batch, "gt", binary), read_target(batch, "mask", binary)
        # binary_cross_entropy raises an error for NaN, so a diverged model shows in the Dice term instead.
        bce = binary_cross_entropy(binary.nan_to_num(), gt, weight=mask)
        return {"bce": self.bce_scale * bce, "dice": dice_loss(binary, gt, mask, self.eps)}


class L1BalanceCELoss(nn.Module):
    """DBNet's loss: balanced cross-entropy on `binary`, L1 on `thresh` and Dice on `thresh_binary`.

    For a decoder that is not adaptive it is the cross-entropy alone.

    Args:
        eps: Keeps the loss of a batch without text finite.
        l1_scale: The weight of the L1 term.
        bce_scale: The weight of the cross-entropy.
    """

    def __init__(
        self, eps: PositiveFloat = 1e-6, l1_scale: NonNegativeFloat = 10, bce_scale: NonNegativeFloat = 5
    ) -> None:
        """Store the weights of the L1 and cross-entropy terms. `eps` keeps the loss finite without text."""
        super().__init__()
        self.cross_entropy = BalanceBCELoss(eps=eps)
        self.eps = eps
        self.l1_scale = l1_scale
        self.bce_scale = bce_scale

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        """Return DBNet's weighted loss terms `bce`, `l1` and `dice`, from the decoder's maps in `pred`.

        If `pred` has no threshold map `thresh`, return only `bce`, without its weight.
        """
        terms = self.cross_entropy(pred, batch)
        if "thresh" not in pred:
            return terms
        thresh = pred["thresh"]
        gt, mask = read_target(batch, "gt", thresh), read_target(batch, "mask", thresh)
        thresh_map = read_target(batch, "thresh_map", thresh)
        thresh_mask = read_target(batch, "thresh_mask", thresh)
        l1 = ((thresh - thresh_map).abs() * thresh_mask).sum() / (thresh_mask.sum() + self.eps)
        return {
            "bce": self.bce_scale * terms["bce"],
            "l1": self.l1_scale * l1,
            "dice": dice_loss(pred["thresh_binary"], gt, mask, self.eps),
        }
