"""The `finetune` recipe against transformers' Trainer, with the same batches and no dropout."""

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

STEPS, TIMED_STEPS = 50, 2
RECIPE = {"load_root": str(SHARED / "data")} | {
    f"pretrained.{one}_pdrop": 0 for one in ("resid", "embd", "attn")
}


def losses_of_their_trainer(model: Any, samples: Any, steps: int) -> list[float]:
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
    trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(batches)  # in order
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def losses_of_labrig(model: Any, samples: Any, steps: int) -> list[float]:
    overrides = {
        "structure.builder.model": model,
        "train.data_loader": {"dataset": samples, "shuffle": False},
        "train.scheduler.learning_rate": None,
        "train.steps": steps,
        "validation": None,
        "logger": {"log_interval": 1, "level": "error"},
    }
    return [row["loss"] for row in labrig.load("finetune", RECIPE | overrides).train().history]


def per_step(train: Any, model: Any, samples: Any) -> float:
    """From the start of the second step to that of the last, as the model itself sees it."""
    starts = []
    handle = model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    train(model, samples, TIMED_STEPS + 2)
    handle.remove()
    return (starts[-2] - starts[2]) / TIMED_STEPS


if __name__ == "__main__":
    need_shared()
    on_one_core()
    with scratch_project():
        config = ExperimentConfig("finetune", RECIPE)
        model = users_module(config.build_model_alone(CPU))
        samples = config.construction.build(config.settings.train.data_loader.dataset)
        loops = {"labrig": losses_of_labrig, "Trainer": losses_of_their_trainer}
        ours, theirs = (train(copy.deepcopy(model), samples, STEPS) for train in loops.values())
        gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
        print(
            f"over {STEPS} steps the loss goes from {ours[0]:.3f} to {ours[-1]:.3f}, and differs by {gap:.1g}"
        )
        timers = {name: partial(per_step, train, model, samples) for name, train in loops.items()}
        report_over("Trainer", in_rounds(timers, 15), loops)
