"""The folder that PPOCRLabel saves: images, Label.txt, and a list of the images that a person has checked."""

from collections.abc import Iterator
from pathlib import Path

from data.detection.formats.context import ReadContext
from data.detection.formats.locating import as_posix_path
from data.detection.formats.regions import LabelledImage, numbered_lines, read_text
from data.files.images import visible_files


def find_ppocrlabel_file(folder: Path) -> Path | None:
    """Return the folder's Label.txt, in any letter case, or None if it has none."""
    for file in visible_files(folder):
        if file.name.lower() == "label.txt":
            return file
    return None


def read_unlisted_images(
    images: list[Path], label_file: Path, encoding: str, context: ReadContext
) -> Iterator[LabelledImage]:
    """Yield, with no regions, those `images` that a person has marked as checked in the tool PPOCRLabel.

    `images` are the ones for which `label_file` has no line. That may mean that an image has no text, or that
    nobody has looked at it yet, so the unchecked images are left out with a warning.
    """
    state_file = label_file.with_name("fileState.txt")
    lines = numbered_lines(read_text(state_file, encoding)) if state_file.is_file() else []
    checked_names = {as_posix_path(line.partition("\t")[0]).name for _, line in lines}
    for image in images:
        if image.name in checked_names:
            yield LabelledImage(image, label_file, [], format="paddleocr")
        else:
            context.count_warning("images that nobody has checked in PPOCRLabel, which are left out", image)
