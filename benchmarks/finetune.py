"""Compare the `finetune` recipe's losses and speed with transformers' Trainer, on the same batches."""

import contextlib
import copy
import io
import time
from functools import partial
from typing import Any

import torch
import transformers

import labrig
from benchmarks.harness import SHARED, in_rounds, need_shared, on_one_core, report_over, scratch_project
from concern.seeding import CPU
from experiment.config import ExperimentConfig
from structure.joined import users_module

STEPS = 50
TIMED_STEPS = 2
# Dropout is turned off, so that the two loops can give the same losses.
RECIPE_OVERRIDES = {"load_root": str(SHARED / "data")} | {
    f"pretrained.{place}_pdrop": 0 for place in ("resid", "embd", "attn")
}


def losses_of_their_trainer(model: Any, samples: Any, steps: int) -> list[float]:
    """Train the model with transformers' Trainer, with the recipe's settings, and return each step's loss."""
    arguments = transformers.TrainingArguments(
        output_dir="theirs",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=steps,
        learning_rate=0.002,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    batches = torch.utils.data.DataLoader(samples, 2)
    # The Trainer's own loader would shuffle the samples.
    trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(batches)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def losses_of_labrig(model: Any, samples: Any, steps: int) -> list[float]:
    """Train the model with the `finetune` recipe at a constant rate, and return each step's loss."""
    overrides = {
        "structure.builder.model": model,
        "train.data_loader": {"dataset": samples, "shuffle": False},
        "train.scheduler.learning_rate": None,
        "train.steps": steps,
        "validation": None,
        "logger": {"log_interval": 1, "level": "error"},
    }
    return [row["loss"] for row in labrig.load("finetune", RECIPE_OVERRIDES | overrides).train().history]


def seconds_per_step(train: Any, model: Any, samples: Any) -> float:
    """Return the mean seconds of a step of `train`, from the start of its second step to that of its last.

    A hook on the model notes the time of each forward pass, and a step has two of those.
    """
    starts = []
    handle = model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    train(model, samples, TIMED_STEPS + 2)
    handle.remove()
    return (starts[-2] - starts[2]) / TIMED_STEPS


if __name__ == "__main__":
    need_shared()
    on_one_core()
    with scratch_project():
        config = ExperimentConfig("finetune", RECIPE_OVERRIDES)
        model = users_module(config.build_model_alone(CPU))
        samples = config.construction.build(config.settings.train.data_loader.dataset)
        loops = {"labrig": losses_of_labrig, "Trainer": losses_of_their_trainer}
        labrig_losses, trainer_losses = (
            train(copy.deepcopy(model), samples, STEPS) for train in loops.values()
        )
        gap = max(abs(first - second) for first, second in zip(labrig_losses, trainer_losses, strict=True))
        print(
            f"over {STEPS} steps the loss goes from {labrig_losses[0]:.3f} to {labrig_losses[-1]:.3f}, "
            f"and differs by {gap:.1g}"
        )
        timers = {name: partial(seconds_per_step, train, model, samples) for name, train in loops.items()}
        report_over("Trainer", in_rounds(timers, 15), loops)
