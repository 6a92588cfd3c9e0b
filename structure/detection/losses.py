"""DBNet's losses. Each is called with the decoder's maps and the batch, and returns its weighted terms."""

from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy

from concern.errors import InputError

Maps = dict[str, Tensor]

MADE_BY = {
    "gt": "MakeSegDetectionData",
    "mask": "MakeSegDetectionData",
    "thresh_map": "MakeBorderMap",
    "thresh_mask": "MakeBorderMap",
}


def target(batch: dict[str, Any], key: str, like: Tensor) -> Tensor:
    if not isinstance(batch.get(key), Tensor):
        raise InputError(
            f"the loss needs a stacked `{key}` in the batch; add {MADE_BY[key]} to the dataset's "
            "`processes`, and leave `collect_fn` out"
        )
    return batch[key].reshape(like.shape).to(like.dtype)


@torch.no_grad()
def hardest(losses: Tensor, count: Tensor) -> Tensor:
    """Weights that pick the `count` largest losses. Those tied at the cut share what is left."""
    flat = losses.flatten()
    rank = (len(flat) - count.long()).clamp(0, len(flat) - 1)
    if flat.is_cpu:  # selection is many times faster than a sort here
        cut = flat.new_tensor(np.partition(flat.numpy(), int(rank))[int(rank)])
    else:  # and here the count need not leave the device
        cut = flat.sort().values.gather(0, rank.view(1))
    side = (losses - cut).sign_()
    above, tied = side.clamp(min=0), 1 - side.abs_()
    return above.add_(tied.mul_((count - above.sum()) / tied.sum()))


def balanced_cross_entropy(binary: Tensor, gt: Tensor, mask: Tensor, ratio: float, eps: float) -> Tensor:
    positive = gt * mask
    negative = mask - positive
    positives = positive.sum()
    negatives = torch.minimum(negative.sum(), (positives * ratio).floor())
    # binary_cross_entropy raises on NaN; a diverged model must show as a NaN loss instead.
    losses = binary_cross_entropy(binary.nan_to_num(), gt, reduction="none")
    weights = hardest(losses.detach() * negative, negatives).mul_(negative).add_(positive)
    return (losses * weights).sum() / (positives + negatives + eps) + 0 * binary.detach().sum()


def dice(pred: Tensor, gt: Tensor, mask: Tensor, eps: float) -> Tensor:
    masked = pred * mask
    return 1 - 2 * (masked * gt).sum() / (masked.sum() + (gt * mask).sum() + eps)


class BalanceBCELoss(nn.Module):
    """Cross-entropy on `binary`, over the batch's positives and its hardest negatives.

    Args:
        negative_ratio: The most negatives for each positive.
        eps: Keeps a batch without text finite.
    """

    def __init__(self, negative_ratio: PositiveFloat = 3.0, eps: PositiveFloat = 1e-6) -> None:
        super().__init__()
        self.negative_ratio = negative_ratio
        self.eps = eps

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        binary = pred["binary"]
        gt, mask = target(batch, "gt", binary), target(batch, "mask", binary)
        return {"bce": balanced_cross_entropy(binary, gt, mask, self.negative_ratio, self.eps)}


class DiceLoss(nn.Module):
    """One less the Dice overlap of `binary` with the target.

    Args:
        eps: Keeps a batch without text finite.
    """

    def __init__(self, eps: PositiveFloat = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        binary = pred["binary"]
        return {"dice": dice(binary, target(batch, "gt", binary), target(batch, "mask", binary), self.eps)}


class BCEDiceLoss(DiceLoss):
    """Cross-entropy over all of `binary`, and Dice. `mask` weighs each pixel in both.

    Args:
        eps: Keeps a batch without text finite.
        bce_scale: The weight of the cross-entropy.
    """

    def __init__(self, eps: PositiveFloat = 1e-6, bce_scale: NonNegativeFloat = 3) -> None:
        super().__init__(eps)
        self.bce_scale = bce_scale

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        binary = pred["binary"]
        gt, mask = target(batch, "gt", binary), target(batch, "mask", binary)
        # binary_cross_entropy raises on NaN; a diverged model shows in the Dice term instead.
        bce = binary_cross_entropy(binary.nan_to_num(), gt, weight=mask)
        return {"bce": self.bce_scale * bce, "dice": dice(binary, gt, mask, self.eps)}


class L1BalanceCELoss(nn.Module):
    """The paper's loss: balanced cross-entropy on `binary`, L1 on `thresh` and Dice on `thresh_binary`.

    For a decoder that is not adaptive it is the cross-entropy alone.

    Args:
        eps: Keeps a batch without text finite.
        l1_scale: The weight of the L1 term.
        bce_scale: The weight of the cross-entropy.
    """

    def __init__(
        self, eps: PositiveFloat = 1e-6, l1_scale: NonNegativeFloat = 10, bce_scale: NonNegativeFloat = 5
    ) -> None:
        super().__init__()
        self.cross_entropy = BalanceBCELoss(eps=eps)
        self.eps = eps
        self.l1_scale = l1_scale
        self.bce_scale = bce_scale

    def forward(self, pred: Maps, batch: dict[str, Any]) -> Maps:
        terms = self.cross_entropy(pred, batch)
        if "thresh" not in pred:
            return terms
        gt, mask, thresh_map, border = (target(batch, key, pred["thresh"]) for key in MADE_BY)
        l1 = ((pred["thresh"] - thresh_map).abs() * border).sum() / (border.sum() + self.eps)
        return {
            "bce": self.bce_scale * terms["bce"],
            "l1": self.l1_scale * l1,
            "dice": dice(pred["thresh_binary"], gt, mask, self.eps),
        }
