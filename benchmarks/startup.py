"""Time how soon labrig answers: with help, with a check, and by refusing a file past each limit."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import LABRIG, compare, scratch_project, seconds
from tests.config.test_mistakes import PAST_LIMITS

if __name__ == "__main__":
    with scratch_project():
        import_torch = partial(seconds, sys.executable, "-c", "import torch")
        compare("train --help over import torch", partial(seconds, LABRIG, "train", "--help"), import_torch)
        compare(
            "check receipts over import torch", partial(seconds, LABRIG, "check", "receipts"), import_torch
        )
        check_sound_file = partial(seconds, LABRIG, "check", "points.yaml")
        for kind, (text, _) in PAST_LIMITS.items():
            Path("past.yaml").write_text(f"import: [points.yaml]\n{text}")
            refuse = partial(seconds, LABRIG, "check", "past.yaml", status=2)
            compare(f"refusing {kind} over checking a sound file", refuse, check_sound_file, repeats=3)
