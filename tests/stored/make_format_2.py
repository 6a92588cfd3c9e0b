"""Makes the files in format_2/: a sharded run that was stopped, and what it came to when it was resumed.

    python tests/stored/make_format_2.py CHECKOUT

As with make_format_1.py, never make them again with later code.
"""

import os
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import make_format_1 as first

STORED = first.STORED.with_name("format_2")
RUN = Path("workspace/sharded/version_0")
EXPERIMENT = "import: [two_processes.yaml]\ntrain: {sharding: {modules: [body]}}\n"


def main(release):
    os.environ.update(PYTHONPATH=str(release), OMP_NUM_THREADS="1")
    first.PROJECT.mkdir()
    try:
        for name in ("parts.py", "finished.yaml", "two_processes.yaml"):
            shutil.copy(first.STORED / name, first.PROJECT)
        with chdir(first.PROJECT):
            Path("run.py").write_text(first.LAUNCHER)
            Path("sharded.yaml").write_text(EXPERIMENT)
            first.labrig("train", "sharded.yaml", "--nproc", "2", stop_at=13)
            shutil.copytree(RUN, STORED / RUN, ignore=first.LEFT_OUT)
            first.labrig("train", RUN, "--resume", "auto", "--nproc", "2")
            shutil.copy(RUN / "metrics.jsonl", STORED / "resumed_metrics.jsonl")
    finally:
        shutil.rmtree(first.PROJECT)
    first.require_no_paths(STORED, release)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
