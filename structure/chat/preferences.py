"""Direct preference optimisation (DPO), in which a model learns to prefer one answer to another."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from concern.errors import InputError
from structure.chat.layouts import Batch
from structure.chat.supervised import ChatModel
from structure.joined import LOSS_PREFIX
from structure.keywords import without_adapters

REFERENCE = "reference"  # This names the frozen copy of the adapter.


class PreferenceModel(ChatModel):
    """A causal language model whose loss is DPO's, as a mean over a packed batch's pairs of answers.

    The reference is a frozen copy of what is trained: a second adapter, or else the whole model. It is a part
    of the state dict, so a resumed or reopened run has the same one.
    """

    dataset_name: ClassVar = "Preferences"
    batch_keys: ClassVar = (*ChatModel.batch_keys, "answers", "pairs")

    def __init__(self, module: Any, prefers_rows: bool, beta: float) -> None:
        super().__init__(module, prefers_rows)
        self.beta = beta
        # The layers keep this very list, so a CUDA graph's guard finds them unchanged after a step.
        self.trained_adapters: list[str] = []
        if without_adapters(module) is not module and not trained_outside(module, module.active_adapter):
            self.trained_adapters.append(module.active_adapter)
            add_reference_adapter(module)
            activate_adapters(module, self.trained_adapters)
        else:
            # Joined saves `_loss` in checkpoints and keeps it apart from the user's module, as suits a copy.
            self._loss = copy.deepcopy(module).requires_grad_(False)
        self.after_initial_weights()
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Keep the model in eval mode, since dropout would make it differ from its reference by chance."""
        super().train(False)
        self.training = mode
        return self

    @property
    def derived_weight_names(self) -> list[str]:
        """The names of the reference's weights in the state dict, which a parent run need not have."""
        return [
            name for name in self.state_dict() if name.startswith(LOSS_PREFIX) or REFERENCE in name.split(".")
        ]

    def after_initial_weights(self) -> None:
        """Make the reference equal to the model. A new run calls this after loading a parent's weights."""
        weights = self.module.state_dict()
        if isinstance(self._loss, nn.Module):
            self._loss.load_state_dict(weights)
            return
        for name, weight in weights.items():
            parts = name.split(".")
            if REFERENCE in parts:
                parts[parts.index(REFERENCE)] = self.trained_adapters[0]
                weight.copy_(weights[".".join(parts)])

    def loss_of(self, batch: Batch) -> tuple[Any, None, dict[str, Tensor]]:
        """Return `(loss, None, metrics)`. The metrics are the rewards, their margin and the accuracy."""
        with torch.no_grad(), self.as_reference() as reference:
            reference_scores, _ = self.score(reference, batch)
        gains = self.score(self.module, batch)[0] - reference_scores
        is_pair = batch["pairs"]
        # A mask sums the gains of each answer's tokens, since `index_add` has no fixed order on a GPU.
        answers = torch.arange(2 * len(is_pair), device=gains.device)
        rewards = self.beta * torch.where(batch["answers"] == answers[:, None], gains, 0).sum(1)
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        margins = chosen - rejected

        def mean(values: Tensor) -> Tensor:
            return (values * is_pair).sum() / is_pair.sum().clamp(min=1)

        metrics = {
            "chosen_reward": mean(chosen),
            "rejected_reward": mean(rejected),
            "margin": mean(margins),
            "accuracy": mean((margins > 0).float()),
        }
        return mean(-logsigmoid(margins)), None, metrics

    def loss_count(self, batch: Batch) -> Any:
        """Return the number of pairs that the batch's loss is a mean over."""
        self.require_keys(batch)
        return batch["pairs"].sum()

    @contextmanager
    def as_reference(self) -> Iterator[Any]:
        """Yield a module that computes what the model did when the run started."""
        if not self.trained_adapters:
            yield self._loss
            return
        if name := trained_outside(self.module, self.trained_adapters[0]):
            raise InputError(
                f"`{name}` was unfrozen, but the reference shares it and would change too; list its layer "
                "under the adapter's `modules_to_save` instead"
            )
        activate_adapters(self.module, [REFERENCE])
        try:
            yield self.module
        finally:
            activate_adapters(self.module, self.trained_adapters)


def trained_outside(module: nn.Module, adapter_name: str) -> str | None:
    """Return the name of a trained parameter that is no part of the adapter, such as a bias of the base."""
    trained_names = (name for name, parameter in module.named_parameters() if parameter.requires_grad)
    return next((name for name in trained_names if adapter_name not in name.split(".")), None)


def add_reference_adapter(module: Any) -> None:
    """Give a PeftModel a second, frozen adapter of the same form as its active one."""
    config = copy.deepcopy(module.active_peft_config)
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # PiSSA and the like would change the base a second time.
    trained = {parameter for parameter in module.parameters() if parameter.requires_grad}
    module.add_adapter(REFERENCE, config)
    for parameter in module.parameters():
        parameter.requires_grad_(parameter in trained)


@torch.compiler.disable
def activate_adapters(module: nn.Module, names: list[str]) -> None:
    """Make a PeftModel's layers use these adapters, without freezing or unfreezing any parameter.

    The PeftModel's own method would also free a sharded model's gathered weights, in the middle of a pass.
    """
    from peft.functional import set_adapter

    flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    set_adapter(module, names)
    for parameter, requires_grad in flags:
        parameter.requires_grad = requires_grad
