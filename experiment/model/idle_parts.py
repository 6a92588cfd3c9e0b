"""Noticing an adapter or a term of the loss that is configured, but takes no part in training."""

import logging
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from concern.errors import InputError, nearest
from concern.tensors import tensors_in
from experiment.distributed.collectives import Communicates
from experiment.model.dry_passes import DryPasses
from experiment.model.peft_layers import WRAPPER_PART, has_peft_layers, owners_of, peft_configs, tuner_layers
from experiment.model.weights import first_few
from structure.joined import users_module

log = logging.getLogger("labrig")


class UsedParameters(TorchFunctionMode):
    """A context manager that records in `used` the parameters from which a tensor is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[Tensor] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and record the parameters among its arguments if it computes a tensor."""
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.used.update(item for item in tensors_in([args, kwargs]) if isinstance(item, nn.Parameter))
        return result


def require_called_adapters(passes: DryPasses) -> None:
    """Raise InputError if the model computes with an adapted layer's weight, and bypasses its adapter.

    A layer that the batch does not reach at all, such as an expert, does not count as bypassed.
    """
    layers = dict(tuner_layers(passes.model))
    reached: set[nn.Module] = set()
    try:
        with ExitStack() as stack, passes.running(only_leaves=True), torch.no_grad():
            for layer in layers.values():
                # An adapter may apply the adapters inside it without calling them.
                stack.enter_context(
                    layer.register_forward_pre_hook(lambda module, _: reached.update(module.modules()))
                )
            batch = passes.rows.small_batch(range(1))
            with UsedParameters() as parameters:
                passes.call(batch)
    except (Exception, Communicates):  # A real failure will recur in the step.
        return
    owners = Counter(weight for module in passes.model.modules() for weight in module.parameters(False))
    bypassed = []
    for name, layer in layers.items():
        base = set(layer.get_base_layer().parameters())
        adapter = {parameter for parameter in layer.parameters() if parameter.requires_grad} - base
        is_base_used = any(owners[weight] == 1 for weight in base & parameters.used)
        if is_base_used and adapter and layer not in reached and adapter.isdisjoint(parameters.used):
            bypassed.append(name)
    if bypassed:
        raise InputError(
            f"the model reads the weights of {first_few(bypassed)} without calling the layer, so an adapter "
            "there would learn nothing; take it out of `target_modules`, or list it under `exclude_modules`"
        )


def require_known_targets(model: nn.Module) -> None:
    """Raise InputError if a target of a new LoRA adapter matches no module, but resembles an unadapted layer.

    Another such target only gets a warning, since one list may serve several kinds of model. The targets of
    a trained adapter and peft's defaults are not the user's choice.
    """
    layers = dict(tuner_layers(model))
    outputs = [part for layer in layers.values() for part in getattr(layer, "lora_B", {}).values()]
    weights = [part if isinstance(part, Tensor) else getattr(part, "weight", None) for part in outputs]
    if not weights or any(weight is None or weight.is_meta or weight.any() for weight in weights):
        return
    modules = dict(users_module(model).named_modules(remove_duplicate=False))
    names = [f".{WRAPPER_PART.sub('', name)}" for name in modules]
    unadapted = [
        name.split(".")
        for name, module in modules.items()
        if any(not weight.requires_grad for weight in module.parameters(recurse=False))
        and layers.keys().isdisjoint(owners_of(name))
    ]
    defaults = sys.modules["peft.utils"].TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.values()
    for config in peft_configs(model):
        targets = getattr(config, "target_modules", None)
        if not isinstance(targets, set | list) or any(set(targets) == set(usual) for usual in defaults):
            continue
        for target in sorted(targets):
            if any(name.endswith(f".{target}") for name in names):
                continue
            problem = f"the adapter's `target_modules` has `{target}`, which is no module of the model"
            endings = {".".join(parts[-1 - target.count(".") :]) for parts in unadapted}
            if similar := nearest(target, sorted(endings)):
                raise InputError(f"{problem}; did you mean `{similar}`? If not, take it out of the list")
            log.warning(problem)


def require_balancing_switch(model: Any, config: Any) -> None:
    """Raise InputError if a mixture of experts has a weight for a balancing loss that it does not compute.

    `config` is the model's configuration. Its class's default weight is nobody's choice, and adapters leave
    the routers frozen.
    """
    weight = getattr(config, "router_aux_loss_coef", None)
    is_chosen = weight and weight != getattr(type(config), "router_aux_loss_coef", None)
    if is_chosen and not (getattr(config, "output_router_logits", True) or has_peft_layers(model)):
        raise InputError(
            f"{model.base_name} has a `router_aux_loss_coef` of {weight}, but leaves that balancing loss "
            "out. Where the model is loaded, give `output_router_logits: true` to train with it, or "
            "`router_aux_loss_coef: 0.0` to train without it"
        )
