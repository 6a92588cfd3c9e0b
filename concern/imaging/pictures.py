"""What a visualizer returns, as files."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from concern.errors import InputError
from concern.files import UniqueNames

log = logging.getLogger("labrig")


def as_rgb(name: str, picture: Any) -> np.ndarray:
    """Arrays are BGR with channels last, as in OpenCV. Tensors are RGB with channels first, as in torch."""
    if hasattr(picture, "savefig"):
        return render_figure(picture)
    if isinstance(picture, Image.Image):
        return np.asarray(picture.convert("RGB"))
    if (torch := sys.modules.get("torch")) and isinstance(picture, torch.Tensor):  # ONNX needs no torch
        tensor = picture.detach().cpu()
        pixels = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        if pixels.ndim == 3 and len(pixels) in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)
    elif isinstance(picture, np.ndarray):
        pixels = picture[..., 2::-1] if picture.ndim == 3 and picture.shape[2] in (3, 4) else picture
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
        full_scale = 255 if pixels.dtype.kind in "bf" and not (pixels > 1.5).any() else 1
        pixels = (np.nan_to_num(pixels.astype(np.float32)) * full_scale).round().clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))


def render_figure(figure: Any) -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)  # pyplot would keep every figure for ever
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def render_pictures(pictures: Any) -> dict[str, np.ndarray | str]:
    """What a visualizer returned, as RGB arrays and text. This closes figures."""
    if not isinstance(pictures, Mapping):
        raise InputError(f"the visualizer returned {type(pictures).__name__}; it must return a dict")
    return {name: one if isinstance(one, str) else as_rgb(name, one) for name, one in pictures.items()}


class PictureFolder:
    """A folder of pictures, which takes no more than `limit`."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        self.folder = folder
        self.limit = limit
        self.files: list[Path] = []
        self.names = UniqueNames()

    @property
    def full(self) -> bool:
        return self.limit is not None and len(self.files) >= self.limit

    def add(self, pictures: Mapping[str, Any]) -> None:
        self.add_rendered(render_pictures(pictures))

    def add_rendered(self, rendered: Mapping[str, np.ndarray | str]) -> None:
        for name, content in rendered.items():
            if self.full:
                return
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.folder / self.names(name, ".txt" if isinstance(content, str) else ".png")
            if isinstance(content, str):
                path.write_text(content, encoding="utf-8", errors="replace")
            else:
                Image.fromarray(content).save(path, compress_level=1)
            self.files.append(path)

    def log_texts(self) -> None:
        for file in self.files:
            if file.suffix == ".txt":
                log.info(f"{file.stem}:\n{file.read_text(encoding='utf-8')}")
