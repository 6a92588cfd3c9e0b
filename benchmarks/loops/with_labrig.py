from pathlib import Path

import labrig

FILE = Path(__file__).with_name("experiment.yaml")


def train(steps: int) -> None:
    labrig.load(FILE, {"train.steps": steps}).train()
