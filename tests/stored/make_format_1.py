"""Makes the files in format_1/ with release 0.1.0, commit aa36875, and notes what that release did with them.

    mkdir /tmp/release && git archive aa36875 | tar -x -C /tmp/release
    python tests/stored/make_format_1.py /tmp/release

It reads format_1/parts.py and the experiment files beside it, and replaces the rest of that folder. It works
in /tmp/project, which must not exist, since runs record their paths.

The files stand for what users have on their disks. If tests/test_releases.py fails, mend labrig; never make
them again with later code. A new format gets a folder and a script of its own.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from dataclasses import fields
from pathlib import Path

import cv2
import torch

STORED = Path(__file__).resolve().with_name("format_1")
PROJECT = Path("/tmp/project")
STOPS = {"stopped": 18, "two_processes": 13, "stream": 7, "two_optimizers": 7}
GOING_ON = {"finished": ["--epochs", "3"], "two_processes": ["--nproc", "2"]}
MODELS = ["checkpoint", "model.onnx", "model.safetensors"]
LEFT_OUT = shutil.ignore_patterns("summaries", "report.html", "code", ".lock")
# run.json records the script's path and the kernel's release, which would tell of this machine.
LAUNCHER = """
import platform
from labrig.cli import main

platform.release = lambda: "6"
main()
"""


def labrig(*words, stop_at=None):
    environment = os.environ | {"STOP_AT": str(stop_at)}
    done = subprocess.run([sys.executable, "run.py", *words], capture_output=True, text=True, env=environment)
    assert done.returncode == (128 + signal.SIGUSR1 if stop_at else 0), done.stdout + done.stderr
    return done.stdout


def store(file, value):
    """Write the value as JSON, in which each innermost list or mapping takes one line."""
    text = re.sub(
        r"[\[{][^\[\]{}]*[\]}]", lambda inner: json.dumps(json.loads(inner[0])), json.dumps(value, indent=1)
    )
    file.write_text(text + "\n")


def make_run(name):
    run, words = Path("workspace", name, "version_0"), GOING_ON.get(name, [])
    labrig("train", f"{name}.yaml", *(words if name in STOPS else []), stop_at=STOPS.get(name))
    shutil.copytree(run, STORED / run, ignore=LEFT_OUT)
    newest = next(run.glob("model/model_*"), run / "model/final")
    scores = json.loads(labrig("eval", run, "--resume", newest, "--json"))
    labrig("train", run, "--resume", "auto", *words)
    final = torch.load(run / "model/final", weights_only=True)
    return {
        "checkpoint": newest.name,
        "eval": scores,
        "words": words,
        "rows": [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()],
        "best_step": torch.load(run / "model/best", weights_only=True)["progress"]["step"],
        "weights": {key: one.flatten().tolist() for key, one in final["model"].items()},
    }


def make_detector():
    from data.detection.rendered import RenderedWords

    labrig("train", "detector.yaml")
    # One more step with an optimizer that has no state, which would be most of the file.
    shutil.copy("workspace/detector/version_0/model/final", "trained")
    labrig(
        "train", "detector.yaml", "--weights", "trained", "--optimizer", "SGD", "--lr", "0", "--steps", "1"
    )
    folder = Path("detector")
    folder.mkdir()
    shutil.copy("workspace/detector/version_1/model/final", folder / "checkpoint")
    cv2.imwrite(str(folder / "page.png"), RenderedWords(1, (192, 128), seed=2)[0]["image"])
    for model in MODELS[1:]:
        labrig("export", folder / "checkpoint", "-o", folder / model)
    shutil.copytree(folder, STORED / folder)
    regions = {}
    for model in MODELS:
        labrig("predict", folder / model, folder / "page.png", "--result-dir", model)
        lines = Path(model, "res_page.txt").read_text().splitlines()
        regions[model] = [json.loads(f"[{line}]") for line in lines]
        assert regions[model], "the detector found nothing"
    return regions


def flags_of(command):
    """Each spelling, hidden ones too, with a value if it takes one."""
    from labrig.cli import parser_for

    return [
        name if action.nargs == 0 else f"{name} {next(iter(action.choices or [1]))}"
        for action in parser_for(command, "labrig")._actions
        for name in action.option_strings
        if action.dest != "help"
    ]


def public_names():
    """Return the names that the release's manual, `--help` or `labrig list` gave, and those of DB."""
    from experiment.recipe import new_registry

    import labrig
    from concern.config.signature import signature_of
    from labrig.cli import COMMANDS

    registry, components = new_registry(), {}
    for name, builtin in registry.builtins.items():
        arguments = signature_of(registry.find_plain(name)).parameters
        components.setdefault(builtin.role, {})[name] = list(arguments)
    return {
        "labrig": [name for name in labrig.__all__ if name not in ("LoadedExperiment", "__version__")],
        "LoadedExperiment": [name for name in vars(labrig.LoadedExperiment) if name[0] != "_"],
        "Result": [*(field.name for field in fields(labrig.Result)), "history"],
        "Trainer": re.findall(r"`(\w+)`", labrig.Trainer.__doc__.replace("`state_dict`", "")),
        "AverageMeter": ["update", "val", "avg", "sum", "count"],
        "db_classes": [
            "concern.AverageMeter",
            "concern.config.Configurable",
            "concern.config.State",
            "data.processes.data_process.DataProcess",
        ],
        "db_packages": [
            "experiment",
            "data",
            "data.processes",
            "structure.model",
            "training.checkpoint",
            "training.learning_rate",
            "training.model_saver",
            "training.optimizer_scheduler",
            "decoders.seg_detector_loss",
        ],
        "flags": {command: flags_of(command) for command in COMMANDS},
        "components": components,
    }


def require_no_paths(folder, release):
    """Fail if a stored file names a folder of the machine that made it."""
    for file in filter(Path.is_file, folder.rglob("*")):
        for place in (release, folder, Path(sys.prefix)):
            assert bytes(place) not in file.read_bytes(), f"{file} names {place}"


def main(release):
    sys.path.insert(0, str(release))
    os.environ.update(PYTHONPATH=str(release), OMP_NUM_THREADS="1")
    PROJECT.mkdir()
    try:
        for made in ("workspace", "detector"):
            shutil.rmtree(STORED / made, ignore_errors=True)
        for file in [STORED / "parts.py", *STORED.glob("*.yaml")]:
            shutil.copy(file, PROJECT)
        with chdir(PROJECT):
            Path("run.py").write_text(LAUNCHER)
            store(STORED / "names.json", public_names())
            store(STORED / "regions.json", make_detector())
            store(STORED / "runs.json", {name: make_run(name) for name in ["finished", *STOPS]})
    finally:
        shutil.rmtree(PROJECT)
    require_no_paths(STORED, release)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
