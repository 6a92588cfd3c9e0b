"""Saving what a visualizer returns (images, figures and text) as files."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from concern.errors import InputError
from concern.file_names import UniqueNames
from concern.files import atomically, reporting_write_errors
from concern.imaging.pixels import white_level

log = logging.getLogger("labrig")


def as_rgb(name: str, picture: Any) -> np.ndarray:
    """Return a visualizer's figure, Pillow image, tensor or array as uint8 RGB of shape (height, width, 3).

    An array is interpreted as BGR with channels last, as in OpenCV. A tensor is interpreted as RGB with
    channels first, as in torch. `name` is the picture's key, for error messages.
    """
    if hasattr(picture, "savefig"):
        return render_figure(picture)
    if isinstance(picture, Image.Image):
        return np.asarray(picture.convert("RGB"))
    torch = sys.modules.get("torch")  # It is not imported here, since ONNX prediction works without torch.
    if torch and isinstance(picture, torch.Tensor):
        tensor = picture.detach().cpu()
        pixels = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        if pixels.ndim == 3 and len(pixels) in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)
    elif isinstance(picture, np.ndarray):
        has_colour = picture.ndim == 3 and picture.shape[2] in (3, 4)
        pixels = picture[..., 2::-1] if has_colour else picture
    else:
        raise InputError(
            f"the visualizer's `{name}` is {type(picture).__name__}, not an image, a figure or text"
        )
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise InputError(
            f"the visualizer's `{name}` has shape {tuple(picture.shape)}, which is not one image"
        )
    if pixels.dtype != np.uint8:
        scale = 255 // white_level(pixels)
        pixels = (np.nan_to_num(pixels.astype(np.float32)) * scale).round().clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))


def render_figure(figure: Any) -> np.ndarray:
    """Close a matplotlib figure, and return it drawn as an RGB array."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)  # pyplot would otherwise keep every figure for ever.
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def render_pictures(pictures: Any) -> dict[str, np.ndarray | str]:
    """Convert each picture in a visualizer's dict to an RGB array, and close any matplotlib figures.

    Strings are kept unchanged.
    """
    if not isinstance(pictures, Mapping):
        raise InputError(f"the visualizer returned {type(pictures).__name__}; it must return a dict")
    return {
        name: picture if isinstance(picture, str) else as_rgb(name, picture)
        for name, picture in pictures.items()
    }


class PictureFolder:
    """A folder into which a visualizer's pictures are saved as PNG files, and its texts as text files.

    The folder is made when the first file is saved. Once it has `limit` files, further ones are dropped.
    """

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        """Prepare to save at most `limit` files into `folder`, or any number if `limit` is None."""
        self.folder = folder
        self.limit = limit
        self.files: list[Path] = []
        self.unique_name = UniqueNames()

    @property
    def is_full(self) -> bool:
        """Whether as many files have been saved as `limit` allows."""
        return self.limit is not None and len(self.files) >= self.limit

    def add(self, pictures: Mapping[str, Any]) -> None:
        """Save the dict that a visualizer returned, with a file for each key."""
        self.add_rendered(render_pictures(pictures))

    def add_rendered(self, rendered: Mapping[str, np.ndarray | str]) -> None:
        """Save RGB arrays and texts, each in a new file named after its key, until the folder is full."""
        for name, content in rendered.items():
            if self.is_full:
                return
            with reporting_write_errors(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / self.unique_name(name, ".txt" if isinstance(content, str) else ".png")
            with atomically(path, sync=False) as file:
                if isinstance(content, str):
                    file.write(content.encode(errors="replace"))
                else:
                    Image.fromarray(content).save(file, "png", compress_level=1)
            self.files.append(path)

    def log_texts(self) -> None:
        """Write the name and the content of each saved text file to the log."""
        for file in self.files:
            if file.suffix == ".txt":
                log.info(f"{file.stem}:\n{file.read_text(encoding='utf-8')}")
