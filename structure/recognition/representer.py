"""A batch's text."""

from collections.abc import Iterator
from typing import Any

from structure.recognition.decoding import Reading, decode


class Readings(list[Reading]):
    """One for each line, with what a measurer needs to say why a label could not be read."""

    alphabet: str
    frame_counts: list[int]


class CTCRepresenter:
    """Gives each line's `text` and `score`, from the likeliest class of each frame."""

    labrig_task = "recognition"

    def represent(self, batch: Any, pred: dict[str, Any]) -> Readings:
        readings = Readings()
        readings.alphabet, readings.frame_counts = pred["alphabet"], pred["frames"].tolist()
        for line, count in zip(pred["log_probabilities"].cpu().numpy(), readings.frame_counts, strict=True):
            readings.append(decode(line[:count], readings.alphabet))
        return readings

    def records(self, batch: Any, output: Readings) -> Iterator[dict[str, Any]]:
        """For `labrig predict`."""
        return (reading._asdict() for reading in output)
