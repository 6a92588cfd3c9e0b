"""A sharded transformer: its step over a hand-written FSDP2 loop's, and its memory over an unsharded run's.

python -m benchmarks.sharding [step] [memory]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import labrig
from benchmarks.harness import report

WORDS = 4096
LENGTH = 64
WARM_UP = 11  # labrig checks more in its first ten passes.
STEPS = 16
ROUNDS = 7
BATCH = 8


class Tokens:
    """A dataset of `size` random token sequences."""

    def __init__(self, size: int) -> None:
        self.rows = torch.randint(WORDS, (size, LENGTH))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]


class Transformer(nn.Module):
    """A small transformer that learns to repeat its input tokens."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, WORDS)

    def forward(self, batch: Tensor, training: bool = True) -> Any:
        x = self.embedding(batch)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x)
        if not training:
            return logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten()), logits


class Clock:
    """A hook that times the STEPS steps after the warm-up, and keeps the result on its class."""

    start = 0.0
    seconds = 0.0

    def after_step(self, trainer: labrig.Trainer) -> None:
        self.tick(trainer.step)

    def tick(self, step: int) -> None:
        """Start the clock after the last step of the warm-up, and stop it STEPS steps later."""
        if step == WARM_UP:
            Clock.start = time.perf_counter()
        elif step == WARM_UP + STEPS:
            Clock.seconds = time.perf_counter() - Clock.start


def experiment(folder: str, width: int, depth: int, steps: int, sharding: str | None) -> dict[str, Any]:
    """Return the experiment, as a dict, that trains a Transformer and writes its run under `folder`."""
    return {
        "structure": {
            "builder": {"model": {"class": "__main__.Transformer", "width": width, "depth": depth}}
        },
        "train": {
            "data_loader": {
                "dataset": {"class": "__main__.Tokens", "size": BATCH * steps},
                "batch_size": BATCH,
            },
            "scheduler": {"optimizer": "AdamW"},
            "steps": steps,
            "sharding": sharding,
        },
        "logger": {"log_dir": folder, "level": "error"},
        "name": "transformer",
        "device": "cpu",
    }


def time_labrig_step(folder: str) -> float:
    """Return the seconds that one step of a sharded model takes in labrig."""
    labrig.load(experiment(folder, 256, 4, WARM_UP + STEPS, "full"), ["hooks=[__main__.Clock]"]).train()
    return Clock.seconds / STEPS


def time_handwritten_step() -> float:
    """Return the seconds that the same step takes in a hand-written FSDP2 loop."""
    model = Transformer(256, 4)
    for module in (*model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # labrig chooses `foreach` too.
    data: Any = Tokens(BATCH * (WARM_UP + STEPS))
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=DistributedSampler(data))
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()
        Clock().tick(step)
    return Clock.seconds / STEPS


def write_step_time(folder: str, loop: str) -> None:
    """Time a step of labrig's loop or the hand-written one in this process, and write it into `folder`."""
    seconds = time_labrig_step(folder) if loop == "labrig" else time_handwritten_step()
    Path(folder, f"step_{dist.get_rank()}").write_text(str(seconds))


def step_seconds(loop: str) -> float:
    """Return the seconds of one step of `loop`, timed in two new processes.

    The processes are new each time, since labrig changes how they allocate memory.
    """
    with tempfile.TemporaryDirectory() as folder:
        launch(2, "step", folder, loop)
        return float(Path(folder, "step_0").read_text())


def compare_steps() -> None:
    """Print the time of labrig's sharded step over the hand-written loop's, from alternating rounds."""
    pairs = [(step_seconds("labrig"), step_seconds("by hand")) for _ in range(ROUNDS)]
    report("a sharded step on two processes, over hand-written FSDP2", pairs, "≤ 1.05")


def train_and_write_peak(folder: str, width: str, depth: str, sharding: str) -> None:
    """Train five steps, and write this process's peak memory and the parameter count into `folder`.

    Checkpoints are saved in the background meanwhile, so the peak includes their cost.
    """
    settings = experiment(folder, int(width), int(depth), 5, sharding or None)
    model = labrig.load(settings, ["train.model_saver={save_interval: 2, keep_last: 1}"]).train().model
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(folder, f"peak_{os.environ.get('RANK', 0)}").write_text(json.dumps([peak, parameter_count]))


def launch(processes: int, *words: object) -> None:
    """Run this module as a worker with the arguments `words`, in the given number of processes."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []
    command = [sys.executable, *launcher, "-m", "benchmarks.sharding", "worker", *map(str, words)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def measure_peaks(processes: int, width: int, depth: int, sharding: str = "") -> tuple[list[int], int]:
    """Train a model in new processes, and return each one's peak bytes and the model's parameter count."""
    with tempfile.TemporaryDirectory() as folder:
        launch(processes, "memory", folder, width, depth, sharding)
        results = [json.loads(file.read_text()) for file in Path(folder).glob("peak_*")]
    return [peak for peak, _ in results], results[0][1]


def compare_memory() -> None:
    """Print the peak memory of one process, of four copies and of four shards.

    Each peak is counted above that of an idle process, which is one that trains a tiny model alone.
    """
    (idle,), _ = measure_peaks(1, 8, 1)
    runs = {
        "one process": measure_peaks(1, 768, 14),
        "four copies": measure_peaks(4, 768, 14),
        "four shards": measure_peaks(4, 768, 14, "full"),
    }
    print(f"{runs['one process'][1]:,} parameters. Peaks above an idle process's {idle / 1e6:.0f} MB:")
    largest = max(runs["four shards"][0]) - idle
    for name, (process_peaks, _) in runs.items():
        extra_bytes = sorted(peak - idle for peak in process_peaks)
        share = "" if name == "four shards" else f"; sharded: {largest / extra_bytes[-1]:.0%} of that"
        print(f"{name}: {', '.join(f'{peak / 1e6:.0f}' for peak in extra_bytes)} MB{share}")
    print("target: under 40%")


if __name__ == "__main__":
    arguments = sys.argv[1:] or ["step", "memory"]
    if arguments[0] == "worker":
        work: Any = write_step_time if arguments[1] == "step" else train_and_write_peak
        work(*arguments[2:])
    else:
        for name in arguments:
            {"step": compare_steps, "memory": compare_memory}[name]()
