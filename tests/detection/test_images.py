"""Image files as a viewer shows them, and which way up their labels are."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from concern.errors import InputError
from concern.imaging.in_memory import from_array, from_pillow
from data.detection.dataset import ImageDataset
from data.files.images import read_header, read_image
from tests.data.support import warnings

INK = np.zeros((16, 40), bool)
INK[:8, :16] = True  # in one corner, so that each of the eight turns gives another picture
UPRIGHT = {
    1: INK,
    2: INK[:, ::-1],
    3: INK[::-1, ::-1],
    4: INK[::-1],
    5: INK.T,
    6: np.rot90(INK, -1),
    7: INK.T[::-1, ::-1],
    8: np.rot90(INK),
}


def painted(ink, ground, dtype=np.uint8):
    return np.array([ground, ink], dtype)[INK.astype(int)]


def tagged(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    return exif


def with_palette():
    image = Image.fromarray(painted(1, 0))
    image.putpalette([0, 0, 0, 40, 40, 40])
    image.info["transparency"] = 0
    return image


# Each shows as grey 40 on white.
KINDS = {
    "grey": (Image.fromarray(painted(40, 255)), "png tiff webp jpeg bmp"),
    "alpha": (Image.fromarray(painted([40, 40, 40, 255], [0, 0, 0, 0])), "png tiff webp"),
    "grey and half alpha": (Image.fromarray(painted([0, 215], [9, 0])), "png tiff"),
    "palette": (with_palette(), "png"),
    "deep grey": (Image.fromarray(painted(40 * 257, 65535, np.uint16)), "png tiff"),
    "float": (Image.fromarray(painted(40 / 255, 1, np.float32)), "tiff"),
    "cmyk": (Image.fromarray(painted(40, 255)).convert("CMYK"), "tiff"),
}


@pytest.mark.parametrize(
    ("kind", "encoding"), [(kind, one) for kind, (_, formats) in KINDS.items() for one in formats.split()]
)
def test_each_kind_of_file_reads_as_it_is_shown(tmp_path, kind, encoding):
    file = tmp_path / "named.jpg"
    for tag in [1] if encoding == "bmp" else UPRIGHT:
        KINDS[kind][0].save(file, encoding, exif=tagged(tag), lossless=True)
        for way, ink in (("stored", INK), ("upright", UPRIGHT[tag])):
            expected = np.where(ink, 40, 255)[..., None].repeat(3, axis=2)
            np.testing.assert_allclose(read_image(file, way), expected, atol=1, err_msg=f"{tag} {way}")
            assert read_header(file).size(way) == ink.shape[::-1]


def png(samples, depth, before=(), after=()):
    """Pillow writes neither 2-bit grey nor 16-bit colour."""
    bits = np.unpackbits(samples.astype(">u2").view(np.uint8).reshape(len(samples), -1, 2), axis=2)
    rows = np.packbits(bits[..., -depth:].reshape(len(samples), -1), axis=1)
    header = struct.pack(">IIBBBBB", *INK.shape[::-1], depth, 2 if samples.ndim == 3 else 0, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [b"IHDR" + header, *before, b"IDAT" + pixels, *after, b"IEND"]
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("depth", "clear"),
    [(1, 1), (2, 1), (4, 3), (8, 3), (16, 3), (16, 900), (8, [1, 2, 3]), (16, [1, 2, 3])],
)
def test_a_pngs_one_transparent_colour_is_white_at_any_depth(tmp_path, depth, clear):
    samples = painted(np.zeros_like(clear), clear, np.uint16)
    (tmp_path / "a.png").write_bytes(png(samples, depth, [b"tRNS" + np.array(clear, ">u2").tobytes()]))
    assert (read_image(tmp_path / "a.png") == painted([0] * 3, [255] * 3)).all()


def test_a_tag_after_a_pngs_pixels_counts_and_a_damaged_one_does_not(tmp_path):
    file = tmp_path / "a.png"
    for block, ink in ((tagged(6).tobytes()[6:], UPRIGHT[6]), (b"junk", INK)):
        file.write_bytes(png(painted(0, 255), 8, after=[b"eXIf" + block]))
        assert np.array_equal(read_image(file, "upright")[..., 0] == 0, ink)
        assert read_header(file).size("upright") == ink.shape[::-1]


def test_colours_come_as_bgr_and_damaged_pixels_name_their_file(tmp_path):
    file = tmp_path / "a.png"
    Image.new("RGBA", (40, 40), (10, 20, 30, 255)).save(file)
    assert read_image(file)[0, 0].tolist() == [30, 20, 10]
    file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(InputError, match=r"a\.png is damaged"):
        read_image(file)


# The photos are stored 200 wide and 100 high, and shown 100 wide and 200 high.
CORNERS = {"stored": (190, 40), "upright": (40, 190), "either": (40, 40)}


def ways_read(folder, form, fits, size=None, suffix="jpg", **options):
    records = []
    for number, (x, y) in enumerate(map(CORNERS.get, fits)):
        name, points = f"{number}.{suffix}", [[5, 5], [x, 5], [x, y], [5, y]]
        Image.new("RGB", (200, 100)).save(folder / name, exif=tagged(6))
        width, height = size or (None, None)
        if form == "paddle":
            records.append(f"{name}\t" + json.dumps([{"transcription": "a", "points": points}]))
        elif form == "lines":
            record = {"file_name": name, "width": width, "height": height}
            records.append(json.dumps(record | {"annotations": [{"polygon": points}]}))
        elif form == "labelme":
            record = {"imageWidth": width, "imageHeight": height, "shapes": [{"points": points}]}
            (folder / f"{number}.json").write_text(json.dumps(record))
        else:
            (folder / f"{number}.txt").write_text(",".join(map(str, np.ravel(points))) + ",a")
    if records:
        options["annotations"] = folder / "Label.txt"
        options["annotations"].write_text("\n".join(records))
    dataset = ImageDataset(image_dir=folder, **options)
    return ["upright" if len(dataset.image(index)) == 200 else "stored" for index in range(len(dataset))]


@pytest.mark.parametrize("form", ["paddle", "lines", "labelme", "rows"])
def test_labels_that_fit_one_way_up_settle_it(tmp_path, caplog, form):
    assert ways_read(tmp_path, form, ["stored", "upright"]) == ["stored", "upright"]
    assert not warnings(caplog)
    assert ways_read(tmp_path, form, ["stored", "upright"], orientation="stored") == ["stored"] * 2


@pytest.mark.parametrize("form", ["lines", "labelme"])
@pytest.mark.parametrize(("size", "way"), [((200, 100), "stored"), ((100, 200), "upright")])
def test_a_stated_size_settles_it(tmp_path, caplog, form, size, way):
    assert ways_read(tmp_path, form, ["either"], size) == [way]
    assert not warnings(caplog)


@pytest.mark.parametrize(("form", "suffix"), [("paddle", "jpg"), ("rows", "tif"), ("labelme", "jpg")])
def test_in_doubt_each_format_follows_its_tools(tmp_path, form, suffix):
    assert ways_read(tmp_path, form, ["either"], suffix=suffix) == ["upright"]


@pytest.mark.parametrize("form", ["lines", "rows"])
def test_a_photo_that_nothing_settles_needs_an_orientation(tmp_path, form):
    with pytest.raises(InputError, match=r"0\.jpg\. Set `orientation`"):
        ways_read(tmp_path, form, ["either"])
    assert ways_read(tmp_path, form, ["either"], orientation="upright") == ["upright"]
    assert ways_read(tmp_path, form, ["either", "upright"]) == ["upright"] * 2


def test_a_photo_in_doubt_follows_the_others(tmp_path):
    assert ways_read(tmp_path, "paddle", ["either", "stored"]) == ["stored", "stored"]


def test_an_orientation_against_the_stated_size_is_refused(tmp_path):
    with pytest.raises(InputError, match="is 200 × 100, but labelled at 100 × 200"):
        ways_read(tmp_path, "lines", ["either"], (100, 200), orientation="stored")


def test_the_benchmarks_rotated_photos_are_read_as_stored(shared, caplog):
    curved = shared / "data/total_text"
    td500 = ImageDataset(image_dir=shared / "data/formats/td500")
    for dataset in (td500, ImageDataset(curved, curved / "test_list.txt")):
        turned = [
            index
            for index in range(len(dataset))
            if read_header(Path(dataset.labels.images[index])).is_turned
        ]
        assert [dataset.orientations[index] for index in turned] == ["stored"]
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("ink", "ground", "shown"),
    [
        ([255, 255], [255, 0], (255, 0)),  # White lettering shows only on black.
        ([245, 255], [0, 0], (245, 0)),
        ([200, 255], [0, 0], (200, 255)),
        ([0, 10], [0, 0], (245, 255)),  # A faint watermark would vanish on black.
        ([255, 255], [255, 255], (255, 255)),
        ([255, 0], [0, 0], (255, 255)),
    ],
)
def test_the_background_is_black_only_if_the_picture_needs_it(tmp_path, ink, ground, shown):
    grey = painted(ink, ground)
    image = Image.fromarray(grey).convert("RGBA")
    image.save(tmp_path / "a.png")
    for pixels in (
        read_image(tmp_path / "a.png"),
        from_pillow(image, upright=True),
        from_array(grey, "bgr"),
        from_array(np.asarray(image), "rgb"),
    ):
        assert np.array_equal(pixels, painted(*shown)[..., None].repeat(3, axis=2))
