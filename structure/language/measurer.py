"""How surprised a language model is."""

import logging
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """In nats, and 0 for padding."""
    return cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def starts_character(tokens: Tensor) -> Tensor:
    return (tokens >= 0) & (tokens >> 6 != 0b10)


@dataclass
class Surprise:
    """Of each sequence in a batch."""

    nats: np.ndarray
    tokens: np.ndarray
    characters: np.ndarray


class LanguageMeasurer:
    """The loss in nats for each token, character and sequence, and the perplexity of a token.

    Each is a sum over the whole set, divided once, so the batch size changes none of them.
    """

    main_metric = "loss"

    def validate_measure(self, batch: dict[str, Tensor], output: Tensor) -> Surprise:
        targets = batch["targets"]
        parts = (token_losses(output, targets).cpu().double(), targets >= 0, starts_character(targets))
        return Surprise(*(part.sum(1).cpu().numpy() for part in parts))

    def gather_measure(self, raws: list[Surprise], logger: logging.Logger) -> dict[str, float]:
        nats = sum(raw.nats.sum() for raw in raws)
        loss = nats / sum(raw.tokens.sum() for raw in raws)
        return {
            "loss": loss,
            "character_loss": nats / max(sum(raw.characters.sum() for raw in raws), 1),
            "sequence_loss": nats / sum(len(raw.nats) for raw in raws),
            "perplexity": np.exp(min(loss, 700)),  # the largest that a float holds
        }

    def sample_errors(self, raw: Surprise) -> np.ndarray:
        return raw.nats
