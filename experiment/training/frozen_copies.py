"""Noticing that dropout makes a model differ from a frozen copy of itself, as in DPO or RLHF."""

import logging
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from concern.code_origin import is_library_instance
from concern.errors import InputError
from concern.restoring import dry_running
from concern.tensors import is_dense, is_identical, map_tensors, tensors_in, to_device
from experiment.checkpoints.frozen import checksum
from experiment.distributed.parallelism import Parallelism
from experiment.model.forward import autocast
from experiment.model.modes import SWITCHED_TO_TRAINING
from experiment.model.parameters import users_name
from experiment.model.peft_layers import tuner_layers
from experiment.training.trainer import Trainer
from experiment.training.updater import Updater

log = logging.getLogger("labrig")

SMALLEST_COPY = 1 / 8  # A smaller fraction of the model's parameters is a layer, and no copy of a model.
COMPARED_VALUES = 4096


class ModuleCall(NamedTuple):
    """What one forward pass of a trained module, or of its frozen copy, took and gave."""

    module: nn.Module
    is_frozen: bool
    first_input: Tensor
    outputs: dict[torch.Size, Tensor]  # These are the first values of an output of each shape.
    is_random: bool


class FrozenCopyCheck:
    """A hook that observes, in the first step, whether a module and its frozen copy agree on the same input.

    A peft model with its adapters disabled counts as a frozen copy. If the two disagree because of random
    draws, the loss may be wrong, as in DPO, or the noise may be meant, as in self-distillation.
    """

    def __init__(self, updater: Updater, parallelism: Parallelism) -> None:
        self.updater = updater
        self.parallelism = parallelism
        self.handles: list[Any] = []
        self.has_warned = False
        self.names: dict[nn.Module, str] = {}
        self.generator_states: dict[nn.Module, Tensor] = {}

    def before_step(self, trainer: Any) -> None:
        """Before the first step, start to observe each trained module that has a frozen copy."""
        if trainer.step:
            return
        model = trainer.model
        pairs = [*frozen_copies(model)]
        peft_models = [
            module for module in model.modules() if is_library_instance(module, "peft", "PeftModel")
        ]
        # Only the user's code can disable adapters: a module around the peft model, or a Trainer.
        if trainer.module not in peft_models or type(trainer).train_step is not Trainer.train_step:
            pairs += [(module, module) for module in peft_models]
        self.names = outermost_names(model, {module for pair in pairs for module in pair})
        for trained, frozen in pairs:
            calls: list[ModuleCall] = []
            for module in {trained, frozen}:
                self.handles.append(module.register_forward_pre_hook(self.remember_generator))
                observe = partial(self.observe, calls, trained, frozen)
                self.handles.append(module.register_forward_hook(observe, with_kwargs=True))
        if self.handles and trainer.settings.compile:  # The hooks would be compiled into the model for good.
            if type(trainer).train_step is Trainer.train_step:
                self.parallelism.run_alone(partial(self.dry_run, model, trainer.experiment.precision))
            self.after_step(trainer)

    def after_step(self, trainer: Any) -> None:
        """Stop observing."""
        while self.handles:
            self.handles.pop().remove()

    def dry_run(self, model: nn.Module, precision: str) -> None:
        """Run the model eagerly on the step's first batch, and undo what that changes."""
        device = self.updater.device
        with dry_running([model], device), autocast(device, precision):
            model(
                map_tensors(to_device(self.updater.batches[0].content, device), Tensor.clone), training=True
            )

    def generator_state(self) -> Tensor:
        """Return the state of the global random generator from which dropout draws."""
        device = self.updater.device
        is_cpu = device.type == "cpu"
        return torch.get_rng_state() if is_cpu else torch.get_device_module(device).get_rng_state(device)

    def remember_generator(self, module: nn.Module, args: Any) -> None:
        """Save the generator's state before a module's forward pass, to see if the pass draws from it."""
        self.generator_states[module] = self.generator_state()

    def observe(
        self,
        calls: list[ModuleCall],
        trained: nn.Module,
        frozen: nn.Module,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        output: Any,
    ) -> None:
        """Compare a forward pass of `trained` or of `frozen` with the earlier `calls` of the other one."""
        if not (inputs := tensors_in((args, kwargs))):
            return
        is_frozen = has_disabled_adapters(module) if trained is frozen else module is frozen
        outputs = {
            tensor.shape: tensor.detach().flatten()[:COMPARED_VALUES].to(torch.float32, copy=True)
            for tensor in reversed(tensors_in(output))
            if tensor.is_floating_point() and is_dense(tensor)
        }
        is_random = not torch.equal(self.generator_states[module], self.generator_state())
        call = ModuleCall(module, is_frozen, inputs[0].detach(), outputs, is_random)
        for index, earlier in enumerate(calls):
            if earlier.is_frozen != is_frozen and is_identical(earlier.first_input, call.first_input):
                del calls[index]  # A dry run alters the outputs, so its calls must pair with each other only.
                if not self.has_warned and differ_by_chance(earlier, call):
                    self.report([each.module for each in (earlier, call) if each.is_random], trained)
                return
        calls.append(call)

    def report(self, random_modules: list[nn.Module], trained: nn.Module) -> None:
        """Raise InputError if labrig has turned on the dropout of these modules, and otherwise warn of it."""
        modes = ", ".join(f"{name}: eval" for name in dict.fromkeys(map(self.names.get, random_modules)))
        problem = (
            f"dropout makes `{self.names[trained]}` differ from its frozen copy, which has the same weights "
            "and the same input"
        )
        fix = f"`train.modes: {{{modes}}}` turns it off, as DPO needs; with `train` for `eval`, it stays on"
        if any(inner in SWITCHED_TO_TRAINING for module in random_modules for inner in module.modules()):
            raise InputError(f"{problem}. It was built in eval mode, so say which is meant: {fix}")
        log.warning(f"{problem}: {fix}")
        self.has_warned = True


def outermost_names(model: nn.Module, modules: set[nn.Module]) -> dict[nn.Module, str]:
    """Return, for each of `modules`, the name of the outermost of them that contains it."""
    names: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        if module in modules and module not in names:
            names |= dict.fromkeys(module.modules(), users_name(model, name) or "'*'")
    return names


def differ_by_chance(first: ModuleCall, second: ModuleCall) -> bool:
    """Return whether two calls on the same input drew random numbers, and gave different outputs."""
    if not (first.is_random or second.is_random):
        return False
    if first.module is second.module and not (first.is_random and second.is_random):
        return False  # Only the adapters have dropout, and they may have been trained before.
    shapes = first.outputs.keys() & second.outputs.keys()
    return not all(
        torch.allclose(first.outputs[shape], second.outputs[shape], 1e-3, 1e-4, True) for shape in shapes
    )


def has_disabled_adapters(model: nn.Module) -> bool:
    """Return whether a peft model is inside its `disable_adapter()`."""
    return any(layer.disable_adapters for _, layer in tuner_layers(model))


def frozen_copies(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield `(trained, frozen)` for each large frozen module whose weights another module has a copy of."""
    parameters = list(model.parameters())
    if all(parameter.requires_grad for parameter in parameters):
        return
    smallest_size = SMALLEST_COPY * sum(parameter.numel() for parameter in parameters)
    large_modules = {}
    for module in model.modules():
        members = list(filter(is_dense, module.parameters()))
        if sum(parameter.numel() for parameter in members) >= smallest_size:
            large_modules[module] = members
    checksum_of = cache(checksum)

    def has_copy(parameter: Tensor, candidates: list[nn.Parameter]) -> bool:
        return any(
            candidate.shape == parameter.shape and checksum_of(candidate) == checksum_of(parameter)
            for candidate in candidates
        )

    for frozen, frozen_members in large_modules.items():
        if not frozen_members or any(parameter.requires_grad for parameter in frozen_members):
            continue
        for trained, members in large_modules.items():
            is_candidate = any(member.requires_grad for member in members) and frozen not in set(
                trained.modules()
            )
            if is_candidate and all(has_copy(parameter, members) for parameter in frozen_members):
                yield trained, frozen
