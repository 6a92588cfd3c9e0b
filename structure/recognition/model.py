"""A recogniser that is trained with connectionist temporal classification (Graves et al., 2006)."""

import logging
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin

from concern.config.bounds import Fraction
from concern.errors import InputError
from concern.imaging.lines import FRAME_WIDTH, frames_needed
from concern.shards import full_tensor
from structure.recognition.alphabet import read_alphabet, tally
from structure.recognition.direction import reordered
from structure.recognition.network import LineNetwork

log = logging.getLogger("labrig")


class CharacterHead(LazyModuleMixin, nn.Module):
    """A linear layer that holds its alphabet. It is sized by `set_alphabet`, or by the weights it loads."""

    weight: Any
    bias: Any
    code_points: Any

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight, self.bias = nn.UninitializedParameter(), nn.UninitializedParameter()
        code_points = nn.UninitializedBuffer(dtype=torch.int64)  # type: ignore[call-arg]
        self.register_buffer("code_points", code_points)

    @torch.no_grad()
    def set_alphabet(self, alphabet: str) -> None:
        self.weight.materialize((1 + len(alphabet), self.width))
        self.bias.materialize((1 + len(alphabet),))
        self.code_points.materialize((len(alphabet),))
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)
        self.code_points.copy_(torch.tensor([ord(one) for one in alphabet]))

    def initialize_parameters(self, *inputs: Any) -> None:
        if self.has_uninitialized_params():
            raise InputError("the recogniser has no alphabet yet; train it, or name its weights")

    def forward(self, frames: Tensor) -> Tensor:
        return functional.linear(frames, self.weight, self.bias).float().log_softmax(-1)


class CTCRecognizer(nn.Module):
    """Reads a line of any width. Its alphabet is saved with its weights.

    Args:
        alphabet: A UTF-8 file of the characters to learn; by default those of the training labels.
        height: Of a line, in pixels; the datasets' `height` must be the same.
        channels: Of the convolutions at a half, a quarter and an eighth of that height.
        width: Of a frame's features.
        layers: Blocks that mix each frame with its neighbours.
        dropout: After the convolutions and in each block.
    """

    labrig_task = "recognition"

    def __init__(
        self,
        alphabet: Path | None = None,
        height: Annotated[int, Field(ge=16, le=256, multiple_of=8)] = 32,
        channels: tuple[PositiveInt, PositiveInt, PositiveInt] = (16, 48, 96),
        width: PositiveInt = 160,
        layers: NonNegativeInt = 3,
        dropout: Fraction = 0.1,
    ) -> None:
        super().__init__()
        self.alphabet_file, self.height = alphabet, height
        self.network = LineNetwork(height, channels, width, layers, dropout)
        self.head = CharacterHead(width)
        self.reported: set[str] = set()

    @property
    def alphabet(self) -> str:
        return "".join(map(chr, self.head.code_points.tolist()))

    def read(self, image: Tensor, frame_counts: Tensor | None = None) -> Tensor:
        """From prepared lines to log-probabilities of (batch, frames, 1 + characters), the blank first."""
        return self.head(self.network(image, frame_counts))

    def forward(self, batch: dict[str, Any], training: bool = True) -> Any:
        image, frame_counts = batch["image"], batch["width"] // FRAME_WIDTH
        if image.shape[2] != self.height:
            raise InputError(
                f"the dataset's `height` is {image.shape[2]}, and the model's {self.height}; make them equal"
            )
        if training and self.head.has_uninitialized_params():
            self.head.set_alphabet(self.first_alphabet(batch))
        log_probabilities = self.read(image, frame_counts)
        alphabet = self.alphabet
        pred = {"log_probabilities": log_probabilities, "frames": frame_counts, "alphabet": alphabet}
        if not training:
            return pred
        if self.training:
            self.report_unknown(batch.get("characters", {}), alphabet)
        loss, left_out = ctc_loss(log_probabilities, frame_counts.tolist(), batch["text"], alphabet)
        return loss, pred, {"left_out": left_out}

    def first_alphabet(self, batch: dict[str, Any]) -> str:
        if self.alphabet_file:
            return read_alphabet(self.alphabet_file)
        if "characters" not in batch:
            raise InputError("this dataset does not list its characters; give the recogniser an `alphabet`")
        return "".join(sorted({" ", *batch["characters"]}))

    def report_unknown(self, counts: dict[str, int], alphabet: str) -> None:
        if unknown := counts.keys() - set(alphabet) - self.reported:
            self.reported |= unknown
            log.warning(
                f"{sum(counts[one] for one in unknown)} characters of the training labels are outside the "
                f"alphabet, so their lines teach nothing: {tally({one: counts[one] for one in unknown})}. "
                "To learn them, list them in any `alphabet` file, and start a new run with --weights"
            )

    def size_for(self, weights: dict[str, Any]) -> None:
        """A resumed run keeps its alphabet, even if the labels have changed since."""
        if "head.code_points" in weights and self.head.has_uninitialized_params():
            self.head.set_alphabet("".join(map(chr, weights["head.code_points"].tolist())))

    def adapt_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """For fine-tuning with another alphabet: a character that both have keeps what was learnt for it."""
        if "head.code_points" not in weights:
            return weights
        if weights["head.weight"].shape[1] != self.head.width:
            return {name: value for name, value in weights.items() if name != "head.code_points"}
        theirs = {point: row for row, point in enumerate(weights["head.code_points"].tolist(), 1)}
        ours = enumerate(self.head.code_points.tolist(), 1)
        rows, their_rows = zip(
            (0, 0), *((row, theirs[one]) for row, one in ours if one in theirs), strict=True
        )
        head = {
            f"head.{name}": full_tensor(value).cpu().clone() for name, value in self.head.state_dict().items()
        }
        for name in ("head.weight", "head.bias"):
            head[name][list(rows)] = full_tensor(weights[name])[list(their_rows)].to(head[name])
        return weights | head


def ctc_loss(
    log_probabilities: Tensor, frame_counts: list[int], texts: list[str], alphabet: str
) -> tuple[Tensor, float]:
    """The mean loss of a character, and the share of lines that are left out as impossible to read."""
    classes = {character: number for number, character in enumerate(alphabet, 1)}
    targets = {
        line: [classes[one] for one in text]
        for line, text in enumerate(map(reordered, texts))
        if classes.keys() >= set(text) and frames_needed(text) <= frame_counts[line]
    }
    left_out = 1 - len(targets) / len(texts)
    if not targets:
        return 0 * log_probabilities.sum(), left_out
    joined = [number for target in targets.values() for number in target]
    # On the CPU, since the gradient of CUDA's kernel does not repeat bit for bit.
    total = functional.ctc_loss(
        log_probabilities.cpu()[list(targets)].transpose(0, 1),
        torch.tensor(joined, dtype=torch.int64),
        torch.tensor([frame_counts[line] for line in targets]),
        torch.tensor([len(target) for target in targets.values()]),
        reduction="sum",
    )
    return total.to(log_probabilities.device) / max(len(joined), 1), left_out
