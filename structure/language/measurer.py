"""The loss and the perplexity of a language model."""

import logging
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

BYTE_VALUES = 256
ASCII_VALUES = 128


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each target token in nats, with 0 for padding.

    `logits` is (batch, length, vocabulary). `targets` and the result are (batch, length).
    """
    return cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def starts_character(tokens: Tensor) -> Tensor:
    """Return a mask of the tokens that are the first byte of a UTF-8 character.

    Continuation bytes start with the bits 10, and padding is negative.
    """
    return (tokens >= 0) & (tokens >> 6 != 0b10)


def are_bytes(tokens: Tensor, vocabulary_size: int) -> bool:
    """Return whether the tokens could be UTF-8 bytes. With a vocabulary under 256, they must be ASCII."""
    return bool((tokens < (BYTE_VALUES if vocabulary_size >= BYTE_VALUES else ASCII_VALUES)).all())


@dataclass
class SequenceTotals:
    """The summed loss, the number of tokens and the number of characters of each sequence in a batch."""

    nats: np.ndarray
    tokens: np.ndarray
    characters: np.ndarray
    are_bytes: bool  # The characters can be counted only if every token is a byte.


class LanguageMeasurer:
    """Score a language model by its loss in nats per token, character and sequence, and by its perplexity.

    Each is a sum over the whole set, divided once, so the batch size changes none of them. Characters are
    counted in UTF-8, so `character_loss` is left out if the tokens cannot be bytes.
    """

    main_metric = "loss"
    higher_is_better: ClassVar = dict.fromkeys(
        ("loss", "character_loss", "sequence_loss", "perplexity"), False
    )

    def validate_measure(self, batch: dict[str, Tensor], output: Tensor) -> SequenceTotals:
        """Return the totals of each sequence in a batch, from the model's logits."""
        targets = batch["targets"]
        return SequenceTotals(
            nats=token_losses(output, targets).cpu().double().sum(1).numpy(),
            tokens=(targets >= 0).sum(1).cpu().numpy(),
            characters=starts_character(targets).sum(1).cpu().numpy(),
            are_bytes=are_bytes(targets, vocabulary_size=output.shape[-1]),
        )

    def gather_measure(self, raws: list[SequenceTotals], logger: logging.Logger) -> dict[str, float]:
        """Return the whole set's `loss`, `sequence_loss` and `perplexity`, and for bytes `character_loss`."""
        nats = sum(raw.nats.sum() for raw in raws)
        loss = nats / sum(raw.tokens.sum() for raw in raws)
        scores = {"loss": loss}
        if all(raw.are_bytes for raw in raws):
            scores["character_loss"] = nats / max(sum(raw.characters.sum() for raw in raws), 1)
        scores["sequence_loss"] = nats / sum(len(raw.nats) for raw in raws)
        scores["perplexity"] = np.exp(min(loss, 700))  # float64 overflows just above exp(709).
        return scores

    def sample_errors(self, raw: SequenceTotals) -> np.ndarray:
        """Return the summed loss of each sequence."""
        return raw.nats
