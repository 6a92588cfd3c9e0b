"""Noticing that a mixture of experts would be trained without its balancing loss."""

from typing import Any

import torch
from torch import nn

from concern.errors import InputError, UndeclaredError
from experiment.distributed.collectives import Communicates
from experiment.model.dry_passes import DryPasses
from experiment.model.forward import loss_terms
from experiment.model.peft_layers import has_peft_layers
from experiment.model.unset_tensors import is_pretrained_model

ROUNDING = 1e-6  # Two passes that compute the same loss may differ by this share of it.


def has_balancing_loss(model: nn.Module) -> bool:
    """Return whether a model of transformers inside this one collects its routers' logits for a loss."""
    parts: list[Any] = list(filter(is_pretrained_model, model.modules()))
    return any(getattr(part.config, "output_router_logits", False) for part in parts)


def require_balancing_choice(config: Any, is_declared: bool, passes: DryPasses) -> None:
    """Raise InputError if a mixture of experts has a weight for a balancing loss that training leaves out.

    transformers adds that term only with `output_router_logits`, which is off in most published models, while
    other trainers switch it on. So the user must choose, if the switch changes this model's loss at all.
    Adapters need no choice, since they leave the routers as they were trained.
    `config` is the model's configuration. `is_declared` says that the experiment sets `output_router_logits`.
    """
    model: Any = passes.model
    key = "router_aux_loss_coef" if hasattr(config, "router_aux_loss_coef") else "aux_loss_coef"
    weight, is_on = getattr(config, key, None), getattr(config, "output_router_logits", None)
    problem = f"{model.base_name} has a `{key}` of {weight}, but"
    if weight and is_on and is_declared and model.has_builders_loss:
        raise InputError(
            f"{problem} the builder's `loss` replaces the model's, which has that balancing term; take out "
            "either `loss` or `output_router_logits`"
        )
    if not weight or is_on is not False or is_declared or has_peft_layers(model):
        return
    losses = []
    try:
        for switch in (False, True):
            config.output_router_logits = switch
            with passes.running(only_leaves=False), torch.no_grad():
                losses.append(loss_terms(passes.call(passes.rows.small_batch(range(4))))["loss"])
    except (Exception, Communicates):  # A real failure will recur in the step.
        return
    finally:
        config.output_router_logits = False
    if abs(losses[1] - losses[0]) > ROUNDING * abs(losses[0]):
        raise UndeclaredError(
            f"{problem} leaves that balancing loss out. Where the model is loaded, give "
            f"`output_router_logits: true` to train with it, or `{key}: 0.0` to train without it"
        )
