"""From an image file's bytes to the 8-bit BGR pixels that a viewer shows."""

import io
import struct
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLEFORMAT

from concern.imaging.tiff import page_frames

ORIENTATION = 274  # the tag's number, in EXIF as in TIFF
WHITE_IS_ZERO, SIGNED, SEPARATE_PLANES = 0, 2, 2  # values of TIFF's other tags
PNG_DEPTH = 24  # the place in the file of the bits per sample

# For each value of the orientation tag, the way from the stored pixels to the upright ones.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
OPPOSITE_TAGS = {6: 8, 8: 6}  # each other turn undoes itself


def decode(encoded: bytes, upright: bool) -> np.ndarray | None:
    with Image.open(io.BytesIO(encoded)) as image:
        # OpenCV is quicker, but it drops transparency, and turns some formats whatever it is told.
        if image.format not in ("PNG", "TIFF", "WEBP") and not image.has_transparency_data:
            flags = cv2.IMREAD_COLOR if upright else cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
            return cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
        if image.format == "TIFF":
            image.seek(next(page_frames(image)))  # a thumbnail may come first
        return decode_frame(image, encoded, upright)


def decode_frame(image: Image.Image, encoded: Any, upright: bool) -> np.ndarray:
    """The frame that `image` is at. `encoded` holds the whole file's bytes, or maps them."""
    if image.format == "TIFF":  # Pillow turns it on loading, and then forgets the tag
        tag = 1 if upright else orientation_tag(image)
        tag = OPPOSITE_TAGS.get(tag, tag)
    else:
        image.load()  # a PNG's tag may follow its pixels
        tag = orientation_tag(image) if upright else 1
    shown = on_white(image, encoded)
    return cv2.cvtColor(np.asarray(shown.transpose(TURNS[tag]) if tag in TURNS else shown), cv2.COLOR_RGB2BGR)


def orientation_tag(image: Image.Image) -> int:
    """1 where there is none. A damaged EXIF block is passed over, as viewers pass over it."""
    if image.format == "TIFF":
        return image.getexif().get(ORIENTATION, 1)
    exif = Image.Exif()  # `getexif` would add XMP's tag, which viewers ignore
    with suppress(SyntaxError, ValueError, struct.error):
        exif.load(image.info.get("exif", b""))
    return exif.get(ORIENTATION, 1)


def on_white(image: Image.Image, encoded: bytes) -> Image.Image:
    colours = in_8_bits(image, encoded)
    if not image.has_transparency_data:
        return colours if colours.mode == "RGB" else colours.convert("RGB")
    layer = colours.convert("RGBA")
    if image.format == "PNG" and image.mode != "P" and "transparency" in image.info:
        layer.putalpha(Image.fromarray(differs_from(image.info["transparency"], encoded)))
    page = Image.new("RGB", layer.size, "white")
    page.paste(layer, mask=layer)
    return page


def in_8_bits(image: Image.Image, encoded: bytes) -> Image.Image:
    """Pillow narrows deep colour itself, unless it lies in separate planes, but clips deep grey to white."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(PLANAR_CONFIGURATION) == SEPARATE_PLANES and tags.get(BITSPERSAMPLE) == (16, 16, 16):
        this_frame = (image.tell(), image.tell() + 1)
        _, frames = cv2.imdecodemulti(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR, range=this_frame)
        if not frames:
            raise ValueError("the planes cannot be decoded")
        return Image.fromarray(frames[0][..., ::-1])  # upright, as Pillow's are
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        grey = (np.nan_to_num(values) * (1 if (values > 1.5).any() else 255)).round()
    elif tags.get(SAMPLEFORMAT, (1,))[0] == SIGNED:
        grey = values >> (tags[BITSPERSAMPLE][0] - 9)
    else:
        grey = values.astype(np.uint32) >> (tags.get(BITSPERSAMPLE, (16,))[0] - 8)
    grey = grey.clip(0, 255).astype(np.uint8)
    return Image.fromarray(255 - grey if tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO else grey)


def differs_from(colour: Any, png: bytes) -> np.ndarray:
    """Where a PNG is not its one transparent colour. Pillow compares rightly only at 8 bits a sample."""
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    samples, colour = cv2.imdecode(np.frombuffer(png, np.uint8), flags), np.atleast_1d(colour)[::-1]
    if png[PNG_DEPTH] < 8:  # the samples were widened to 8 bits
        colour = np.minimum(colour * (255 // (2 ** png[PNG_DEPTH] - 1)), 255)
    return np.any(samples != colour, axis=2)
