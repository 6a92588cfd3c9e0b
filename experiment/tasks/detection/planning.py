"""Finding how to build a detector's parts, from an experiment, a checkpoint or a safetensors file."""

import logging
from dataclasses import replace
from typing import Any

from concern.config.plan import Call
from concern.errors import InputError
from concern.files import display_path
from data.detection.collation import collate
from data.detection.sample import MakeICDARData
from data.detection.targets import MakeBorderMap, MakeSegDetectionData
from data.processes.normalize import NormalizeImage
from experiment.inference.loading import has_scored_loader
from experiment.inference.opening import ModelSource
from experiment.inference.preparation import (
    ImageInput,
    component_of,
    datasets_in,
    declared_processes,
    is_subclass,
    loader_processes,
    planned_processes,
    require_built_in,
)
from experiment.inference.stored_config import settings_for
from experiment.tasks.detection import TASK_NAME
from experiment.tasks.detection.spec import DetectorPlan, differences, plan_from_spec, read_spec

log = logging.getLogger("labrig")

IMAGE_INPUT = ImageInput("TextDetection", collate, {"lines": [], "filename": "", "data_id": ""})
DEFAULT_SHORT_SIDE = 736
# These processes only create training targets, and leave the image unchanged.
TARGET_MAKERS = (MakeSegDetectionData, MakeBorderMap)


def find_plan(source: ModelSource, short_side: Any = None) -> DetectorPlan:
    """Return how to build a detector's model, preprocessing and representer.

    The source is an experiment, a checkpoint or a safetensors file. `short_side` overrides the detector's own
    resizing. If an experiment is given with an exported file, only that file's weights are used, and a
    warning lists the settings in which they differ.
    """
    if source.is_experiment:
        plan = plan_from_experiment(source).with_short_side(short_side)
        export = source.export
        if export and export.is_onnx:
            export.require_task(TASK_NAME, "a detector")
        if export and export.task_name == TASK_NAME and (phrases := differences(export, plan)):
            log.warning(
                f"the experiment's settings are used, but {display_path(export.path)} was exported with "
                f"{'; '.join(phrases)}. For the file's own, name it in place of the experiment"
            )
        return plan
    if source.export and source.export.task_name == TASK_NAME:
        plan = plan_from_spec(read_spec(source.export, with_builder=True), source)
    else:
        plan = plan_from_checkpoint(source)
    if plan.builder is None:
        raise InputError(f"{display_path(source.weights)} does not say which model it is for")
    return plan.with_short_side(short_side)


def plan_from_experiment(source: ModelSource) -> DetectorPlan:
    """Return how to build an experiment's detector.

    The preprocessing is the `processes` under the key `task`, or else the part of the default loader's
    processes that prediction needs.
    """
    config = source.config
    structure = config.settings.structure
    representer = require_representer(structure.representer)
    if (processes := declared_processes(config.settings.task)) is not None:
        return DetectorPlan(structure.builder, representer, processes)
    plan = DetectorPlan(
        structure.builder, representer, require_processes(loader_processes(config, IMAGE_INPUT))
    )
    return for_prediction(plan, is_from_training=not has_scored_loader(config))


def plan_from_checkpoint(source: ModelSource) -> DetectorPlan:
    """Return how to build a detector from the experiment stored in a checkpoint, with built-in parts only."""
    stored = source.stored_config
    representer = require_representer(stored.structure_plan("representer"))
    processes = declared_processes(stored.task_plan())
    if processes is None:
        datasets = list(datasets_in(stored.loader_plans().get("dataset")))
        plan = DetectorPlan(None, representer, require_processes(planned_processes(datasets, IMAGE_INPUT)))
        processes = list(for_prediction(plan, stored.is_training_loader).processes)
    stored.warn_of_unread_packages()
    # Going through a spec applies the user's overrides in the same way as for an exported file.
    spec = {
        "structure": stored.structure_settings("builder", "representer"),
        "processes": settings_for(processes),
    }
    return plan_from_spec(spec, source, stored.users_names)


def require_representer(representer: Call | None) -> Call:
    if representer is None:
        raise InputError(
            "a text detector needs `structure.representer`, to turn the model's map into regions"
        )
    return representer


def require_processes(processes: list[Any] | None) -> list[Any]:
    if not processes:
        raise InputError(
            "this is not a text detector: its datasets have no `processes` to prepare an image. "
            f"If it is one, {IMAGE_INPUT.advice}"
        )
    return processes


def for_prediction(plan: DetectorPlan, is_from_training: bool) -> DetectorPlan:
    """Return the detector's plan without the data processes that only training needs.

    From a validation loader, only the processes that create targets are dropped. From a training loader
    (`is_from_training`), only the normalisation is kept, and images are resized to DEFAULT_SHORT_SIDE.
    """
    if not is_from_training:
        processes = [process for process in plan.processes if component_of(process) not in TARGET_MAKERS]
        return replace(plan, processes=processes)

    def is_normalization(component: Any) -> bool:
        return is_subclass(component, NormalizeImage)

    require_built_in(plan.processes, is_normalization, IMAGE_INPUT)
    log.info(
        "The experiment has no validation loader, so an image's short side is scaled to "
        f"--image-short-side, which is {DEFAULT_SHORT_SIDE} by default."
    )
    arranging = Call(MakeICDARData, plan.representer.origin, ("processes",))
    normalizing = [process for process in plan.processes if is_normalization(component_of(process))]
    return replace(plan, processes=[arranging, *normalizing]).with_short_side(DEFAULT_SHORT_SIDE)
