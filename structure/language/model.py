"""A decoder-only transformer with rotary positions (Su et al., 2021)."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from concern.config.bounds import Fraction
from concern.config.markers import Objection
from concern.errors import InputError

BYTE_VALUES = 256


def apply_rotary_embedding(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return queries or keys with each pair of features rotated by an angle that depends on the position.

    `heads` is (batch, heads, length, head width), and a pair has one feature from each half of its last axis.
    `cos` and `sin` of the angles are (length, head width / 2).
    """
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(heads.dtype)


class TransformerBlock(nn.Module):
    """A transformer layer: causal self-attention and then an MLP, each with a residual connection."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        """Build a pre-norm transformer layer with `width` features and `heads` attention heads."""
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Sequential(nn.Linear(width, width, bias=False), nn.Dropout(dropout))
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
            nn.Dropout(dropout),
        )

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Return the new hidden states, (batch, length, width). `cos` and `sin` are the rotary embedding."""
        query, key, value = self.project(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query = apply_rotary_embedding(query, cos, sin)
        key = apply_rotary_embedding(key, cos, sin)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.perceptron(states)


class ByteTransformer(nn.Module):
    """A transformer that predicts each next byte of a text, as logits of shape (batch, length, 256).

    Args:
        context: The context length, in bytes.
        width: The number of features for each byte.
        layers: The number of blocks, each with attention and an MLP.
        heads: The number of attention heads in each block.
        dropout: The rate of dropout after each attention and MLP.
    """

    labrig_task = "language"
    free_axes: ClassVar = {"tokens": {1: "length"}}  # The length axis is dynamic in an export.

    def __init__(
        self,
        context: PositiveInt = 128,
        width: PositiveInt = 128,
        layers: PositiveInt = 3,
        heads: PositiveInt = 4,
        dropout: Fraction = 0,
    ) -> None:
        """Build a byte-level transformer of `layers` blocks with `width` features, for `context` bytes."""
        super().__init__()
        self.context = context
        self.head_width = width // heads
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, dropout) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield a config error unless each head gets an even number of features, to rotate in pairs."""
        multiple = 2 * arguments.get("heads", 4)
        if arguments.get("width", 128) % multiple:
            yield Objection(
                None, "each head needs an even share of `width`", f"make it a multiple of {multiple}"
            )

    def forward(self, batch: dict[str, Tensor], training: bool = True) -> Any:
        """Return the next-byte logits, (batch, length, 256), or in training `(loss, logits)`."""
        tokens = batch["tokens"]
        if (length := tokens.shape[1]) > self.context:
            raise InputError(
                f"the windows' `length` of {length} passes the model's `context` of {self.context}"
            )
        frequencies = 10_000 ** -(torch.arange(0, self.head_width, 2, device=tokens.device) / self.head_width)
        angles = torch.arange(length, device=tokens.device)[:, None] * frequencies
        states = self.embedding(tokens)
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            states = block(states, cos, sin)
        logits = self.head(states)
        if not training:
            return logits
        return functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten()), logits
