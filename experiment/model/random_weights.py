"""Noticing that a loss depends on weights that a pretrained model's files lack, and that are not trained."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from concern.errors import InputError
from concern.tensors import tensors_in
from experiment.distributed.collectives import Communicates
from experiment.model.dry_passes import DryPasses
from experiment.model.loads import UnloadedWeight
from experiment.model.parameters import parameters_matching
from experiment.model.peft_layers import tuner_layers
from experiment.model.weights import first_few
from structure.keywords import without_adapters

COMPARED_COLUMNS = 64  # Rows of the output layer are compared in only this many columns, to save memory.
NEAR_MEAN = 0.01  # A row is the mean if its distance from that is below this share of the usual distance.


class Noise(NamedTuple):
    """The effect that a frozen random weight has on a tensor."""

    weight: UnloadedWeight
    has_met_frozen: bool  # It has gone into another frozen layer, which cannot learn to read it.


class NoiseTrace(TorchFunctionMode):
    """A context manager that follows the effect of frozen random weights through a forward pass.

    The effect ends at a trained weight, which can learn to read random features, as a new classifier does
    behind a new pooler. Once the effect has passed through another frozen layer, no trained weight ends it.
    An `unloaded` layer that is among the `adapted` ones does not count as such a frozen layer.
    """

    def __init__(self, unloaded: Sequence[UnloadedWeight], adapted: set[nn.Module]) -> None:
        super().__init__()
        self.adapted = adapted
        self.unloaded = unloaded
        self.noises = WeakIdKeyDictionary()
        self.parameters = WeakIdKeyDictionary()  # This has the parameter of which a tensor is a view or cast.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and record the noise in the tensors that it returns."""
        result = func(*args, **kwargs or {})
        outputs = tensors_in(args[0] if func is Tensor.__setitem__ else result)
        inputs = tensors_in([args, kwargs]) if outputs else []
        sources = [item if isinstance(item, nn.Parameter) else self.parameters.get(item) for item in inputs]
        parameters = [source for source in sources if source is not None]
        if len(inputs) == len(parameters) == 1:
            self.parameters.update((output, parameters[0]) for output in outputs if output is not inputs[0])
        elif noises := self.pass_on(self.noise_in(inputs), parameters):
            self.noises.update((output, noises) for output in outputs)
        return result

    def noise_in(self, tensors: list[Tensor]) -> set[Noise]:
        """Return the noise that any of the tensors has."""
        return {noise for tensor in tensors for noise in self.noises.get(tensor, ())}

    def pass_on(self, noises: set[Noise], parameters: list[Tensor]) -> set[Noise]:
        """Return the noise in the result of a function that gets inputs with `noises`, and `parameters`."""
        if any(parameter.requires_grad for parameter in parameters):
            return {noise for noise in noises if noise.has_met_frozen}
        weights = [weight for weight in self.unloaded for item in parameters if weight.parameter is item]
        if parameters and not any(weight.module in self.adapted for weight in weights):
            noises = {Noise(noise.weight, has_met_frozen=True) for noise in noises}
        return noises | {Noise(weight, has_met_frozen=False) for weight in weights if weight.is_random()}


def frozen_unloaded(
    model: nn.Module, unloaded: Sequence[UnloadedWeight], patterns: Sequence[str]
) -> list[UnloadedWeight]:
    """Return the model's frozen weights among `unloaded`, less those that are frozen on purpose.

    A weight is frozen on purpose if it matches one of the `patterns` of `train.frozen` that matches nothing
    but unloaded weights.
    """
    if not unloaded:
        return []
    candidates = {weight.parameter for weight in unloaded}
    frozen = {item for item in model.parameters() if item in candidates and not item.requires_grad}
    for pattern in patterns:
        if (matches := parameters_matching(model, pattern)) <= candidates:
            frozen -= matches
    return [weight for weight in unloaded if weight.parameter in frozen]


def require_trained_noise(unloaded: Sequence[UnloadedWeight], passes: DryPasses) -> None:
    """Raise InputError if the loss depends on one of these frozen weights in a way that training cannot mend.

    A part that the loss does not use, such as a spare pooler, may stay random. So may a last layer that has
    an adapter.
    """
    adapted = {layer.get_base_layer() for _, layer in tuner_layers(passes.model)}
    try:
        with passes.running(only_leaves=True), torch.no_grad():
            batch = passes.rows.small_batch(range(2))
            with NoiseTrace(unloaded, adapted) as trace:
                result = passes.call(batch)
    except (Exception, Communicates):  # A real failure will recur in the step.
        return
    noises = trace.noise_in(tensors_in(result[0] if isinstance(result, tuple | list) else result))
    if names := {weight.name for weight, is_final in noises if is_final or weight.module not in adapted}:
        raise InputError(
            f"the pretrained model's files lack {first_few(sorted(names))}, so these start at random, but "
            "they are frozen and would stay so. Load a model that has them, or train them: with peft, list "
            "their modules under `modules_to_save`. If they are meant to stay random, give `train.frozen` a "
            "pattern that matches only them"
        )


def require_learnable_tokens(patterns: Sequence[str], passes: DryPasses) -> None:
    """Raise InputError if a label is a token whose row of the frozen output layer is the mean of all rows.

    `resize_token_embeddings` gives that row to each new token. Its logit is then the mean of all logits, so
    the token can never be more likely than by chance. There is no error if one of the `patterns` of
    `train.frozen` matches only that layer, since it is then frozen on purpose.
    """
    model: Any = passes.model
    base: Any = without_adapters(model.module)
    head = base.get_output_embeddings()
    labels = model.labels_of(passes.rows.batch)
    if type(head) is not nn.Linear or type(head.weight) is not nn.Parameter or head.weight.is_meta:
        return
    if any(parameter.requires_grad for parameter in head.parameters()) or not isinstance(labels, Tensor):
        return
    if any(set() < parameters_matching(model, pattern) <= {*head.parameters()} for pattern in patterns):
        return
    rows = head.weight[:, :COMPARED_COLUMNS].float()
    distances = (rows - rows.mean(0)).norm(dim=1)
    new_tokens = (distances < NEAR_MEAN * distances.mean()).nonzero().flatten().tolist()
    targets = labels[..., 1:].flatten().tolist()  # A causal model does not predict a text's first token.
    if tokens := sorted(set(new_tokens).intersection(targets)):
        raise InputError(
            f"the labels have the added token {tokens[0]}, which the model could never learn to write, since "
            "its row of the output layer is untrained and frozen; with peft, list the added tokens under "
            "`trainable_token_indices` for that layer, or the layer under `modules_to_save`. If the token "
            "need only be read, list the output layer under `train.frozen`"
        )
