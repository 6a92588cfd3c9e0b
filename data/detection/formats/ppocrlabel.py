"""The folder that PPOCRLabel saves: images, Label.txt, and a list of the images that a person has checked."""

from collections.abc import Iterator
from pathlib import Path

from data.detection.formats.places import path_of
from data.detection.formats.reading import Reading
from data.detection.formats.regions import LabelledImage, numbered_lines, read_text


def unlisted(images: list[Path], labels: Path, encoding: str, reading: Reading) -> Iterator[LabelledImage]:
    """Label.txt has no line for these images. Those that were checked have no text."""
    states = labels.with_name("fileState.txt")
    lines = numbered_lines(read_text(states, encoding)) if states.is_file() else []
    checked = {path_of(line.partition("\t")[0]).name for _, line in lines}
    for image in images:
        if image.name in checked:
            yield LabelledImage(image, labels, [], tool="PaddleOCR")
        else:
            reading.note("images that nobody has checked in PPOCRLabel, which are left out", image)
