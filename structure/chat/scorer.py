"""Running a causal language model on a packed batch, for the log-probabilities of its learnt tokens."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.shards import is_sharded
from structure.chat.head import (
    LogitTransform,
    chunked_log_probabilities,
    log_probabilities_from,
    replacing_forward,
)
from structure.chat.layouts import Batch, ModelCall, as_one_row, as_own_rows, as_rows
from structure.keywords import without_adapters


@dataclass(frozen=True)
class TokenScorer:
    """A way to get the log-probabilities of a batch's targets from a model. `observe_scorer` finds one.

    Args:
        attention: "sdpa" or "eager" if transformers makes the model's masks for that attention, or else None.
        transform: What the model does to the output of its head. If that is None, the model itself computes
            the logits, for all the learnt positions at once.
        prefers_rows: Whether even a CPU computes attention over whole packed rows.
        can_pack: Whether the model keeps apart the conversations of a row.
    """

    attention: str | None
    transform: LogitTransform | None
    prefers_rows: bool
    can_pack: bool = True

    def __call__(self, module: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return each target's log-probability, with 0 for padding, and any routers' balancing loss."""
        targets = batch["targets"]
        scores = torch.zeros_like(targets, dtype=torch.float32)
        router_losses = []
        for call in self.calls(module, batch):
            wanted_targets = targets if call.places is None else targets[call.places]
            hidden, output = run_model(module, call, has_logits=self.transform is None)
            if self.transform is None:
                values = log_probabilities_from(output.logits[0], wanted_targets)
            else:
                values = chunked_log_probabilities(head_of(module), self.transform, hidden, wanted_targets)
            scores = values if call.places is None else scores.index_put((call.places,), values)
            if isinstance(output.get("aux_loss"), Tensor):
                router_losses.append(output["aux_loss"])
        return scores, torch.stack(router_losses).mean() if router_losses else None

    def calls(self, module: Any, batch: Batch) -> list[ModelCall]:
        """Return the forward passes that give the batch's learnt outputs."""
        if not self.can_pack:  # The processes that share a sharded model must call it equally often.
            return as_own_rows(batch, is_one_call=any(map(is_sharded, module.parameters())))
        if self.attention == "sdpa" and batch["input_ids"].is_cpu and not self.prefers_rows:
            return as_one_row(batch)
        return as_rows(batch, self.attention)


def head_of(module: Any) -> nn.Module:
    """Return the layer that turns a causal language model's hidden states into its logits."""
    base: Any = without_adapters(module)
    return base.get_output_embeddings()


def run_model(module: Any, call: ModelCall, has_logits: bool = False) -> tuple[Tensor, Any]:
    """Return the input of the model's head at the call's wanted positions, and the model's output.

    The output has the logits of those positions if `has_logits`, and otherwise those of a single position.
    """
    base: Any = without_adapters(module)
    head_inputs = []

    def on_wanted_positions(forward: Any, hidden: Tensor) -> Tensor:
        head_inputs.append(hidden.flatten(0, 1).index_select(0, call.outputs))
        return forward(head_inputs[-1][None] if has_logits else hidden[:1, :1].detach())

    no_cache = {"use_cache": False} if "use_cache" in inspect.signature(base.forward).parameters else {}
    with call.masks, replacing_forward(head_of(module), on_wanted_positions):
        output = module(**call.keywords, **no_cache)
    if len(head_inputs) != 1:
        raise InputError(
            f"{type(base).__name__} does not call its head just once, so labrig cannot choose the positions "
            "that get logits; train it with the builder's `call: keywords` instead"
        )
    return head_inputs[0], output
