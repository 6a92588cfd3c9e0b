"""Pictures of what a classifier gets wrong."""

from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from concern.errors import InputError
from concern.imaging.drawing import blank, font, shorten, tile_pictures, tint
from concern.imaging.pixels import denormalize
from structure.classification.measurer import Verdicts

TILE, CAPTION, CELL = 128, 34, 44
MOST_CLASSES = 25
BLUE, RED = (37, 99, 235), (220, 38, 38)


class ClassifierVisualizer:
    """Draw images with their class and guess, the confusion matrix and a sheet of the worst mistakes."""

    def visualize(self, batch: dict[str, Any], output: Tensor, interested: Any) -> dict[str, Image.Image]:
        if not isinstance(batch, dict) or not batch.keys() >= {"image", "label", "classes", "filename"}:
            raise InputError("ClassifierVisualizer needs the batches of ClassFolders or IdxImages")
        chances, guesses = output.float().softmax(1).cpu().max(1)
        names, pictures = batch["classes"], {}
        for index, (image, truth) in enumerate(
            zip(batch["image"].cpu(), batch["label"].tolist(), strict=True)
        ):
            style = batch["normalization"][index] if "normalization" in batch else "db"
            shown = Image.fromarray(denormalize(image.float().numpy(), style)[..., ::-1])
            scale = TILE / max(shown.size)
            size = (max(round(shown.width * scale), 1), max(round(shown.height * scale), 1))
            tile, pen = blank(TILE, TILE + CAPTION)
            tile.paste(shown.resize(size, Image.Resampling.NEAREST if scale > 1 else None))
            guess = int(guesses[index])
            pen.text((2, TILE + 2), f"is {shorten(names[truth], 16)}", "black", font(13))
            verdict = f"guessed {shorten(names[guess], 7)} ({chances[index]:.0%})"
            pen.text((2, TILE + 17), verdict, BLUE if guess == truth else RED, font(13))
            pictures[f"{PurePath(batch['filename'][index]).stem} ({names[truth]})"] = tile
        return pictures

    def summarize(self, raws: list[Any], worst: list[Image.Image]) -> dict[str, Image.Image]:
        pictures = {"worst_mistakes": tile_pictures(worst, 8)} if worst else {}
        if isinstance(raws[0], Verdicts):
            pictures["confusion_matrix"] = confusion_matrix(Verdicts.joined(raws))
        return pictures


def confusion_matrix(verdicts: Verdicts) -> Image.Image:
    """With each class's recall and precision in the margins. Of many classes, it shows the worst."""
    scores = verdicts.by_class()
    shown = np.sort(np.argsort(np.where(scores["samples"], scores["f1"], 2), kind="stable")[:MOST_CLASSES])
    names = [shorten(verdicts.classes[number], 20) for number in shown]
    longest = round(max(map(font(13).getlength, names)))
    left, top, side = max(longest, 60) + 14, longest + 44, len(shown) * CELL
    picture, pen = blank(max(left + side + CELL + 16, 400), top + side + CELL)
    title = "Rows are true classes, columns are guesses"
    if len(shown) < len(verdicts.classes):
        title += f"; the worst {len(shown)} of {len(verdicts.classes)}"
    pen.text((8, 8), title, "black", font(13))

    def write(column: float, row: float, text: str, colour: Any = "black") -> None:
        pen.text(
            (left + (column + 0.5) * CELL, top + (row + 0.5) * CELL), text, colour, font(13), anchor="mm"
        )

    for row, (number, name) in enumerate(zip(shown, names, strict=True)):
        counts = np.bincount(verdicts.guesses[verdicts.truths == number], minlength=len(verdicts.classes))
        for column, count in enumerate(counts[shown]):
            strength = (count / max(counts.sum(), 1)) ** 0.5  # so that a few mistakes show
            corner = (left + column * CELL, top + row * CELL)
            fill = tint(BLUE if row == column else RED, strength)
            pen.rectangle((*corner, corner[0] + CELL, corner[1] + CELL), fill, "gainsboro")
            write(column, row, str(count or ""), "white" if strength > 0.6 else "black")
        pen.text((left - 8, top + (row + 0.5) * CELL), name, "black", font(13), anchor="rm")
        heading, heading_pen = blank(longest + 2, 16)
        heading_pen.text((0, 0), name, "black", font(13))
        turned = heading.rotate(90, expand=True) if longest > CELL else heading
        picture.paste(turned, (left + row * CELL + (CELL - turned.width) // 2, top - turned.height - 4))
        write(len(shown) + 0.1, row, f"{scores['recall'][number]:.3f}")
        write(row, len(shown) - 0.1, f"{scores['precision'][number]:.3f}")
    write(len(shown) + 0.1, -0.75, "recall")
    pen.text((left - 8, top + side + 0.4 * CELL), "precision", "black", font(13), anchor="rm")
    return picture
