"""Noticing that a part which was added to a pretrained model in order to be trained would learn nothing."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from concern.code_origin import is_library_instance
from concern.errors import InputError
from concern.tensors import tensors_in
from experiment.distributed.collectives import Communicates
from experiment.model.dry_passes import DryPasses
from experiment.model.forward import read_loss
from experiment.model.peft_layers import adapter_parameters, peft_configs, tuner_layers
from experiment.model.weights import first_few


@dataclass
class TrainingPlan:
    """What a run with the usual step will train.

    Args:
        optimized: The parameters that an optimizer has.
        unloaded: The parameters for which the pretrained model's files had no values.
        meant_frozen: The parameters that the experiment freezes by name, or may begin to train later.
    """

    optimized: Collection[Tensor]
    unloaded: Collection[Tensor]
    meant_frozen: Collection[Tensor]


class PassRecord(TorchFunctionMode):
    """A context manager that records which parts of a model take part in a forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[Tensor] = set()  # A tensor was computed from each of these parameters.
        self.reached: set[nn.Module] = set()  # These adapted layers were called.
        self.differentiated: set[Tensor] = set()  # The loss has a gradient for these.
        self.has_custom_backward = False  # Such a function may give a gradient to any parameter that it used.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and record the parameters among its arguments if it computes a tensor."""
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self.used.update(item for item in tensors_in([args, kwargs]) if isinstance(item, nn.Parameter))
        return result

    def note_call(self, layer: nn.Module, _: Any) -> None:
        """Record that a layer was called. Its adapter may apply those inside it without calling them."""
        self.reached.update(layer.modules())

    def note_loss(self, loss: Tensor) -> None:
        """Record the leaves of the loss's graph, which takes no backward pass."""
        nodes, seen = [loss.grad_fn], set()
        while nodes:
            node: Any = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                self.has_custom_backward = True
            elif hasattr(node, "variable"):
                self.differentiated.add(node.variable)


def require_learning_parts(plan: TrainingPlan | None, passes: DryPasses) -> None:
    """Raise InputError if an adapter or a new layer takes part in the first batch, but would not learn.

    A part that the batch does not reach, such as an expert, may learn from another. Without a `plan`, only
    the forward pass is judged.
    """
    model = passes.model
    record = PassRecord()
    try:
        with ExitStack() as stack, passes.running(only_leaves=True), torch.set_grad_enabled(bool(plan)):
            for _, layer in tuner_layers(model):
                stack.enter_context(layer.register_forward_pre_hook(record.note_call))
            stack.callback(model.zero_grad)  # A `forward` may run a backward pass of its own.
            batch = passes.rows.small_batch(range(1))
            with record:
                result = passes.call(batch)
            if plan:
                record.note_loss(read_loss(result)[0])
    except (Exception, Communicates):  # A real failure will recur in the step.
        return
    require_called_adapters(model, record)
    if plan:
        require_adapter_gradient(model, record, plan)
        require_optimizer(model, record, plan)


def require_called_adapters(model: nn.Module, record: PassRecord) -> None:
    """Raise InputError if the model has computed with an adapted layer's weight, and bypassed its adapter."""
    owners: Counter[Tensor] = Counter(item for module in model.modules() for item in module.parameters(False))
    bypassed = []
    for name, layer in tuner_layers(model):
        base = record.used.intersection(layer.get_base_layer().parameters())
        adapter = {parameter for parameter in adapter_parameters(layer) if parameter.requires_grad}
        is_base_used = any(owners[weight] == 1 for weight in base)
        if is_base_used and adapter and layer not in record.reached and adapter.isdisjoint(record.used):
            bypassed.append(name)
    if bypassed:
        raise InputError(
            f"the model reads the weights of {first_few(bypassed)} without calling the layer, so an adapter "
            "there would learn nothing; take it out of `target_modules`, or list it under `exclude_modules`"
        )


def require_adapter_gradient(model: nn.Module, record: PassRecord, plan: TrainingPlan) -> None:
    """Raise InputError if the batch has reached adapters that are there to learn, and none has a gradient.

    Those are the trainable ones, and LoRAs that are still zero, which are of no other use. It is enough that
    one has a gradient, since a target's name may also match a layer of a teacher or of a spare head.
    """
    is_for_training = not all(config.inference_mode for config in peft_configs(model))
    meant = {item for item in prompt_parameters(model) if item.requires_grad and item in record.used}
    for _, layer in tuner_layers(model):
        if layer in record.reached:
            meant.update(parameter for parameter in adapter_parameters(layer) if parameter.requires_grad)
            outputs = layer.lora_B.parameters() if is_for_training and hasattr(layer, "lora_B") else ()
            meant.update(item for item in outputs if item not in plan.meant_frozen and not item.any())
    trainable = {parameter for parameter in meant if parameter.requires_grad}
    if not meant or trainable & (record.used if record.has_custom_backward else record.differentiated):
        return
    if not trainable:
        cause = (
            "it is frozen. Freeze the base before adding the adapter, and choose a second adapter with "
            "`set_adapter`; if it is meant to be frozen, list it under `train.frozen`"
        )
    elif trainable.isdisjoint(record.used):
        cause = "it is merged, disabled or not active; call `unmerge_adapter` or `set_adapter` first"
    else:
        cause = (
            "the loss has no gradient for it: it runs under `no_grad`, or its result is detached or unused. "
            "To train it only later, list it under `train.frozen` and `train.unfreeze`"
        )
    name = next(name for name, parameter in model.named_parameters() if parameter in (trainable or meant))
    raise InputError(f"the adapter with `{name}` would learn nothing, since {cause}")


def require_optimizer(model: nn.Module, record: PassRecord, plan: TrainingPlan) -> None:
    """Raise InputError if an adapter or an unloaded weight has a gradient, but no optimizer."""
    added = {*plan.unloaded, *prompt_parameters(model)}
    for module in model.modules():
        if is_library_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
            added.update(module.parameters())
    for _, layer in tuner_layers(model):
        added |= adapter_parameters(layer)
    idle = (added & record.differentiated).difference(plan.optimized, plan.meant_frozen)
    if names := [name for name, parameter in model.named_parameters() if parameter in idle]:
        raise InputError(
            f"no optimizer has {first_few(names)}, which were added to the pretrained model and would learn "
            "nothing; give them to one, or list them under `train.frozen`"
        )


def prompt_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters of peft's learnt prompts and prefixes."""
    for module in model.modules():
        if is_library_instance(module, "peft", "PeftModel"):
            yield from dict(module.named_children()).get("prompt_encoder", nn.Module()).parameters()
