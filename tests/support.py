import copy
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import labrig
from concern.config.mistakes import ConfigError
from tests.forked import run_script

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
FIXTURES = ROOT / "tests" / "fixtures"
LABRIG = str(Path(sys.executable).with_name("labrig"))
RUN = Path("workspace/points/version_0")
AUTO = "train.checkpoint.resume=auto"
EVERY_STEP = "logger.log_interval=1"
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
# A variant of points.yaml with much that a resume could get wrong.
HARD = """
    define: [{name: points, class: NoisyPoints, size: 60}]
    structure: {builder: {model: {dropout: 0.3, norm: true}}}
    train: {accumulate: 3, ema: 0.9, epochs: 4, scheduler: {learning_rate: CosineLearningRate}}
    validation: {interval: 5}
    logger: {log_interval: 4, writers: [MemoryWriter]}
    hooks: [Interrupt]
"""


def command(*words, status=0, program=(LABRIG,), env=None, **options):
    environment = os.environ | (env or {})
    line = [*program, *map(str, words)]
    if (line[0] == LABRIG and not (env or options)) or line[0].endswith(".py"):
        done = run_script(line, environment, timeout=120)
    else:
        done = subprocess.run(line, capture_output=True, text=True, timeout=120, env=environment, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def add_parts(code):
    """More of the user's classes, for the test at hand."""
    with Path("parts.py").open("a") as file:
        file.write("\n\n" + textwrap.dedent(code))


def variant(text, name="variant.yaml"):
    return write(name, "import: [points.yaml]\n" + textwrap.dedent(text).lstrip("\n"))


def train(*overrides, file="points.yaml"):
    return labrig.load(file, overrides).train()


def mistakes(file, *overrides):
    with pytest.raises(ConfigError) as caught:
        labrig.load(file, overrides)
    return caught.value.mistakes


def only_mistake(file, *overrides):
    found = mistakes(file, *overrides)
    assert len(found) == 1, "\n".join(map(str, found))
    return str(found[0])


def checkpoint(path):
    return torch.load(path, weights_only=True)


def weights(run):
    return checkpoint(Path(run) / "model" / "final")["model"]


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def rows(run, split=None):
    every = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [row for row in every if split in (None, row["split"])]


def saved(run):
    return sorted(path.name for path in (Path(run) / "model").iterdir())


def resumed_at(run):
    """The steps that a run went on from. One that started afresh would end the same, so tests must ask."""
    return [start["step"] for start in json.loads((Path(run) / "run.json").read_text()).get("resumed", [])]


def assert_same_run(one, other):
    assert same(weights(one), weights(other))
    assert rows(one) == rows(other)


def column(result, key, split="train"):
    return [row[key] for row in result.history if row["split"] == split]


def log(run=RUN):
    return (run / "output.log").read_text()


class Start:
    """A hook that keeps the model and the training data as they were at the start, for a plain loop."""

    def before_train(self, trainer):
        self.model = copy.deepcopy(trainer.model)
        loader = trainer.settings.data_loader
        self.batches = list(torch.utils.data.DataLoader(loader.dataset, loader.batch_size))


def straight_and_resumed(stopped_at, file, stop=5):
    """A straight run and its Start, once a run that is stopped and resumed has been found to be the same."""
    start = Start()
    straight = labrig.load(file, {"hooks": [start], "name": "straight"}).train()
    stopped_at(stop, file=file)
    resumed = train(AUTO, file=file)
    assert resumed_at(resumed.folder) == [stop]
    assert_same_run(straight.folder, resumed.folder)
    return straight, start
