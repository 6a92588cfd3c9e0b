"""Time a LoRA step on padded batches on a GPU, in labrig and in transformers' Trainer, plain and compiled."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_loops import DEVICE, ENDLESS, HAS_GPU, TurnTimer, Workload, with_labrig
from benchmarks.gpu_turns import TRIAL_STEPS, LoopProcess, parse_arguments, time_in_turns, wait_until_warm
from benchmarks.harness import report, scratch_project
from experiment.config import ExperimentConfig
from structure.joined import users_module

EXPERIMENT = str(Path(__file__).with_suffix(".yaml"))
TINY = ["llama.vocab_size=64", "llama.hidden_size=36", "llama.intermediate_size=32", "texts.length=8"]
TINY += ["llama.num_hidden_layers=3"]
GRAPH = "train.cuda_graph=true"
SETTINGS = {
    "eager": [],
    "graph": [GRAPH],
    "blocks": [GRAPH, "train.compile={blocks: true}"],
    "whole": [GRAPH, "train.compile={blocks: false}"],
}
TARGETS = {"Trainer": "8×", "compiled Trainer": "4×"}  # These are for the fastest of the settings.


class PaddedTexts:
    """Random texts that have between half of `length` and all but one of its tokens, and then padding."""

    def __init__(self, length: int, vocabulary: int, size: int = 4096) -> None:
        generator = torch.Generator().manual_seed(0)
        lengths = torch.randint(length // 2, length, (size, 1), generator=generator)
        self.masks = (torch.arange(length) < lengths).long()
        self.tokens = torch.randint(1, vocabulary, (size, length), generator=generator) * self.masks

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokens, mask = self.tokens[index], self.masks[index]
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def with_their_trainer(compiles: bool, workload: Workload, timer: TurnTimer) -> None:
    """Train the workload's model on its data with transformers' Trainer, until the timer ends the process."""
    import transformers

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            timer.before_step()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timer.after_step()

    config = ExperimentConfig(workload.recipe, workload.all_overrides())
    experiment = config.build(validation=None, evaluation=None)
    model = users_module(config.build_model(experiment, DEVICE))
    model.config.use_cache = False
    arguments = transformers.TrainingArguments(
        output_dir="theirs",
        per_device_train_batch_size=experiment.train.data_loader.batch_size,
        max_steps=ENDLESS,
        learning_rate=1e-4,
        bf16=True,
        use_cpu=not HAS_GPU,
        torch_compile=compiles,
        torch_compile_backend=("inductor" if HAS_GPU else "eager") if compiles else None,
        logging_strategy="no",
        logging_nan_inf_filter=False,  # This would wait for the GPU at each step.
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = experiment.train.data_loader.dataset
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[Timing()]).train()


def start_loops(names: list[str], is_trial: bool) -> dict[str, LoopProcess]:
    """Start a process for labrig with each of the named SETTINGS, and one for each form of the Trainer."""
    size, steps = (TINY, TRIAL_STEPS) if is_trial else ([], (5, 15))
    processes = {}
    for name in names:
        overrides = size + SETTINGS[name]
        if not HAS_GPU and name in ("blocks", "whole"):
            overrides.append("train.compile.backend=eager")
        processes[name] = LoopProcess(with_labrig, Workload(EXPERIMENT, overrides), steps)
    for name in TARGETS:
        loop = partial(with_their_trainer, name == "compiled Trainer")
        processes[name] = LoopProcess(loop, Workload(EXPERIMENT, size), steps)
    return processes


if __name__ == "__main__":
    arguments = parse_arguments(SETTINGS)
    with scratch_project():
        processes = start_loops(arguments.names, arguments.trial)
        wait_until_warm(processes.values())
        times = time_in_turns(processes, arguments.trial)
    for name in arguments.names:
        for peer, target in TARGETS.items():
            pairs = list(zip(times[peer], times[name], strict=True))
            report(f"{peer}, over labrig ({name})", pairs, target if name in ("blocks", "whole") else "")
