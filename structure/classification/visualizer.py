"""Pictures of what a classifier gets wrong."""

from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from concern.errors import InputError
from concern.imaging.drawing import blank, font, shorten, tile_pictures, tint
from concern.imaging.pixels import denormalize
from structure.classification.measurer import ClassPredictions

# These sizes are in pixels.
TILE_SIDE = 128
CAPTION_HEIGHT = 34
CELL_SIDE = 44

MAX_CLASSES = 25  # The confusion matrix shows at most this many classes.
BLUE = (37, 99, 235)
RED = (220, 38, 38)


class ClassifierVisualizer:
    """Draw images with their true and predicted class, the confusion matrix, and the worst mistakes."""

    def visualize(self, batch: dict[str, Any], output: Tensor, interested: Any) -> dict[str, Image.Image]:
        """Return a small picture of each image in a batch, with its true and its predicted class below."""
        if not isinstance(batch, dict) or not batch.keys() >= {"image", "label", "classes", "filename"}:
            raise InputError("ClassifierVisualizer needs the batches of ClassFolders or IdxImages")
        probabilities, predictions = output.float().softmax(1).cpu().max(1)
        names = batch["classes"]
        samples = zip(batch["image"].cpu(), batch["label"].tolist(), strict=True)
        pictures = {}
        for index, (image, truth) in enumerate(samples):
            style = batch["normalization"][index] if "normalization" in batch else "db"
            tile, pen = blank(TILE_SIDE, TILE_SIDE + CAPTION_HEIGHT)
            tile.paste(make_thumbnail(denormalize(image.float().numpy(), style)))
            prediction = int(predictions[index])
            pen.text((2, TILE_SIDE + 2), f"is {shorten(names[truth], 16)}", "black", font(13))
            caption = f"guessed {shorten(names[prediction], 7)} ({probabilities[index]:.0%})"
            pen.text((2, TILE_SIDE + 17), caption, BLUE if prediction == truth else RED, font(13))
            pictures[f"{PurePath(batch['filename'][index]).stem} ({names[truth]})"] = tile
        return pictures

    def summarize(self, raws: list[Any], worst: list[Image.Image]) -> dict[str, Image.Image]:
        """Return a grid of the `worst` samples' pictures, if there are any, and a confusion matrix.

        `raws` has the measurer's result for each batch. The matrix is drawn only if they come from
        ClassifierMeasurer.
        """
        pictures = {"worst_mistakes": tile_pictures(worst, 8)} if worst else {}
        if isinstance(raws[0], ClassPredictions):
            pictures["confusion_matrix"] = draw_confusion_matrix(ClassPredictions.concatenate(raws))
        return pictures


def make_thumbnail(pixels: np.ndarray) -> Image.Image:
    """Return a BGR image as a picture whose longer side is TILE_SIDE. A small image keeps sharp pixels."""
    picture = Image.fromarray(pixels[..., ::-1])
    scale = TILE_SIDE / max(picture.size)
    size = (max(round(picture.width * scale), 1), max(round(picture.height * scale), 1))
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else None)


def draw_confusion_matrix(results: ClassPredictions) -> Image.Image:
    """Return a picture of the confusion matrix, with each class's recall and precision in the margins.

    If there are more than MAX_CLASSES classes, it shows those with the lowest F1.
    """
    scores = results.scores_by_class()
    f1_scores = np.where(scores["samples"], scores["f1"], 2)  # This sorts classes without samples last.
    shown_classes = np.sort(np.argsort(f1_scores, kind="stable")[:MAX_CLASSES])
    shown_count = len(shown_classes)
    names = [shorten(results.classes[number], 20) for number in shown_classes]
    name_width = round(max(map(font(13).getlength, names)))
    left = max(name_width, 60) + 14
    top = name_width + 44
    side = shown_count * CELL_SIDE
    picture, pen = blank(max(left + side + CELL_SIDE + 16, 400), top + side + CELL_SIDE)
    title = "Rows are true classes, columns are guesses"
    if shown_count < len(results.classes):
        title += f"; the worst {shown_count} of {len(results.classes)}"
    pen.text((8, 8), title, "black", font(13))

    def write_in_cell(column: float, row: float, text: str, colour: Any = "black") -> None:
        """Draw text centred in a cell of the matrix. Indices outside the matrix address its margins."""
        centre = (left + (column + 0.5) * CELL_SIDE, top + (row + 0.5) * CELL_SIDE)
        pen.text(centre, text, colour, font(13), anchor="mm")

    for row, (number, name) in enumerate(zip(shown_classes, names, strict=True)):
        counts = np.bincount(results.predictions[results.truths == number], minlength=len(results.classes))
        for column, count in enumerate(counts[shown_classes]):
            strength = (count / max(counts.sum(), 1)) ** 0.5  # The root keeps small counts visible.
            corner = (left + column * CELL_SIDE, top + row * CELL_SIDE)
            fill = tint(BLUE if row == column else RED, strength)
            pen.rectangle((*corner, corner[0] + CELL_SIDE, corner[1] + CELL_SIDE), fill, "gainsboro")
            write_in_cell(column, row, str(count or ""), "white" if strength > 0.6 else "black")
        pen.text((left - 8, top + (row + 0.5) * CELL_SIDE), name, "black", font(13), anchor="rm")
        heading = draw_column_heading(name, name_width)
        heading_left = left + row * CELL_SIDE + (CELL_SIDE - heading.width) // 2
        picture.paste(heading, (heading_left, top - heading.height - 4))
        write_in_cell(shown_count + 0.1, row, f"{scores['recall'][number]:.3f}")
        write_in_cell(row, shown_count - 0.1, f"{scores['precision'][number]:.3f}")
    write_in_cell(shown_count + 0.1, -0.75, "recall")
    pen.text((left - 8, top + side + 0.4 * CELL_SIDE), "precision", "black", font(13), anchor="rm")
    return picture


def draw_column_heading(name: str, width: int) -> Image.Image:
    """Return a picture of a class's name, rotated by 90 degrees if `width` pixels are wider than a column."""
    heading, pen = blank(width + 2, 16)
    pen.text((0, 0), name, "black", font(13))
    return heading.rotate(90, expand=True) if width > CELL_SIDE else heading
