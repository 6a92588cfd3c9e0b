"""Finding the labels that would be lost, because their file was paired with no image."""

from pathlib import Path

from data.detection.formats.context import ReadContext
from data.detection.formats.names import label_file_patterns, label_file_suffixes
from data.detection.formats.pairing import FilePair, label_names_for
from data.detection.formats.per_image import PerImageReader
from data.files.images import IMAGE_SUFFIXES, visible_files


def find_lost_images(reader: PerImageReader, image_dir: Path, label_dir: Path) -> list[str]:
    """Return a message for each file in `label_dir` that holds labels, although no image has its name.

    Such an image is missing or misnamed. Files without regions, such as YOLO's classes.txt, do not count.
    Nor do the labels of the images in a folder beside `image_dir`, since training and validation may share
    `label_dir`. A problem is added to the reader's context if an image's label file is empty, and hides
    another that is not.
    """
    context = reader.context
    suffixes = label_file_suffixes(context.format)
    label_files = {file for file in visible_files(label_dir) if file.suffix.lower() in suffixes}
    unread_files = sorted(label_files - {pair.label_file for pair in reader.pairs})
    if not unread_files:
        return []
    pairs_by_name = {name: pair for pair in reader.pairs for name in label_names(pair.image, context)}
    names_of_neighbours = set()
    if label_dir.resolve() != image_dir.resolve():
        for image in images_beside(image_dir):
            names_of_neighbours.update(label_names(image, context))
    messages = []
    for file in unread_files:
        if pair := pairs_by_name.get(file.name.lower()):
            if not has_regions(pair.label_file, reader) and has_regions(file, reader):
                context.problems.append(
                    f"{pair.image} would have no text, as {pair.label_file.name} says, but {file} has "
                    "labels for it; remove one of the two files, or set `format`"
                )
        elif file.name.lower() not in names_of_neighbours and has_regions(file, reader):
            messages.append(
                f"{file} has labels, but no image in {image_dir} has its name; rename or remove the file"
            )
    return messages


def label_names(image: Path, context: ReadContext) -> list[str]:
    """Return every name that an image's label file may have, in lower case."""
    groups = label_file_patterns(context.format)
    return [name.lower() for patterns in groups for name in label_names_for(image, patterns)]


def images_beside(image_dir: Path) -> list[Path]:
    """Return the images in the folders that have the same parent as `image_dir`."""
    return [path for path in image_dir.absolute().parent.glob("*/*") if path.suffix.lower() in IMAGE_SUFFIXES]


def has_regions(label_file: Path, reader: PerImageReader) -> bool:
    """Return whether any region can be read from a file, with the settings of `reader`, reporting nothing."""
    context = ReadContext(reader.context.format, reader.context.level)
    pair = FilePair(label_file, label_file)  # The image is not opened, so any path serves.
    (labelled_image,) = PerImageReader([pair], reader.encoding, "any", context).read_all()
    return bool(labelled_image.regions)
