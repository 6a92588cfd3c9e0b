"""Generating text with a model of bytes."""

import re
from typing import Any

import torch

# These are the control codes other than tab and newline, and the surrogates, which UTF-8 cannot encode.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def generate_bytes(
    model: Any, start: bytes, context: int, length: int, temperature: float, device: torch.device
) -> bytes:
    """Return `length` bytes that the model generates after the bytes `start`, sampled one at a time.

    The model sees only the last `context` bytes. At a `temperature` of 0, the likeliest byte is always taken.
    """
    tokens = torch.tensor([list(start)], device=device)
    for _ in range(length):
        logits = model({"tokens": tokens[:, -context:]}, training=False)[:, -1].float()
        # With Gumbel noise added, taking the largest logit is the same as sampling from the softmax.
        noise = -torch.empty_like(logits).exponential_().log()
        tokens = torch.cat([tokens, (logits + temperature * noise).argmax(1, keepdim=True)], 1)
    return bytes(tokens[0, len(start) :].tolist())


def replace_unprintable(text: str) -> str:
    """Return the text with each control code, except newlines and tabs, replaced by U+FFFD.

    A barely trained model writes any byte, and some bytes would be control codes for the terminal.
    """
    return UNPRINTABLE.sub("\ufffd", text)
