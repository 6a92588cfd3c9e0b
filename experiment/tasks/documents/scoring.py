"""Scoring result files against truth files, in the ICDAR competition's format."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from concern.errors import InputError, raise_together
from data.detection.formats.regions import LARGEST_FILE, Region, numbered_lines, read_text
from data.detection.formats.rows import Points, Row, holds_polygons, read_rows
from data.files.images import visible_files
from experiment.tasks.documents.transcripts import (
    Scores,
    TextRules,
    Transcript,
    score_end_to_end,
    score_outlines,
)

LARGEST_ARCHIVE = 2**30  # unpacked
SCORE_OR_NOTHING = re.compile(r"(0\.\d{3,}|1\.0{3,})?")
IMAGE_NAME = re.compile(
    r"(?:poly_gt_|gt_|res_)?(.*?)(?:\.(?:jpe?g|png|bmp|tiff?|webp))?\.(?:txt|csv)", re.I | re.S
)


def score_files(
    truth: Path, results: Path, points: Points, encoding: str, rules: TextRules | None = None
) -> Scores:
    """A missing result file means no detections. With `rules`, the texts are compared too."""
    truths, found = files_by_image(truth, encoding), files_by_image(results, encoding)
    if all(Path(name).name.startswith("res_") for name, _ in truths.values()):
        raise InputError(f"{truth} holds results, not truths; name the truths first")
    problems = [f"{found[image][0]} has no truth file" for image in found.keys() - truths.keys()]
    polygons = points is None and holds_polygons(text for _, text in truths.values())
    # Without text, an odd last number is the score.
    result_points = points_before_text([text for _, text in found.values()], points) if rules else "any"
    wanted, given = [], []
    for image, (name, text) in truths.items():
        wanted.append(transcript_of(read_rows(text, name, points, polygons, problems)))
        name, text = found.get(image, ("", ""))
        given.append(transcript_of(read_rows(text, name, result_points, False, problems)))
    raise_together("these files cannot be scored:", sorted(problems))
    if rules:
        refuse_results_without_text([text for one in given for text in one.texts], results)
    scores = score_end_to_end(wanted, given, rules) if rules else score_outlines(wanted, given)
    return {**scores, "images": len(truths), "without_results": len(truths) - len(found)}


def transcript_of(regions: list[Region]) -> Transcript:
    return Transcript([one.polygon for one in regions], [one.text for one in regions])


def points_before_text(files: list[str], truth_points: Points) -> Points:
    """A text such as 12,50 looks like one more point, so results are polygons only if most rows are."""
    rows = [Row(line) for text in files for _, line in numbered_lines(text)]
    if sum(row.long for row in rows) > len(rows) / 2:
        return "any"
    return truth_points if truth_points in (4, "any") else None


def refuse_results_without_text(texts: list[str], results: Path) -> None:
    if texts and all(map(SCORE_OR_NOTHING.fullmatch, texts)):
        raise InputError(
            f"the rows in {results} have no text after their coordinates; "
            "write them with `labrig predict --recognizer`, or leave --end-to-end out"
        )


def files_by_image(place: Path, encoding: str) -> dict[str, tuple[str, str]]:
    files: dict[str, tuple[str, str]] = {}
    for name, text in texts_in(place, encoding):
        image = IMAGE_NAME.sub(r"\1", PurePosixPath(name.replace("\\", "/")).name)
        if image in files:
            raise InputError(f"{files[image][0]} and {name} are both for the image `{image}`; remove one")
        files[image] = name, text
    if not files:
        raise InputError(f"{place} holds no .txt or .csv files of rows, the only format that is scored")
    return files


def texts_in(place: Path, encoding: str) -> Iterator[tuple[str, str]]:
    if place.is_dir():
        files = [file for file in visible_files(place) if IMAGE_NAME.fullmatch(file.name)]
        yield from ((str(file), read_text(file, encoding)) for file in files)
        return
    try:
        with zipfile.ZipFile(place) as archive:
            members = [one for one in archive.infolist() if is_label(PurePosixPath(one.filename).name)]
            sizes = [member.file_size for member in members]  # zipfile never unpacks more than this says
            if sum(sizes) > LARGEST_ARCHIVE or max(sizes, default=0) > LARGEST_FILE:
                limits = f"{LARGEST_ARCHIVE >> 30} GiB, or {LARGEST_FILE >> 20} MiB for a file"
                raise InputError(f"{place} unpacks to more than the limit of {limits}")
            for member in members:
                name = f"{place}/{member.filename}"
                yield name, archive.read(member).decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeError:
        raise InputError(f"{name} is not {encoding.removesuffix('-sig')} text; set --encoding") from None
    except FileNotFoundError:
        raise InputError(f"there is no folder or zip file {place.absolute()}") from None
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise InputError(f"cannot read {place} as a folder or a zip file: {error}") from None


def is_label(name: str) -> bool:
    return bool(IMAGE_NAME.fullmatch(name)) and not name.startswith(".")
