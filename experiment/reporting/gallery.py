"""Embedding a run's latest pictures in its report."""

import base64
import io
import re
from html import escape
from pathlib import Path

from PIL import Image

MAX_PICTURES = 32  # This limit is for each folder.
MAX_SIDE_PIXELS = 1400
MAX_PNG_BYTES = 150_000  # A picture with more bytes than this is embedded as a JPEG.
MAX_TEXT_CHARACTERS = 20_000


def natural_order(path: Path) -> list[int | str]:
    """Return a key that sorts files by name, with numbers by their value, so that 2 comes before 10."""
    parts = re.split(r"([0-9]+)", path.name)  # The numbers are at the odd indices.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def latest_galleries(run: Path, subfolder: str, last_step: int) -> str:
    """Return the HTML for the newest pictures in a subfolder of a run, or "" if there are none.

    Pictures are saved in a `step_N` folder for each step. Steps after `last_step` are ignored.
    """
    return "".join(gallery_html(folder, run) for folder in latest_folders(run / subfolder, last_step))


def latest_folders(root: Path, last_step: int) -> list[Path]:
    """Return the picture folders of the latest step, which is the newest `root/step_N` with N <= `last_step`.

    These are the subfolders of `step_N`, preceded by `step_N` itself if it has pictures or has no subfolders.
    """
    step_folders = []
    for folder in root.glob("step_*"):
        step = folder.name.removeprefix("step_")
        if step.isdecimal() and int(step) <= last_step:
            step_folders.append(folder)
    if not step_folders:
        return []
    newest = max(step_folders, key=natural_order)
    subfolders = sorted(path for path in newest.iterdir() if path.is_dir())
    if picture_files(newest) or not subfolders:
        return [newest, *subfolders]
    return subfolders


def picture_files(folder: Path) -> list[Path]:
    """Return the pictures and texts that a run has saved in a folder, sorted by name."""
    return sorted((file for file in folder.iterdir() if file.suffix in (".png", ".txt")), key=natural_order)


def gallery_html(folder: Path, run: Path) -> str:
    """Return the first pictures of a folder as captioned HTML figures, headed by its path in `run`."""
    files = picture_files(folder)
    remark = f": the first {MAX_PICTURES} of {len(files)}" if len(files) > MAX_PICTURES else ""
    figures = "".join(
        f"<figure>{embed_file(file)}<figcaption>{escape(file.stem)}</figcaption></figure>"
        for file in files[:MAX_PICTURES]
    )
    heading = f'<h3 class="quiet">{escape(folder.relative_to(run).as_posix())}{remark}</h3>'
    return heading + (f'<div class="pictures">{figures}</div>' if files else "<p>No sample had an error.</p>")


def embed_file(file: Path) -> str:
    """Return HTML that inlines a picture or a text file, or a note if the file cannot be read.

    A large picture is shrunk, and a long text is truncated.
    """
    try:
        if file.suffix == ".txt":
            text = file.read_text(encoding="utf-8", errors="replace")
            return f"<pre>{escape(text[:MAX_TEXT_CHARACTERS])}</pre>"
        content, image_format = file.read_bytes(), "png"
        with Image.open(io.BytesIO(content)) as picture:
            picture.load()
            if len(content) > MAX_PNG_BYTES:
                picture.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
                buffer = io.BytesIO()
                picture.convert("RGB").save(buffer, "jpeg", quality=85)
                content, image_format = buffer.getvalue(), "jpeg"
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return "<p>This file cannot be read; it may be still being written.</p>"
    encoded = base64.b64encode(content).decode()
    return f'<img alt="{escape(file.stem)}" src="data:image/{image_format};base64,{encoded}">'
