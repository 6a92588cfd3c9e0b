"""Makes the files in layout_2/ with commit 3bf8ae8, and notes what that release did with them.

    mkdir /tmp/release && git archive 3bf8ae8 | tar -x -C /tmp/release
    python tests/stored/make_layout_2.py /tmp/release

Each run, the search and the sweep are stored as they were when they were stopped. The release then goes on
with them, and expected.json gets their rows and weights at the end.

As with make_format_1.py, never make them again with later code.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import make_format_1 as first
import torch

STORED = first.STORED.with_name("layout_2")
STOP_STEP = "7"
RATE = "train.scheduler.optimizer_args.lr"
# For each name: its command, and the text in the path of the one run that is stopped.
COMMANDS = {
    "intricate": ("train intricate.yaml", ""),
    "in_worker": ("train in_worker.yaml", ""),
    "split_by_worker": ("train split_by_worker.yaml", ""),
    "split_by_rank": ("train split_by_rank.yaml --nproc 2", ""),
    "several_loaders": ("train several_loaders.yaml", ""),
    "search": (f"search base.yaml {RATE}=log(0.01,0.3) --trials 2 --name search", "trial_1"),
    "sweep": (f"sweep base.yaml {RATE}=0.05,0.2 --name sweep", "lr=0.2"),
}
# run.json records the kernel's release, which would tell of this machine. A search
# starts further processes, so it is replaced in the module that Python imports as each of them starts.
SITE_CUSTOMIZE = """
import platform

platform.release = lambda: "6"
"""


def run_labrig(words, **variables):
    """Run a command of the release. It may end with the status of a stop only if a stop was asked for."""
    line = [sys.executable, "run.py", *words]
    process = subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)
    assert process.returncode == 0 or (variables and process.returncode > 128), process.stderr


def outcome_of(run):
    final = torch.load(run / "model/final", weights_only=True)
    return {
        "rows": [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()],
        "weights": {key: tensor.flatten().tolist() for key, tensor in final["model"].items()},
    }


def make(name):
    """Store the stopped runs of one command, and return what each came to when the release went on."""
    command, stopped_run = COMMANDS[name]
    words = command.split()
    run_labrig(words, STOP_AT=STOP_STEP, STOP_IN=stopped_run)
    for home in Path("workspace").glob(f"{name}*"):
        shutil.copytree(home, STORED / home, ignore=first.LEFT_OUT)
    run_labrig([*words, "--resume", "auto"] if words[0] == "train" else words)
    runs = sorted(Path("workspace").glob(f"{name}*/**/version_0"))
    return {"words": words, "runs": {run.as_posix(): outcome_of(run) for run in runs}}


def main(release):
    link = first.PROJECT / "release"  # A trial's run.json records the path of labrig's __main__.py.
    os.environ.update(PYTHONPATH=f"{link}{os.pathsep}{first.PROJECT}", OMP_NUM_THREADS="1")
    first.PROJECT.mkdir()
    try:
        link.symlink_to(release)
        shutil.rmtree(STORED / "workspace", ignore_errors=True)
        for file in [STORED / "parts.py", *STORED.glob("*.yaml")]:
            shutil.copy(file, first.PROJECT)
        with chdir(first.PROJECT):
            Path("run.py").write_text(first.LAUNCHER)
            Path("sitecustomize.py").write_text(SITE_CUSTOMIZE)
            first.store(STORED / "expected.json", {name: make(name) for name in COMMANDS})
    finally:
        shutil.rmtree(first.PROJECT)
    first.require_no_paths(STORED, release)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
