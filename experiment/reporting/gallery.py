"""A run's latest pictures, embedded in the page."""

import base64
import io
import re
from html import escape
from pathlib import Path

from PIL import Image

MOST_PICTURES = 32  # from one folder
LONGEST_SIDE = 1400
LARGEST_PNG = 150_000  # bytes; a larger picture is embedded as JPEG
LONGEST_TEXT = 20_000


def in_order(path: Path) -> list[int | str]:
    """With 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.name))]


def latest_folders(root: Path, last_step: int) -> list[Path]:
    """The innermost folders of the last step, and any above them that hold pictures too."""
    steps = [
        one for one in root.glob("step_*") if one.name[5:].isdecimal() and int(one.name[5:]) <= last_step
    ]
    if not (step := max(steps, key=in_order, default=None)):
        return []
    inner = sorted(one for one in step.iterdir() if one.is_dir())
    if shown_files(step) or not inner:
        return [step, *inner]
    return inner


def shown_files(folder: Path) -> list[Path]:
    return sorted((one for one in folder.iterdir() if one.suffix in (".png", ".txt")), key=in_order)


def gallery(folder: Path, run: Path) -> str:
    files = shown_files(folder)
    part = f": the first {MOST_PICTURES} of {len(files)}" if len(files) > MOST_PICTURES else ""
    figures = "".join(
        f"<figure>{embedded(file)}<figcaption>{escape(file.stem)}</figcaption></figure>"
        for file in files[:MOST_PICTURES]
    )
    heading = f'<h3 class="quiet">{escape(folder.relative_to(run).as_posix())}{part}</h3>'
    return heading + (f'<div class="pictures">{figures}</div>' if files else "<p>No sample had an error.</p>")


def embedded(file: Path) -> str:
    try:
        if file.suffix == ".txt":
            return f"<pre>{escape(file.read_text(encoding='utf-8', errors='replace')[:LONGEST_TEXT])}</pre>"
        content, kind = file.read_bytes(), "png"
        with Image.open(io.BytesIO(content)) as picture:
            picture.load()
            if len(content) > LARGEST_PNG:
                picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
                picture.convert("RGB").save(buffer := io.BytesIO(), "jpeg", quality=85)
                content, kind = buffer.getvalue(), "jpeg"
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return "<p>This file cannot be read; it may be still being written.</p>"
    return (
        f'<img alt="{escape(file.stem)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'
    )
