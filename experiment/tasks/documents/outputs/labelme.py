"""Pre-labels for LabelMe: a JSON file beside each image."""

import json

from concern.files import write_text
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.images import save_image
from experiment.tasks.documents.outputs.writer import PageResult, Writer

VERSION = "5.0.0"  # The files have the layout of this version of LabelMe.


class LabelMeWriter(Writer):
    """Writes an image and a LabelMe file for each page that has none yet. A polygon's label is its text."""

    def write(self, result: PageResult) -> None:
        path = self.folder / f"{result.stem}.json"
        if path.exists() or not (image := save_image(result, self.folder)):
            self.skipped_pages.append(result.stem)
            return
        shapes = [
            {
                "label": printable(region.text),
                "points": region.points.tolist(),
                "group_id": None,
                "shape_type": "polygon",
                "flags": {},
            }
            for region in result.regions
        ]
        document: dict[str, object] = {
            "version": VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": image,
            "imageData": None,
            "imageHeight": result.size[1],
            "imageWidth": result.size[0],
        }
        write_text(path, json.dumps(document, ensure_ascii=False) + "\n")
