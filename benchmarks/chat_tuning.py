"""Compare the recipes `sft` and `dpo` with TRL, which must be installed, and with transformers' Trainer.

python -m benchmarks.chat_tuning [losses] [epoch] [memory] [dpo_epoch] [--model NAME] [--scale 0.1]

All sides train the same LoRA adapters in single precision. That is a favour to TRL, whose default of bf16 is
many times slower on a CPU without instructions for it.
"""

import argparse
import contextlib
import copy
import io
import json
import multiprocessing
import random
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import labrig
from benchmarks.harness import report, scratch_project
from data.chat.datasets import Conversations, Preferences

PARTS = ("losses", "epoch", "memory")
STEPS, ROUNDS, CONVERSATIONS, LONG_ROW = 30, 3, 32, 4096
RATES = {"sft": 2e-4, "dpo": 1e-5}
WORDS = " ".join(topics.values()).split()  # This is the English text of Python's manual.
NO_CHECKPOINTING = {"activation_checkpointing": False}
# TRL wastes least with no padding at all, with batches of like length, or with packed rows like labrig's.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "its defaults": {},
    "batches of one": NO_CHECKPOINTING | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    "batches of like length": NO_CHECKPOINTING
    | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    | {"train_sampling_strategy": "group_by_length"},
    "packing": NO_CHECKPOINTING
    | {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
}


def write_rows(recipe: str, word_counts: list[int]) -> list[dict[str, Any]]:
    """Write a row to train.jsonl for each number of words, a third of them its prompt. Return the rows."""
    rng = random.Random(0)

    def turn(role: str, count: int) -> list[dict[str, str]]:
        start = rng.randrange(len(WORDS) - count)
        return [{"role": role, "content": " ".join(WORDS[start : start + count])}]

    answers = ["completion"] if recipe == "sft" else ["chosen", "rejected"]
    rows = [
        {"prompt": turn("user", count // 3 + 1)}
        | {key: turn("assistant", count * 2 // 3 + 1) for key in answers}
        for count in word_counts
    ]
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def load_model(name: str) -> Any:
    """Return the model with new adapters of the recipes' form, which are the same at each call."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, adapter)


class Clock(transformers.TrainerCallback):
    """A hook and a callback that lists the seconds of each epoch, up to the end of its last step."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def before_epoch(self, trainer: Any = None) -> None:
        self.start = time.perf_counter()
        self.seconds.append(0)

    def after_step(self, trainer: Any = None) -> None:
        self.seconds[-1] = time.perf_counter() - self.start

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.before_epoch()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.after_step()


def train_with_labrig(recipe: str, name: str, overrides: dict[str, Any]) -> Any:
    quiet = {"validation": None, "logger.log_interval": 1, "logger.level": "error", "logger.writers": []}
    return labrig.load(recipe, {"inputs.model": name, "train.epochs": 1} | quiet | overrides).train()


def their_trainer(recipe: str, name: str, model: Any, rows: list[Any], **settings: Any) -> Any:
    """Return TRL's trainer for a recipe, with TRL's defaults apart from `settings`."""
    import datasets
    import trl

    classes = (trl.SFTTrainer, trl.SFTConfig) if recipe == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    common = {
        "output_dir": "theirs",
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    arguments = classes[1](**common, num_train_epochs=1, learning_rate=RATES[recipe], **settings)
    dataset, tokenizer = datasets.Dataset.from_list(rows), transformers.AutoTokenizer.from_pretrained(name)
    return classes[0](model=model, args=arguments, train_dataset=dataset, processing_class=tokenizer)


def run_quietly(trainer: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()


def their_examples(sample: dict[str, Any]) -> Iterator[dict[str, list[int]]]:
    """Yield the conversations or the pairs of one of labrig's packed rows, as TRL's collators take them."""
    sequences = sample["sequences"]
    if "answers" not in sample:
        for tokens in sequences:
            ids = torch.tensor(tokens.ids.tolist())
            labels = ids.masked_fill(~torch.tensor(tokens.is_learnt.tolist(), dtype=torch.bool), -100)
            yield {"input_ids": ids.tolist(), "labels": labels.tolist()}
        return
    for chosen, rejected in zip(sequences[::2], sequences[1::2], strict=True):
        start = int(chosen.is_learnt.argmax())
        answers = {"chosen_ids": chosen.ids[start:].tolist(), "rejected_ids": rejected.ids[start:].tolist()}
        yield {"prompt_ids": chosen.ids[:start].tolist()} | answers


def compare_losses(name: str, scale: float) -> None:
    """Train with SFT and then DPO, on packed rows here and on the same conversations padded in TRL."""
    model, tokenizer = load_model(name), transformers.AutoTokenizer.from_pretrained(name)
    steps = max(3, round(STEPS * scale))
    for recipe, dataset_class, row_length in (("sft", Conversations, 160), ("dpo", Preferences, 192)):
        rng = random.Random(0)
        rows = write_rows(recipe, [rng.randint(3, 15) for _ in range(12 * steps)])
        dataset = dataset_class("train.jsonl", tokenizer, row_length=row_length)
        constant = {"lr_scheduler_type": "constant", "logging_steps": 1, "max_steps": steps}
        trainer = their_trainer(recipe, name, copy.deepcopy(model), rows[:1], **constant, **NO_CHECKPOINTING)
        batches = [trainer.data_collator(list(their_examples(dataset[step]))) for step in range(steps)]
        trainer.get_train_dataloader = partial(torch.utils.data.DataLoader, batches, batch_size=None)
        run_quietly(trainer)
        expected = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        overrides = {
            "structure.builder.model": model,
            "structure.builder.adapter": None,
            "train.data_loader": {"dataset": dataset, "batch_size": 1, "shuffle": False},
            "train.scheduler.learning_rate": None,
            "train.steps": steps,
            "train.epochs": None,
        }
        losses = [row["loss"] for row in train_with_labrig(recipe, name, overrides).history]
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
        print(
            f"{recipe}: over {steps} steps the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}, and "
            f"differs from TRL's by at most {gap:.1g}  target 0.0001",
            flush=True,
        )


def compare_epochs(recipe: str, name: str, scale: float) -> None:
    """Time an epoch on conversations whose lengths have a log-normal spread, as those of real chats have."""
    rng = random.Random(0)
    rows = write_rows(
        recipe, [min(400, round(scale * rng.lognormvariate(4, 0.8))) for _ in range(CONVERSATIONS)]
    )

    first_epochs = []

    def time_labrig() -> float:
        """Return the second epoch's time. The first is kept apart, since it has the run's one-off checks."""
        rows_of_real_data = {"chats.min_rows": 1}  # The recipes would shorten the rows of so small a file.
        train_with_labrig(recipe, name, {"hooks": [clock := Clock()], "train.epochs": 2} | rows_of_real_data)
        first_epochs.append(clock.seconds[0])
        return clock.seconds[1]

    def time_trl(settings: dict[str, Any]) -> float:
        trainer = their_trainer(recipe, name, load_model(name), rows, **settings)
        trainer.add_callback(clock := Clock())
        run_quietly(trainer)
        return clock.seconds[0]

    timers: dict[str, Callable[[], float]] = {"labrig": time_labrig}
    for label, settings in TRL_SETTINGS.items():
        # TRL neither packs pairs nor groups them by length.
        if recipe == "sft" or not settings.keys() & {"train_sampling_strategy", "packing"}:
            timers[label] = partial(time_trl, settings)
    times: dict[str, list[float]] = {label: [] for label in timers}
    for _ in range(ROUNDS if scale >= 1 else 1):  # An epoch is too long to need a round of warming up.
        for label in rng.sample(list(timers), len(timers)):
            times[label].append(timers[label]())
    for label in list(timers)[1:]:
        target = "0.5" if label == "its defaults" else "1"
        for epoch, seconds in (("first", first_epochs), ("second", times["labrig"])):
            pairs = list(zip(seconds, times[label], strict=True))
            report(f"the {epoch} epoch of {recipe}, over TRL's first with {label}", pairs, target)


def peak_memory(side: str, name: str, length: int) -> float:
    """Take one step with activation checkpointing on `length` tokens, and return the peak memory in GiB."""
    if side == "labrig":
        overrides = {"chats.max_length": length, "train.activation_checkpointing": True}
        train_with_labrig("sft", name, overrides)
    else:
        dataset = Conversations("train.jsonl", transformers.AutoTokenizer.from_pretrained(name), length)
        (example,) = their_examples(dataset[0])
        assert len(example["input_ids"]) == length
        arguments = transformers.TrainingArguments(
            "theirs",
            max_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            activation_checkpointing=True,
        )
        run_quietly(transformers.Trainer(load_model(name), arguments, train_dataset=[example]))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare_memory(name: str, scale: float) -> None:
    """Compare the peak memory of whole processes, each of which takes a step on one long conversation."""
    length = round(LONG_ROW * scale)
    write_rows("sft", [length])
    peaks = []
    for side in ("labrig", "Trainer"):
        with multiprocessing.get_context("forkserver").Pool(1) as pool:  # It inherits no peak from here.
            peaks.append(pool.apply(peak_memory, (side, name, length)))
            pool.close()
            pool.join()
    print(
        f"peak memory at {length} tokens, over transformers' Trainer: {peaks[0] / peaks[1]:.2f}× "
        f"({peaks[0]:.2f} GiB and {peaks[1]:.2f} GiB)  target 0.5"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the steps and the conversations")
    options = parser.parse_args()
    model_name = str(Path(options.model).absolute()) if Path(options.model).exists() else options.model
    comparisons = {
        "memory": compare_memory,
        "losses": compare_losses,
        "epoch": partial(compare_epochs, "sft"),
        "dpo_epoch": partial(compare_epochs, "dpo"),
    }
    with scratch_project():
        for part in sorted(options.parts, key=list(comparisons).index):
            comparisons[part](model_name, options.scale)
