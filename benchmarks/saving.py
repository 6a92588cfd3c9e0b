"""Measure the training time lost to a checkpoint of the ResNet-18 detector, against a plain torch.save.

The time lost is that of a few steps with a checkpoint, less that of as many steps without one. So it includes
whatever the writing takes from the steps that it overlaps.
"""

import time
from pathlib import Path

import torch

import labrig
from benchmarks.detector import train_detector
from benchmarks.harness import on_one_core, report, scratch_project, timed

ROUNDS = 21
STRETCH = 3  # This many steps take longer than the writing of a checkpoint.
ROUND = 2 * STRETCH + 1


class Stretches:
    """A hook that records the clock at fixed places in each round of steps.

    A round has three parts: a stretch of steps that starts with labrig's checkpoint, a stretch without a
    checkpoint, and a plain torch.save followed by one step.
    """

    rounds: list[dict[str, float]]

    def before_train(self, trainer: labrig.Trainer) -> None:
        """Start a new list of rounds on the class, where the benchmark reads it after the run."""
        Stretches.rounds = [{}]

    def after_step(self, trainer: labrig.Trainer) -> None:
        """Record when a stretch starts or ends. After the second stretch, also time a plain torch.save."""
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
        """Record when the first step of a stretch begins, which is after any pause for a checkpoint."""
        if trainer.step % ROUND == 0:
            self.rounds[-1]["resumed"] = time.perf_counter()
        elif trainer.step % ROUND == STRETCH:
            self.rounds[-1]["fetched"] = time.perf_counter()


def measure(situation: str) -> None:
    """Train the detector, and print the pause and the time lost for a checkpoint, against a plain save."""
    saver = f"train.model_saver={{save_interval: {ROUND}, keep_last: 1}}"
    train_detector(f"train.steps={ROUND * (ROUNDS + 2)}", saver, "hooks=[__main__.Stretches]", "threads=1")
    pauses, losses = [], []
    for times in Stretches.rounds[2:-1]:
        gap_with_save, gap_without = times["resumed"] - times["start"], times["fetched"] - times["middle"]
        pauses.append((gap_with_save - gap_without, times["plain"]))
        stretch_with_save, stretch_without = times["middle"] - times["start"], times["end"] - times["middle"]
        losses.append((stretch_with_save - stretch_without, times["plain"]))
    report(f"the pause, {situation}", pauses)
    report(f"the time lost, {situation}", losses)


if __name__ == "__main__":
    with scratch_project():
        measure("with a core to spare")
        on_one_core()
        measure("on one core")
