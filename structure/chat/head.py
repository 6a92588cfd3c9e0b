"""The log-probabilities of target tokens, from the logits of only a few positions at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

# These are the numbers of positions whose logits exist at once. A GPU needs more to be kept busy.
CPU_CHUNK, GPU_CHUNK = 256, 1024


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: it multiplies by `scale`, and then caps softly at `cap`."""

    scale: float = 1.0
    cap: float = math.inf

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.cap < math.inf:
            return torch.tanh(outputs * (self.scale / self.cap)) * self.cap
        return outputs if self.scale == 1 else outputs * self.scale


@contextmanager
def replacing_forward(module: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within the block, have a call of the module return `replacement(its forward, *arguments)`."""
    instance_forward = vars(module).get("forward")
    module.forward = partial(replacement, module.forward)
    try:
        yield
    finally:
        del module.forward
        if instance_forward:
            module.forward = instance_forward


def log_probabilities_from(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability in single precision, or 0 for the padding target -100."""
    return -cross_entropy(logits.float(), targets, reduction="none")


@torch.compiler.disable
def chunked_log_probabilities(
    head: nn.Module, transform: LogitTransform, hidden: Tensor, targets: Tensor
) -> Tensor:
    """Return each target's log-probability under `transform(head(hidden))`, and keep no logits.

    `hidden` is (positions, width), and `targets` and the result are (positions,).
    """

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        return log_probabilities_from(transform(head(hidden)), targets)

    score_chunk: Callable[[Tensor, Tensor], Tensor] = score
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in head.parameters()):
        score_chunk = partial(checkpoint, score, use_reentrant=False)
    elif hidden.requires_grad:
        score_chunk = partial(with_gradient_in_advance, score)
    size = CPU_CHUNK if hidden.is_cpu else GPU_CHUNK
    return torch.cat(list(map(score_chunk, hidden.split(size), targets.split(size))))


def with_gradient_in_advance(
    score: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor
) -> Tensor:
    """Return `score(hidden, targets)` for a frozen head, so that the backward pass needs no logits.

    Each score depends only on its own row of `hidden`. So its gradient is taken at once, and the backward
    pass merely scales that row, where a checkpoint would compute the logits a second time.
    """
    leaf = hidden.detach().requires_grad_()
    scores = score(leaf, targets)
    with torch.autocast(hidden.device.type, enabled=False):
        (slopes,) = torch.autograd.grad(scores.sum(), leaf)
    return scores.detach() + ((hidden - hidden.detach()) * slopes).sum(1)  # The second term is exactly 0.
