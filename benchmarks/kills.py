"""Kill a run again and again, at random moments, and compare its end with a straight run's.

python -m benchmarks.kills [KILLS [quickstart | stream]]
"""

import os
import random
import sys
import time
from pathlib import Path

from benchmarks.harness import LABRIG, scratch_project, seconds
from tests.forked import start_script
from tests.support import HARD, same, variant, weights, write

# A shuffled Hugging Face stream, split between two workers. Their number decides the order, so it stays.
STREAM = [
    "points={class: ./stream.py:stream}",
    "train.data_loader={num_workers: 2, shuffle: true, shuffle_buffer: 16}",
]
STREAM_CODE = """
    import datasets, torch

    def stream():
        x = torch.randn(100, 2)
        return datasets.Dataset.from_dict({"x": x, "y": (x.sum(1) > 0).long()}).to_iterable_dataset(5)
"""


def newest_change(folder: Path) -> int:
    return folder.stat().st_mtime_ns if folder.exists() else 0


def kill_once(words: list[str], run: Path, longest_wait: float, moments: random.Random) -> bool:
    """Returns whether the kill left half a checkpoint."""
    workers = f"train.data_loader.num_workers={2 if STREAM[0] in words else moments.randrange(3)}"
    before = newest_change(run / "summaries")
    # It starts with torch imported, which would otherwise be most of this benchmark's time.
    process = start_script([LABRIG, *words, workers, "--resume", "auto"], dict(os.environ), [os.devnull] * 2)
    if moments.random() < 0.1:  # anywhere in start-up, the opening of the run folder included
        time.sleep(moments.uniform(0, 1))
    else:
        while process.is_alive() and newest_change(run / "summaries") == before:
            time.sleep(0.005)
        time.sleep(moments.uniform(0, longest_wait))
    if not process.is_alive():
        raise SystemExit(f"the run ended, with status {process.exitcode}, before all the kills")
    process.kill()
    process.join()
    return any(run.glob("model/.*.partial"))


def main(kills: int, quickstart: bool, stream: bool) -> None:
    file = "quickstart" if quickstart else str(variant(HARD))
    words = ["train", file, "--name", "run", "train.model_saver={save_interval: 2, keep_last: 2}"]
    words += [] if quickstart or stream else [f"train.epochs={4 * kills}"]
    if stream:
        write("stream.py", STREAM_CODE)
        words += [*STREAM, f"train.steps={30 * kills}"]
    straight, killed = Path("workspace/run_straight/version_0"), Path("workspace/run/version_0")
    seconds(LABRIG, *words, "--tag", "straight")
    moments = random.Random(0)
    mid_save = sum(kill_once(words, killed, 60 / kills if quickstart else 0.2, moments) for _ in range(kills))
    seconds(LABRIG, *words, "--resume", "auto")
    same_rows = (straight / "metrics.jsonl").read_bytes() == (killed / "metrics.jsonl").read_bytes()
    same_weights = same(weights(straight), weights(killed))
    print(f"{kills} kills, {mid_save} of them leaving half a checkpoint: {same_weights=}, {same_rows=}")
    sys.exit(not (same_weights and same_rows))


if __name__ == "__main__":
    with scratch_project():
        main(int(sys.argv[1]) if sys.argv[1:] else 100, "quickstart" in sys.argv, "stream" in sys.argv)
