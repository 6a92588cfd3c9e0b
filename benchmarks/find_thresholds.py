"""The time in which `labrig find thresholds` recovers a detector's score from poor thresholds.

`python -m benchmarks.find_thresholds RUN` takes a trained run, such as one of `receipts`.
"""

import json
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import LABRIG

POOR_SETTINGS = ["--thresh", "0.1", "--box-thresh", "0.85", "structure.representer.grow_ratio=1.5"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        command = [LABRIG, "find", "thresholds", *sys.argv[1:], *POOR_SETTINGS, "-o", f"{folder}/choice.yaml"]
        start = time.perf_counter()
        choice = json.loads(subprocess.check_output([*command, "--json"]))
    before, after = (outcome["scores"]["fmeasure"] for outcome in (choice["before"], choice))
    print(f"F-measure from {before:.4f} to {after:.4f} in {time.perf_counter() - start:.0f} s  target 60 s")
