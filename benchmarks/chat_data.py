"""Time preparing 100,000 conversations: against 10,000, against the cache, and against tokenizing alone.

`--rows N` takes another number. It downloads the tokenizer of SmolLM2.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Timer, in_rounds, on_one_core, report_over, scratch_project, timed
from data.chat.datasets import Conversations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_conversations(file: Path, count: int) -> Path:
    """Write conversations of one to three turns, whose texts have mixed lengths and the README's words."""
    rng, words = random.Random(0), (ROOT / "README.md").read_text(encoding="utf-8").split()

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=1 + int(rng.lognormvariate(3, 0.8))))}

    with file.open("w") as output:
        for _ in range(count):
            messages = [message(role) for role in ("user", "assistant") * rng.randint(1, 3)]
            print(json.dumps({"messages": messages}), file=output)
    return file


def preparing(file: Path, tokenizer: Any, cache: str | None = None) -> Timer:
    """Return a timer that builds the dataset, with the folder `cache` or else with an empty cache."""

    def timer() -> float:
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["LABRIG_CACHE"] = cache or empty_cache
            start = time.perf_counter()
            Conversations(file, tokenizer)
            return time.perf_counter() - start

    return timer


def tokenize_alone(file: Path, tokenizer: Any) -> None:
    """Template and tokenize each conversation, which finds no masks, and packs and stores nothing."""
    with file.open() as lines:
        for line in lines:
            tokenizer.apply_chat_template(json.loads(line)["messages"])


if __name__ == "__main__":
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    on_one_core()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with scratch_project():
        many = write_conversations(Path("many.jsonl"), arguments.rows)
        few = write_conversations(Path("few.jsonl"), arguments.rows // 10)
        many_rows, few_rows = f"{arguments.rows:,} conversations", f"{arguments.rows // 10:,} conversations"
        cached, alone = f"{many_rows} from the cache", "`apply_chat_template` on each of them"
        timers = {
            many_rows: preparing(many, tokenizer),
            few_rows: preparing(few, tokenizer),
            cached: preparing(many, tokenizer, "cache"),
            alone: timed(lambda: tokenize_alone(few, tokenizer)),
        }
        times = in_rounds(timers, arguments.rounds)
        report_over(few_rows, times, [many_rows])
        report_over(many_rows, times, [cached])
        report_over(alone, times, [few_rows])
        os.environ["LABRIG_CACHE"] = "cache"
        print(Conversations(many, tokenizer).describe())
