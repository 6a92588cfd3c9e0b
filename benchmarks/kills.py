"""Kill a run again and again, at random moments, and compare its end with a straight run's.

python -m benchmarks.kills [KILLS [stream | sharded | quickstart | finetune | finetune_images | sft | dpo]]
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

import labrig
from benchmarks.harness import LABRIG, SHARED, scratch_project, seconds
from tests.chat import tiny
from tests.forked import start_script
from tests.support import HARD, same, variant, write

# The two recipes that fine-tune are shortened. `finetune_images` still unfreezes twice.
RECIPES = {
    "quickstart": [],
    "finetune": [f"load_root={SHARED}/data", "train.steps=40", "text.length=32"],
    "finetune_images": [
        f"load_root={SHARED}/data",
        "train={steps: 40, data_loader: {batch_size: 8}}",
        "train.unfreeze={'dinov2.encoder.layer.1[01]': 8, dinov2: 16}",
        "split.held_out=0.005",
        "validation.interval=10",
    ],
}
# This shuffled Hugging Face stream is split between two workers. Their number decides the order, so it stays.
STREAM = [
    "points={class: ./stream.py:stream}",
    "train.data_loader={num_workers: 2, shuffle: true, shuffle_buffer: 16, collect_fn: collate_rows}",
]
STREAM_CODE = """
    import datasets, torch

    def stream():
        x = torch.randn(100, 2)
        return datasets.Dataset.from_dict({"x": x, "y": (x.sum(1) > 0).long()}).to_iterable_dataset(5)
"""


# This model takes so long to save that kills land in a save. Each kill hits one of the processes.
SHARDED = [
    *("sharded.yaml", "-g", "2", "points.class=NoisyPoints", "points.size=60"),
    "structure.builder.model={width: 512, dropout: 0.3, norm: true}",
    "train={accumulate: 2, ema: 0.9, clip_norm: 1.0, scheduler: {learning_rate: CosineLearningRate}}",
]


def choose_process(launcher: int, rng: random.Random) -> int:
    """Return the pid of a random child of the launcher, or the launcher's if it has no child yet."""
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    return int(rng.choice(children or [launcher]))


def read_run_json(run: Path) -> dict[str, Any]:
    return json.loads((run / "run.json").read_text())


def change_time(folder: Path) -> int:
    """Return when a file was last added to the folder, in nanoseconds, or 0 if it does not exist."""
    return folder.stat().st_mtime_ns if folder.exists() else 0


def saved_step(run: Path) -> int:
    """Return the step of the run's newest periodic checkpoint, or 0 if it has none."""
    return max((int(file.name.rpartition("_")[2]) for file in run.glob("model/model_epoch_*")), default=0)


def kill_once(words: list[str], run: Path, step: int, longest_wait: float, rng: random.Random) -> bool:
    """Resume the run, kill it, and return whether the kill left a half-written checkpoint.

    Nine kills in ten come up to `longest_wait` seconds after the run has started training and has saved
    `step`. The rest come during its start-up.
    """
    worker_count = 2 if STREAM[0] in words else rng.randrange(3)
    workers = f"train.data_loader.num_workers={worker_count}"
    before = change_time(run / "summaries")
    # The process starts with torch imported, or the import would be most of this benchmark's time.
    process = start_script([LABRIG, *words, workers, "--resume", "auto"], dict(os.environ), [os.devnull] * 2)
    if rng.random() < 0.1:  # The kill lands anywhere in start-up, even as the run folder is opened.
        time.sleep(rng.uniform(0, 1))
    else:
        while process.is_alive() and (change_time(run / "summaries") == before or saved_step(run) < step):
            time.sleep(0.005)
        time.sleep(rng.uniform(0, longest_wait))
    if not process.is_alive():
        raise SystemExit(f"the run ended, with status {process.exitcode}, before all the kills")
    os.kill(choose_process(process.pid, rng) if SHARDED[0] in words else process.pid, signal.SIGKILL)
    process.join()
    return any(run.glob("model/.*.partial"))


def chat_words(recipe: str) -> list[str]:
    """Return a chat recipe with overrides for a tiny model. For `dpo`, first train its parent run."""
    tiny.write_model(attention_dropout=0.1)
    tiny.write_data()
    words = ["sft", *tiny.inputs("sft"), "lora.lora_dropout=0.1"]
    if recipe == "sft":
        return words
    seconds(LABRIG, "train", *words)
    return ["dpo", *tiny.inputs("dpo", "workspace/sft/version_0")]


def experiment_words(subject: str, kills: int) -> list[str]:
    """Return the file and overrides for the experiment that `subject` names, long enough for the kills."""
    if subject in RECIPES:
        return [subject, *RECIPES[subject]]
    if subject in ("sft", "dpo"):
        return [*chat_words(subject), f"train.steps={10 * kills}"]
    if subject == "stream":
        write("stream.py", STREAM_CODE)
        return [str(variant(HARD)), *STREAM, f"train.steps={30 * kills}"]
    if subject == "sharded":
        return [*SHARDED, f"train.steps={20 * kills}"]
    if subject:
        raise SystemExit(
            f"there is no `{subject}` to kill; choose from stream, sharded, sft, dpo, {', '.join(RECIPES)}"
        )
    return [str(variant(HARD)), f"train.epochs={4 * kills}"]


def main(kills: int, subject: str) -> None:
    """Train once straight and once with kills, and exit with 1 if their weights or metrics differ."""
    saving = "train.model_saver={save_interval: 2, keep_last: 2}"
    words = ["train", *experiment_words(subject, kills), "--name", "run", saving]
    straight, killed = Path("workspace/run_straight/version_0"), Path("workspace/run/version_0")
    seconds(LABRIG, *words, "--tag", "straight")
    longest_wait, stride = 0.2, 0
    if subject:  # These start or step slowly, so the kills are spread over the run's steps.
        longest_wait = 2 * sum(read_run_json(straight)["seconds"].values()) / read_run_json(straight)["step"]
        stride = read_run_json(straight)["step"] // (kills + 2)
    rng = random.Random(0)
    mid_save = sum(kill_once(words, killed, number * stride, longest_wait, rng) for number in range(kills))
    seconds(LABRIG, *words, "--resume", "auto")
    same_rows = (straight / "metrics.jsonl").read_bytes() == (killed / "metrics.jsonl").read_bytes()
    same_weights = same(*(labrig.load_model(run).state_dict() for run in (straight, killed)))
    steps = {start["step"] for start in read_run_json(killed)["resumed"]}
    print(f"{kills} kills, {mid_save} of them leaving half a checkpoint: {same_weights=}, {same_rows=}")
    print(f"it resumed from {len(steps)} different steps, the last of them {max(steps)}")
    sys.exit(not (same_weights and same_rows))


if __name__ == "__main__":
    with scratch_project():
        main(int(sys.argv[1]) if sys.argv[1:] else 100, sys.argv[2] if sys.argv[2:] else "")
