"""Noticing labels that a model of transformers would read in another way than they are meant."""

from typing import Any

import torch
from torch import Tensor, nn

from concern.code_origin import is_library_instance
from concern.errors import InputError
from experiment.distributed.collectives import Communicates, WithoutCollectives
from experiment.model.dry_passes import DryPasses
from experiment.model.forward import autocast
from structure.keywords import MULTI_LABEL, Keywords, without_adapters
from structure.label_trace import is_integer_tensor

MIN_SHIFTED_LABELS = 4  # Fewer may equal the next tokens by chance.


def has_library_loss(model: nn.Module) -> bool:
    """Return whether the model is one of transformers, and is trained on the loss that it returns."""
    return (
        isinstance(model, Keywords)
        and not model.has_builders_loss
        and is_library_instance(
            without_adapters(model.module), "transformers.modeling_utils", "PreTrainedModel"
        )
    )


def require_single_shift(passes: DryPasses) -> None:
    """Raise InputError if the labels are already the next tokens, and the model's loss shifts them again."""
    model: Any = passes.model
    batch = passes.rows.batch
    labels = model.labels_of(batch)
    if model.declared.label_shift is not None or not is_integer_tensor(labels) or labels.ndim != 2:
        return
    keywords = model.keywords(batch)
    ids = keywords.get("input_ids")
    if model.labels_name(keywords) != "labels" or not isinstance(ids, Tensor) or ids.shape != labels.shape:
        return
    # The last label of a padded text has no token after it.
    following = ids[:, 1:]
    telling = (labels[:, :-1] >= 0) & (labels[:, 1:] >= 0) & (ids[:, :-1] != following)
    if isinstance(mask := keywords.get("attention_mask"), Tensor) and mask.shape == ids.shape:
        telling &= mask[:, 1:] != 0
    if telling.sum() < MIN_SHIFTED_LABELS or (labels[:, :-1] != following)[telling].any():
        return
    if observed_shift(passes, labels) == 1:
        raise InputError(
            f"each label is already the next token of `input_ids`, and {model.base_name} shifts the labels "
            "again, so it would learn the token after next. Give `input_ids` as the labels, unshifted. If "
            "both shifts are meant, set the builder's `label_shift: 1`"
        )


def require_shifted_decoder_inputs(passes: DryPasses) -> None:
    """Raise InputError if hand-made decoder inputs hold their own labels, or lack the start token."""
    model: Any = passes.model
    config: Any = without_adapters(model.module).config
    if not getattr(config, "is_encoder_decoder", False) or model.declared.label_shift is not None:
        return
    batch = passes.rows.batch
    labels = model.labels_of(batch)
    ids = model.keywords(batch).get("decoder_input_ids")
    if not (isinstance(ids, Tensor) and is_integer_tensor(labels)) or ids.ndim != 2:
        return
    if ids.shape != labels.shape:
        return
    counted = labels >= 0
    telling = counted[:, :-1] & counted[:, 1:] & (labels[:, :-1] != labels[:, 1:])
    if telling.sum() < MIN_SHIFTED_LABELS:
        return
    start = getattr(config, "decoder_start_token_id", None)
    if (ids == labels)[counted].all():
        fault = "`decoder_input_ids` are the labels themselves, so the decoder would learn to copy its input"
    elif isinstance(start, int) and begins_with_text(ids, labels, start):
        fault = (
            f"`decoder_input_ids` begin with the targets' first tokens, but generation begins with the start "
            f"token {start}, so the model would never learn how an answer begins"
        )
    else:
        return
    if observed_shift(passes, labels) == 0:
        raise InputError(
            f"{fault}. Give the whole targets as `labels` and leave `decoder_input_ids` out, so that "
            f"{model.base_name} makes them. If these inputs are meant, set the builder's `label_shift: 0`"
        )


def observed_shift(passes: DryPasses, labels: Tensor) -> int | None:
    """Return by how many positions the model's loss shifts the first batch's labels, or None if unknown."""
    model: Any = passes.model
    with autocast(passes.device, passes.precision):
        pairing = model.label_use(passes.rows.batch, labels).pairing
    return pairing.shift if pairing else None


def begins_with_text(ids: Tensor, labels: Tensor, start: int) -> bool:
    """Return whether the decoder's inputs begin with tokens of the targets, with no start token before."""
    first = ids[:, 0]
    if (first == start).any() or (labels[:, 0] < 0).any():  # A prompt has no labels, and may begin anyhow.
        return False
    counted = labels >= 0
    if (ids[:, 1:] != labels[:, :-1])[counted[:, :-1] & counted[:, 1:]].any():
        return False
    last = labels.gather(1, counted.sum(dim=1, keepdim=True) - 1)[:, 0]
    if (first == last).all():  # mBART starts with the tag that ends the labels.
        return False
    # Tokens that are alike or are never labels may be tags, such as languages, which `generate` is given.
    distinct = first.unique()
    return len(distinct) > 1 and bool(torch.isin(distinct, labels).any())


def require_fitting_problem_type(passes: DryPasses) -> None:
    """Raise InputError if each sample has a label for each class, and the model's loss takes only one."""
    model: Any = passes.model
    config: Any = without_adapters(model.module).config
    labels = model.labels_of(passes.rows.batch)
    class_count = getattr(config, "num_labels", 0)
    if not isinstance(labels, Tensor) or class_count < 2 or labels.shape[1:] != (class_count,):
        return
    own_type = getattr(config, "problem_type", None)

    def has_loss(problem_type: str | None, labels: Tensor) -> bool:
        """Return whether the loss can be computed for this `problem_type`."""
        config.problem_type = problem_type
        try:
            with passes.running(only_leaves=False), torch.no_grad(), WithoutCollectives():
                model.forward_with_labels(passes.rows.batch, labels)
        except (Exception, Communicates):
            return False
        finally:
            config.problem_type = own_type
        return True

    takes_one_label = own_type == "single_label_classification" or not (
        own_type or labels.is_floating_point()
    )
    if takes_one_label and not has_loss(own_type, labels) and has_loss(MULTI_LABEL, labels.float()):
        raise InputError(
            f"each sample has {class_count} labels, but {model.base_name} expects the number of one class. "
            f"If a sample may be in several classes, give `problem_type: {MULTI_LABEL}` where the model is "
            "loaded, and for numbers to predict give `problem_type: regression`"
        )
