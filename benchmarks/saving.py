"""Training time lost to a checkpoint of the ResNet-18 detector, over a plain torch.save of the same state.

The time lost is that of a few steps with a checkpoint, less that of as many without. So it has whatever the
writing takes from the steps that it overlaps.
"""

import time
from pathlib import Path

import torch

import labrig
from benchmarks.detector import train_detector
from benchmarks.harness import on_one_core, report, scratch_project, timed

STRETCH, ROUNDS = 3, 21  # steps, which outlast a write
ROUND = 2 * STRETCH + 1


class Stretches:
    """A round is a stretch that starts with labrig's checkpoint, one without, and a plain save and a step."""

    rounds: list[dict[str, float]]

    def before_train(self, trainer: labrig.Trainer) -> None:
        Stretches.rounds = [{}]

    def after_step(self, trainer: labrig.Trainer) -> None:
        place, now = trainer.step % ROUND, time.perf_counter()
        if place == 0:
            self.rounds.append({"start": now})
        elif place == STRETCH:
            self.rounds[-1]["middle"] = now
        elif place == 2 * STRETCH:
            state = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizers[""].state_dict()}
            self.rounds[-1] |= {"end": now, "plain": timed(lambda: torch.save(state, "plain"))()}
            Path("plain").unlink()

    def before_step(self, trainer: labrig.Trainer) -> None:
        if trainer.step % ROUND in (0, STRETCH):
            self.rounds[-1]["fetched" if trainer.step % ROUND else "resumed"] = time.perf_counter()


def measure(where: str) -> None:
    saver = f"train.model_saver={{save_interval: {ROUND}, keep_last: 1}}"
    train_detector(f"train.steps={ROUND * (ROUNDS + 2)}", saver, "hooks=[__main__.Stretches]", "threads=1")
    rounds = Stretches.rounds[2:-1]
    pauses = [
        (one["resumed"] - one["start"] - (one["fetched"] - one["middle"]), one["plain"]) for one in rounds
    ]
    report(f"the pause, {where}", pauses)
    lost = [(2 * one["middle"] - one["start"] - one["end"], one["plain"]) for one in rounds]
    report(f"the time lost, {where}", lost)


if __name__ == "__main__":
    with scratch_project():
        measure("with a core to spare")
        on_one_core()
        measure("on one core")
