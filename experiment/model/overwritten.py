"""Noticing that the rest of a model's construction has replaced weights that were loaded from a file."""

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn

from concern.errors import InputError
from experiment.model.peft_layers import adapter_parameters, has_nonzero_lora, tuner_layers

SAMPLED_VALUES = 16
# After rounding, scaling or merging an adapter, a weight's cosine with its old values is above this.
SIMILAR = 0.9


def sample_of(parameter: Tensor | None) -> Tensor | None:
    """Return a copy of a few evenly spaced values, or None unless this is a plain parameter with memory."""
    if type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    values = parameter.detach().flatten()
    return values[:: len(values) // SAMPLED_VALUES | 1].to("cpu", copy=True)


class LoadedPart:
    """Some values of a module's parameters, as a loading call left them.

    Args:
        module: The loaded module. It is held weakly, since a program may load a model only to copy from it.
        names: The parameters to watch.
        problem: The message for the case that all of them are overwritten.
    """

    def __init__(self, module: nn.Module, names: Iterable[str], problem: str) -> None:
        self.module = weakref.ref(module)
        self.problem = problem
        samples = {name: sample_of(module.get_parameter(name)) for name in names}
        self.samples = {name: values for name, values in samples.items() if values is not None}

    def overlaps(self, parameters: Collection[Tensor]) -> bool:
        """Return whether one of the watched parameters is among these."""
        return any(parameter in parameters for parameter in self.parameters().values())

    def parameters(self) -> dict[str, Tensor]:
        """Return the parameters that the module now has under the watched names."""
        module = self.module()
        named = () if module is None else module.named_parameters(remove_duplicate=False)
        # A layer that has since got an adapter is inside peft's wrapper.
        plain = {name.replace(".base_layer.", "."): parameter for name, parameter in named}
        return {name: plain[name] for name in self.samples if name in plain}

    def require_kept(self) -> None:
        """Raise InputError if each of the parameters now has values that are unrelated to the loaded ones."""
        module = self.module()
        if module is None or has_nonzero_lora(module):  # PiSSA moves a part of each weight into its adapter.
            return
        parameters = self.parameters()
        for name, loaded in self.samples.items():
            values = sample_of(parameters.get(name))
            if values is None or values.shape != loaded.shape or torch.equal(values, loaded):
                return
            kept = values != 0  # Pruning sets the others to zero.
            if torch.cosine_similarity(values[kept].float(), loaded[kept].float(), dim=0) > SIMILAR:
                return
        if self.samples:
            raise InputError(self.problem)


def loaded_backbone(source: str, backbone: nn.Module, unloaded: Collection[nn.Module]) -> LoadedPart:
    """Return a record of the linear layers that were loaded. A user may reset some of them on purpose."""
    names = [
        f"{name}.weight"
        for name, module in backbone.named_modules()
        if type(module) is nn.Linear and module not in unloaded
    ]
    problem = (
        f"each linear layer that was loaded from {source} was overwritten afterwards, as by `apply` on the "
        "whole model; initialise only the new layers, or build the model from its config to start at random"
    )
    return LoadedPart(backbone, names if len(names) > 1 else [], problem)


def loaded_adapters(source: str, model: nn.Module, missing: Collection[str]) -> list[LoadedPart]:
    """Return a record of each layer's adapter that was loaded, which is any that is not `missing`."""
    loaded = {parameter for name, parameter in model.named_parameters() if name not in missing}
    problem = (
        f"{source} was loaded, and then replaced by a new adapter of the same name. To train it further, "
        "open it with `is_trainable: true` and without `get_peft_model`; to build on it, merge it first with "
        "`merge_and_unload`"
    )
    parts = []
    for _, layer in tuner_layers(model):
        adapter = adapter_parameters(layer) & loaded
        names = [name for name, parameter in layer.named_parameters() if parameter in adapter]
        parts.append(LoadedPart(layer, names, problem))
    return parts
