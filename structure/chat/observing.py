"""Finding out in a dry run whether a model can take packed rows, and how it makes its logits."""

import logging
import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from concern.code_origin import is_library_instance
from concern.errors import InputError
from concern.restoring import dry_running
from structure.chat.attention import MaskMaker, making_masks
from structure.chat.head import LogitTransform, replacing_forward
from structure.chat.layouts import Batch, ModelCall
from structure.chat.scorer import TokenScorer, head_of, run_model
from structure.joined import switch_to_eval
from structure.keywords import without_adapters

log = logging.getLogger("labrig")

LENGTH = 4  # This is the number of tokens in a made-up conversation.
TINY, HUGE = 2.0**-12, 2.0**30  # A soft cap leaves the first as it is, and turns the second into the cap.


@torch.compiler.disable
def observe_scorer(module: Any, prefers_rows: bool, device: torch.device) -> TokenScorer:
    """Return the cheapest TokenScorer that gives what the model computes for each conversation on its own.

    Raise InputError if the model is not causal.
    """
    base: Any = without_adapters(module)
    name = type(base).__name__
    # The tokens are taken from all over the vocabulary, since special tokens lie together at its ends.
    vocabulary_size = base.config.get_text_config().vocab_size
    tokens = torch.linspace(0, vocabulary_size - 1, 3 * LENGTH + 2, device=device).long()[1:-1]
    with dry_running([module], device), torch.no_grad():
        switch_to_eval(module, only_leaves=False)
        for layer in module.modules():
            # Which columns an 8-bit layer leaves unrounded depends on all the tokens, even on later ones.
            if is_library_instance(layer, "bitsandbytes.nn", "Linear8bitLt"):
                cast(Any, layer).state.threshold = 0.0
        probe = Probe(module, tokens)
        if not probe.is_causal():
            raise InputError(
                f"in a dry run, the outputs of {name} depended on later tokens, so it would see the tokens "
                "that it should predict; load a causal language model"
            )
        scorer = TokenScorer(probe.masked_attention(), probe.logit_transform(), prefers_rows)
        scorer = replace(scorer, can_pack=probe.keeps_apart(scorer))
    if not scorer.can_pack:
        log.info(
            f"in a dry run, {name} did not keep apart the conversations of a packed row, so each one is "
            "given a row of its own; such a step cannot be captured in a CUDA graph"
        )
    if scorer.transform is None:
        log.info(
            f"in a dry run, the logits of {name} were not just its head's output, scaled or capped; so it "
            "computes those of all a batch's learnt tokens at once, which takes more memory"
        )
    return scorer


class Probe:
    """Forward passes of a model on three short, made-up conversations."""

    def __init__(self, module: Any, tokens: Tensor) -> None:
        self.module = module
        self.first, self.other_first, self.second = tokens.split(LENGTH)
        self.indices = torch.arange(LENGTH, device=tokens.device)
        self.alone = self.hidden_of(self.plain_call(self.second))
        self.head_outputs = head_of(module)(self.alone)
        dtypes = {
            tensor.dtype for tensor in (*module.parameters(), self.head_outputs) if tensor.is_floating_point()
        }
        # With TF32, a GPU multiplies single-precision matrices with only the digits of half precision.
        least_rounding = 2e-6 if tokens.is_cpu else torch.finfo(torch.half).eps
        self.epsilon = max(
            least_rounding, *(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)
        )

    def plain_call(self, tokens: Tensor) -> ModelCall:
        """Return the call that a user of transformers would make for one conversation."""
        return ModelCall({"input_ids": tokens[None]}, nullcontext(), self.indices)

    def hidden_of(self, call: ModelCall) -> Tensor:
        return run_model(self.module, call)[0]

    def masked_attention(self) -> str | None:
        """Return "sdpa" or "eager" if the model makes its masks for that attention, or else None."""
        used = []

        def record(original: MaskMaker, attention: str, **keywords: Any) -> Any:
            used.append(attention)
            return original(**keywords)

        with making_masks("sdpa", record, "sdpa"), making_masks("eager", record, "eager"):
            self.hidden_of(self.plain_call(self.second))
        return used[0] if used else None

    def is_causal(self) -> bool:
        """Return whether the model's first output stays the same when the later tokens change."""
        changed = self.hidden_of(self.plain_call(torch.cat([self.second[:1], self.first[1:]])))
        return are_close(changed[0], self.alone[0], 2 * self.epsilon**0.5)

    def keeps_apart(self, scorer: TokenScorer) -> bool:
        """Return whether a row's second conversation is unaffected by the first, and reads as it does alone.

        A state-space layer or a convolution fails the first test, and a model that numbers its positions in
        its own way fails the second.
        """

        def after(first: Tensor) -> Tensor:
            batch: Batch = {
                "input_ids": torch.cat([first, self.second])[None],
                "position_ids": self.indices.repeat(2)[None],
                "learnt": torch.cat([self.indices, self.indices + LENGTH]),
                "targets": self.indices.repeat(2),
            }
            (call,) = scorer.calls(self.module, batch)
            return self.hidden_of(call)[LENGTH:]

        with suppress(Exception):  # The model may refuse `position_ids` or the mask.
            packed = after(self.first)
            # Passes of one shape round alike, so the first test can be much stricter.
            is_unaffected = are_close(packed, after(self.other_first), 4 * self.epsilon)
            return is_unaffected and are_close(packed, self.alone, 2 * self.epsilon**0.5)
        return False

    def logit_transform(self) -> LogitTransform | None:
        """Return the LogitTransform that turns the head's output into the model's own logits, or None.

        The head's output is replaced by known values, to see what the model makes of them.
        """
        head = head_of(self.module)
        outputs = self.head_outputs.float()

        def logits_for(values: Tensor) -> Tensor:
            with replacing_forward(head, lambda *_: values[None].clone()):
                return run_model(self.module, self.plain_call(self.second))[1].logits[0].float()

        scale = float(logits_for(torch.full_like(outputs, TINY))[0, 0]) / TINY
        highest = float(logits_for(torch.full_like(outputs, HUGE))[0, 0])
        if not (scale > 0 and highest > 0):
            return None
        transform = LogitTransform(scale, highest if highest < scale * HUGE / 2 else math.inf)
        values = torch.linspace(-100, 100, outputs.numel(), device=outputs.device).view_as(outputs) / scale
        # The second comparison would show a term that does not come from the head.
        own_logits = run_model(self.module, self.plain_call(self.second), has_logits=True)[1].logits[0]
        is_right = are_close(transform(values), logits_for(values), 1e-5) and are_close(
            transform(outputs), own_logits, 4 * self.epsilon
        )
        return transform if is_right else None


def are_close(values: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether two tensors have one shape, and differ by at most `tolerance` of the second's norm."""
    if values.shape != expected.shape:
        return False
    size = expected.float().norm()
    return bool(size.isfinite() and (values.float() - expected.float()).norm() <= tolerance * size)
