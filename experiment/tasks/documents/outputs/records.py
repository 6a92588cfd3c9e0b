"""labrig's own results for a page: rows, or JSON."""

import json
from typing import Any

from data.detection.formats.rows import Row
from experiment.tasks.detection.detector import Region
from experiment.tasks.documents.outputs.characters import printable
from experiment.tasks.documents.outputs.writer import PageResult
from experiment.tasks.documents.turning import rotation_of
from structure.detection.representer import result_rows


def as_rows(regions: list[Region], has_text: bool) -> str:
    """The text takes the score's place, as in the ICDAR competition's end-to-end results."""
    if has_text:
        return "".join(f"{row_with_text(one)}\n" for one in regions)
    return result_rows([one.points for one in regions], [one.score for one in regions])


def row_with_text(region: Region) -> str:
    """The text is bare, as in label files, unless it would then be misread, as 12,50 is for a point."""
    coordinates, text = ",".join(map(str, region.points.ravel().tolist())), printable(region.text)
    bare, points = Row(f"{coordinates},{text}"), len(region.points)
    if "," in text and (bare.numbers // 2 != points or bare.region(points).text != text):
        text = '"' + text.replace('"', '""') + '"'
    return f"{coordinates},{text}"


def as_json(result: PageResult, has_text: bool) -> str:
    page, (width, height) = result.page, result.size
    place = {key: value for key, value in (("page", page.number), ("dpi", page.dpi)) if value}
    record: dict[str, Any] = {"image": str(page.path), **place, "width": width, "height": height}
    if has_text:
        record["rotation"] = rotation_of(result.regions)
    record["regions"] = [region_record(one) for one in result.regions]
    return json.dumps(record, ensure_ascii=not has_text) + "\n"


def region_record(region: Region) -> dict[str, Any]:
    record = {"points": region.points.tolist(), "score": round(region.score, 4)}
    if region.text is not None:
        record["text"] = region.text
    if region.text_score is not None:
        record["text_score"] = round(region.text_score, 4)
    return record
