"""Turning a recogniser's prediction for a batch into text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from structure.recognition.decoding import Reading, decode


class Readings(list[Reading]):
    """The text and score of each line in a batch, plus what a measurer needs to spot impossible labels.

    Args:
        alphabet: The characters that the model can read.
        frame_counts: The number of CTC time steps that the model output for each line.
    """

    def __init__(
        self, readings: Iterable[Reading] = (), alphabet: str = "", frame_counts: Sequence[int] = ()
    ) -> None:
        """Store the readings of a batch's lines. `frame_counts` is each line's number of CTC time steps."""
        super().__init__(readings)
        self.alphabet = alphabet
        self.frame_counts = frame_counts


class CTCRepresenter:
    """Turn a recogniser's prediction into each line's `text` and `score`, by greedy CTC decoding."""

    labrig_task = "recognition"

    def represent(self, batch: Any, pred: dict[str, Any]) -> Readings:
        """Return the text and the score of each line in a batch."""
        alphabet, mirrors_brackets = pred["alphabet"], pred.get("mirrors_brackets", True)
        frame_counts = pred["frames"].tolist()
        lines = zip(pred["log_probabilities"].cpu().numpy(), frame_counts, strict=True)
        readings = [decode(line[:count], alphabet, mirrors_brackets) for line, count in lines]
        return Readings(readings, alphabet, frame_counts)

    def records(self, batch: Any, output: Readings) -> Iterator[dict[str, Any]]:
        """Yield what `labrig predict` writes for each line: its `text` and its `score`."""
        return (reading._asdict() for reading in output)
