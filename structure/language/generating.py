"""Drawing text from a model of bytes."""

from typing import Any

import torch


def continued(
    model: Any, start: bytes, context: int, length: int, temperature: float, device: torch.device
) -> bytes:
    """The `length` bytes that the model adds to `start`."""
    tokens = torch.tensor([list(start)], device=device)
    for _ in range(length):
        logits = model({"tokens": tokens[:, -context:]}, training=False)[:, -1].float()
        noise = -torch.empty_like(logits).exponential_().log()  # Gumbel's: the largest is then a fair draw
        tokens = torch.cat([tokens, (logits + temperature * noise).argmax(1, keepdim=True)], 1)
    return bytes(tokens[0, len(start) :].tolist())


def printable(text: str) -> str:
    """A young model writes any byte, and some would be commands to the terminal."""
    return "".join(one if one.isprintable() or one in "\n\t" else "\ufffd" for one in text)
