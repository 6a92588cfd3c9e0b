"""Scoring a checkpoint outside of training."""

import hashlib
import json
import logging
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern.config.plan import Call
from concern.errors import InputError
from concern.files import display_path, make_folder, write_text
from experiment.checkpoints.file import saved_world_size
from experiment.checkpoints.loading import load_model
from experiment.config import ExperimentConfig
from experiment.distributed.group import Group
from experiment.distributed.parallelism import Parallelism
from experiment.evaluation.outputs import Outputs
from experiment.evaluation.plots import plot
from experiment.experiment import Experiment
from experiment.inference.loading import choose_checkpoint, choose_loaders
from experiment.inference.run_code import code_of_checkpoint, with_run_code
from experiment.model.modes import switch_to_eval_mode
from experiment.run.differences import differences
from experiment.run.folder import INDEX, WORST, run_of
from experiment.run.metrics import as_json
from experiment.run.scores import Scores
from experiment.workflows.context import in_run_directory, locating_errors, showing_messages, torch_settings
from experiment.workflows.evaluators import make_evaluator
from experiment.workflows.parallel import joining_group, paging_for, read_checkpoint_in_all, sharding_for
from experiment.workflows.result import Result
from structure.structure import Structure

log = logging.getLogger("labrig")

NOT_BUILT = ("train", "validation", "logger", "trainer", "hooks")
AFFECTS_SCORES = ("structure", "validation.data_loaders", "evaluation.data_loaders", "seed", "precision")


def evaluate(
    config: ExperimentConfig,
    data: str | None = None,
    result_dir: Path | None = None,
    visualize: bool = False,
    sample: bool = False,
    speed: bool = False,
) -> Result:
    """Score a checkpoint, by default `final`, on the `evaluation` loaders or else on those of `validation`.

    Args:
        data: The name of the only loader to score.
        result_dir: The folder for `scores.json`, the representer's result files and any pictures.
        visualize: Whether to save the visualizer's pictures.
        sample: Whether to prefer the checkpoint `best`, and to save pictures and plots in the run's `sample`.
        speed: Whether to log the throughput of the model and the representer, in samples per second.
    """
    with (
        showing_messages(config) as console,
        joining_group(config) as (group, device),
    ):
        section = choose_loaders(config, data, needed=not sample)
        visualizer = getattr(config.settings.structure.visualizer, "component", None)
        require_work(section, visualizer, visualize)
        path = group.run_on_main(
            lambda: choose_checkpoint(config, ("best", "final") if sample else ("final",))
        )
        checkpoint = read_checkpoint_in_all(path, config, group)
        config = with_run_code(config, group.run_on_main(lambda: code_of_checkpoint(path)))
        section = choose_loaders(config, data, needed=not sample)  # The plan is new if the code is.
        if sample:
            result_dir = (run_of(path) or Path.cwd()) / "sample"
            if not hasattr(visualizer, "plot"):
                log.info("nothing is generated: that needs a visualizer with `plot(model)`")
        visualize = visualize or sample or bool(section and section.arguments.get("visualize"))
        pictures = result_dir / "visualize" if result_dir and visualize else None
        outputs = Outputs(
            pictures, results=result_dir, worst=result_dir / WORST if result_dir else None, detailed=True
        )
        threads = checkpoint.get("threads") if group.size <= saved_world_size(checkpoint) else None
        with locating_errors(config), torch_settings(config, threads), in_run_directory(config):
            experiment, model, parallelism = build_for_scoring(config, section, group, device)
            load_model(model, checkpoint, path)
            parallelism.prepare_model(model)
            step = checkpoint.get("progress", {}).get("step")
            log.info(
                f"scoring {display_path(path)}"
                if step is None
                else f"scoring {display_path(path)}, of step {step}"
            )
            log_differences(checkpoint, config)
            console.take_backlog()
            with closing(parallelism):
                scores = score_model(experiment, model, device, parallelism, outputs)
        if outputs.results and group.is_main:
            record = as_json({"scores": scores, "breakdowns": outputs.breakdowns, "step": step})
            record |= scoring_conditions(path, experiment.structure) | {"config": config.yaml()}
            write_text(outputs.results / "scores.json", json.dumps(record, indent=2) + "\n")
        if speed:
            for name, (seconds, samples) in outputs.seconds.items():
                log.info(f"{name}: {samples / seconds:.3g} samples/s through the model and the representer")
    return Result(
        step=step,
        scores=scores,
        breakdowns=outputs.breakdowns,
        model=switch_to_eval_mode(model),
        folder=run_of(path),
        checkpoint=path,
        pictures=outputs.pictures if outputs.pictures and outputs.pictures.is_dir() else None,
    )


def require_work(section: Call | None, visualizer_class: Any, visualize: bool) -> None:
    """Raise an InputError if pictures are wanted without a visualizer, or there is nothing to do.

    `section` is the config's section with the loaders to score, or None if there are no loaders. `visualize`
    says whether pictures are wanted.
    """
    if visualize and visualizer_class is None:
        raise InputError("--visualize needs a visualizer; add `structure.visualizer`")
    if not section and not hasattr(visualizer_class, "plot"):
        raise InputError(
            "there is nothing to score or generate; add `evaluation`, or a visualizer with `plot`"
        )


def build_for_scoring(
    config: ExperimentConfig, section: Call | None, group: Group, device: torch.device
) -> tuple[Experiment, nn.Module, Parallelism]:
    """Return the experiment, its model before any checkpoint is loaded, and the model's Parallelism.

    Nothing that only training needs is built. `section` is the constructor call of the section with the
    loaders to score.
    """
    paging = paging_for(config, group)
    with group.main_process_first():
        experiment = config.build(paging, **dict.fromkeys(NOT_BUILT), evaluation=section)
    with paging or nullcontext():
        model = config.build_model(experiment, device)
    parallelism = sharding_for(config, model, group, device) or Parallelism(group)
    parallelism.shard_model(model)
    return experiment, model, parallelism


def score_model(
    experiment: Experiment, model: nn.Module, device: torch.device, parallelism: Parallelism, outputs: Outputs
) -> Scores:
    """Return the scores on the `evaluation` loaders, and save the plots if pictures are wanted."""
    group = parallelism.group
    if outputs.results and group.is_main:
        make_folder(outputs.results, "--result-dir")
    scores = {}
    if experiment.evaluation:
        with closing(make_evaluator(experiment, experiment.evaluation, device, parallelism)) as evaluator:
            scores = evaluator.evaluate(model, outputs)

    def draw() -> None:
        """On rank 0, call the visualizer's `plot` and save its pictures, if pictures are wanted."""
        if outputs.pictures and group.is_main:
            plot(
                experiment.structure.visualizer, experiment.seed, device, model, outputs.pictures
            ).log_texts()

    parallelism.run_alone(draw)
    return scores


def scoring_conditions(checkpoint: Path, structure: Structure) -> dict[str, Any]:
    """Return the facts that scores.json records so that a score can be reproduced, apart from the config.

    They are the checkpoint's path and SHA-256, the measurer's protocol, and the representer's settings,
    including the defaults that the experiment file omits.
    """
    with (checkpoint / INDEX if checkpoint.is_dir() else checkpoint).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    settings = getattr(structure.representer, "__dict__", {})
    return {
        "checkpoint": str(checkpoint),
        "sha256": digest,
        "protocol": str(getattr(structure.measurer, "protocol", type(structure.measurer).__name__)),
        "representer": {
            key: value for key, value in settings.items() if type(value) in (bool, int, float, str)
        },
    }


def log_differences(checkpoint: dict[str, Any], config: ExperimentConfig) -> None:
    """Log the settings that may change a score and differ from those that the checkpoint was trained with."""
    if "config" not in checkpoint:
        return
    relevant_keys = (*AFFECTS_SCORES, *(f"{name}." for name in config.document.definitions))
    changes = [
        line for line in differences(checkpoint["config"], config.yaml()) if line.startswith(relevant_keys)
    ]
    if changes := [line for line in changes if ".num_workers:" not in line]:
        log.info("\n  ".join(["the experiment differs from the one that was trained:", *changes]))
