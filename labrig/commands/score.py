import json
from argparse import Namespace
from pathlib import Path

from concern.errors import InputError
from concern.tables import figure, table
from data.detection.formats.rows import Points
from data.encodings import python_encoding
from experiment.detection.scoring import score_files


def run(arguments: Namespace) -> int:
    points: Points = int(arguments.points) if str(arguments.points).isdecimal() else arguments.points
    if points not in (None, "any") and not (isinstance(points, int) and points >= 3):
        raise InputError(f"--points takes `any` or a number from 3, not `{points}`")
    try:
        encoding = python_encoding(arguments.encoding)
    except ValueError as error:
        raise InputError(f"--encoding {arguments.encoding}: {error}") from None
    scores = score_files(
        Path(arguments.truth).expanduser(), Path(arguments.results).expanduser(), points, encoding
    )
    rows = [
        [name.replace("_", " "), figure(one) if isinstance(one, float) else str(one)]
        for name, one in scores.items()
    ]
    print(json.dumps(scores) if arguments.json else table(rows))
    return 0
