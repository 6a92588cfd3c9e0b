"""The benchmark's training, with labrig."""

from pathlib import Path

import labrig

FILE = Path(__file__).with_name("experiment.yaml")


def train(steps: int) -> None:
    """Train a new perceptron for this many steps with labrig."""
    labrig.load(FILE, {"train.steps": steps}).train()
