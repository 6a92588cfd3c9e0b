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

WORDS, LENGTH = 4096, 64
WARM_UP, STEPS, ROUNDS, BATCH = 11, 16, 7, 8  # labrig checks more in its first ten passes


class Tokens:
    def __init__(self, size: int) -> None:
        self.rows = torch.randint(WORDS, (size, LENGTH))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]


class Transformer(nn.Module):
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
        return (
            (nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten()), logits)
            if training
            else logits
        )


class Clock:
    seconds = 0.0

    def after_step(self, trainer: labrig.Trainer) -> None:
        self.tick(trainer.step)

    def tick(self, step: int) -> None:
        if step in (WARM_UP, WARM_UP + STEPS):
            Clock.seconds = time.perf_counter() - Clock.seconds * (step > WARM_UP)


def experiment(folder: str, width: int, depth: int, steps: int, sharding: str | None) -> dict[str, Any]:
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


def with_labrig(folder: str) -> float:
    labrig.load(experiment(folder, 256, 4, WARM_UP + STEPS, "full"), ["hooks=[__main__.Clock]"]).train()
    return Clock.seconds / STEPS


def by_hand() -> float:
    model = Transformer(256, 4)
    for module in (*model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # as labrig chooses
    data: Any = Tokens(BATCH * (WARM_UP + STEPS))
    loader = DataLoader(data, BATCH // dist.get_world_size(), sampler=DistributedSampler(data))
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()
        Clock().tick(step)
    return Clock.seconds / STEPS


def tell_step(folder: str, loop: str) -> None:
    seconds = with_labrig(folder) if loop == "labrig" else by_hand()
    Path(folder, f"step_{dist.get_rank()}").write_text(str(seconds))


def step_seconds(loop: str) -> float:
    """In processes of its own, since labrig changes how they allocate memory."""
    with tempfile.TemporaryDirectory() as folder:
        launch(2, "step", folder, loop)
        return float(Path(folder, "step_0").read_text())


def compare_steps() -> None:
    pairs = [(step_seconds("labrig"), step_seconds("by hand")) for _ in range(ROUNDS)]
    report("a sharded step on two processes, over hand-written FSDP2", pairs, "≤ 1.05")


def train_and_tell_peak(folder: str, width: str, depth: str, sharding: str) -> None:
    """It trains on while it saves."""
    settings = experiment(folder, int(width), int(depth), 5, sharding or None)
    model = labrig.load(settings, ["train.model_saver={save_interval: 2, keep_last: 1}"]).train().model
    parameters = sum(one.numel() for one in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(folder, f"peak_{os.environ.get('RANK', 0)}").write_text(json.dumps([peak, parameters]))


def launch(processes: int, *words: object) -> None:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []
    command = [sys.executable, *launcher, "-m", "benchmarks.sharding", "worker", *map(str, words)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def peaks(processes: int, width: int, depth: int, sharding: str = "") -> tuple[list[int], int]:
    with tempfile.TemporaryDirectory() as folder:
        launch(processes, "memory", folder, width, depth, sharding)
        found = [json.loads(file.read_text()) for file in Path(folder).glob("peak_*")]
    return [peak for peak, _ in found], found[0][1]


def compare_memory() -> None:
    """An idle process is one that trains a tiny model alone."""
    (idle,), _ = peaks(1, 8, 1)
    runs = {
        "one process": peaks(1, 768, 14),
        "four copies": peaks(4, 768, 14),
        "four shards": peaks(4, 768, 14, "full"),
    }
    print(f"{runs['one process'][1]:,} parameters. Peaks above an idle process's {idle / 1e6:.0f} MB:")
    largest = max(runs["four shards"][0]) - idle
    for name, (each, _) in runs.items():
        above = sorted(one - idle for one in each)
        share = "" if name == "four shards" else f"; sharded: {largest / above[-1]:.0%} of that"
        print(f"{name}: {', '.join(f'{one / 1e6:.0f}' for one in above)} MB{share}")
    print("target: under 40%")


if __name__ == "__main__":
    asked = sys.argv[1:] or ["step", "memory"]
    if asked[0] == "worker":
        work: Any = tell_step if asked[1] == "step" else train_and_tell_peak
        work(*asked[2:])
    else:
        for name in asked:
            {"step": compare_steps, "memory": compare_memory}[name]()
