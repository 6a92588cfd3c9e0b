"""A step of the quickstart's model on two processes, over a hand-written DistributedDataParallel loop.

The samples are made beforehand, so that the time to render them hides no overhead.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import labrig
from benchmarks.harness import report
from concern.tensors import to_device
from experiment.config import ExperimentConfig

WARM_UP = 4
STEPS = 16
REPEATS = 31
BATCH = 8
KEYS = ("image", "gt", "mask", "thresh_map", "thresh_mask")
SAMPLES: list[dict[str, torch.Tensor]] = []


class Rendered:
    """A dataset that cycles through the samples which were rendered beforehand."""

    def __len__(self) -> int:
        return BATCH * (WARM_UP + STEPS)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return SAMPLES[index % len(SAMPLES)]


class Clock:
    """A hook that times the STEPS steps after the warm-up, and keeps the result on its class."""

    start = 0.0
    seconds = 0.0

    def after_step(self, trainer: labrig.Trainer) -> None:
        self.tick(trainer.step, trainer.device)

    def tick(self, step: int, device: torch.device) -> None:
        """Wait for `device`, and start the clock after the warm-up or stop it STEPS steps later."""
        if step in (WARM_UP, WARM_UP + STEPS):
            torch.get_device_module(device).synchronize()
        if step == WARM_UP:
            Clock.start = time.perf_counter()
        elif step == WARM_UP + STEPS:
            Clock.seconds = time.perf_counter() - Clock.start


def time_labrig_step(folder: str) -> float:
    """Return the seconds that one step of the quickstart's model takes in labrig."""
    settings = ["train.data_loader.dataset=__main__.Rendered", "train.epochs=1", "hooks=[__main__.Clock]"]
    settings += ["validation.enabled=false", "logger.level=error", f"logger.log_dir={folder}"]
    labrig.load("quickstart", settings).train()
    return Clock.seconds / STEPS


def time_handwritten_step() -> float:
    """Return the seconds that the same step takes in a hand-written DistributedDataParallel loop."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = ExperimentConfig("quickstart")
    model = DistributedDataParallel(config.build_model(config.build(train=None, validation=None), device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.008)
    data = Rendered()
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=DistributedSampler(data))
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = sum(model(to_device(batch, device))[0].values())
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            loss.item()
        Clock().tick(step, device)
    return Clock.seconds / STEPS


def measure() -> None:
    """Render the samples, time both loops in alternating rounds, and print the ratio in the first process."""
    dataset = ExperimentConfig("quickstart").build(validation=None).train.data_loader.dataset
    for index in range(64):
        batch = dataset.collate([dataset[index]])
        SAMPLES.append({key: batch[key][0] for key in KEYS})
    with tempfile.TemporaryDirectory() as folder:
        pairs = [(time_labrig_step(folder), time_handwritten_step()) for _ in range(REPEATS + 1)][1:]
    if dist.get_rank() == 0:
        report("a step on two processes over hand-written DistributedDataParallel", pairs)


if __name__ == "__main__":
    if "RANK" in os.environ:
        measure()
    else:
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command = [sys.executable, "-m", *launcher, "-m", "benchmarks.processes"]
        sys.exit(subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode)
