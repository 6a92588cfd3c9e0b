"""Finding a recogniser's model and preprocessing, in an experiment or in a checkpoint without one."""

from typing import Any

from concern.config.plan import Call
from concern.errors import InputError
from concern.files import display_path
from concern.nested import leaves
from data.processes.colour import ColorJitter, RandomBlur
from data.processes.geometry import JitterGeometry
from data.recognition.dataset import CollateLines
from data.recognition.wear import WearLine
from experiment.inference.loading import BuildModel, has_scored_loader, model_builder_for
from experiment.inference.opening import ModelSource
from experiment.inference.preparation import (
    ImageInput,
    component_of,
    datasets_in,
    declared_processes,
    loader_processes,
    planned_processes,
    require_built_in,
)
from experiment.inference.stored_config import NeedsExperiment, StoredConfig
from structure.recognition.representer import CTCRepresenter

AUGMENTATIONS = (WearLine, ColorJitter, RandomBlur, JitterGeometry)


def model_builder(source: ModelSource) -> BuildModel:
    """Return a function that builds the recogniser's model on a device, without its trained weights."""
    # An exported file does not describe its model. Without an experiment, `source.config` raises the right
    # error.
    if source.has_config or source.export:
        return source.config.build_model_alone
    try:
        builder = source.stored_config.structure_plan("builder")
    except NeedsExperiment:
        builder = None
    if builder is None:
        raise InputError(
            f"{display_path(source.weights)} does not hold a model of labrig's built-in components; "
            "name its run folder, or an ONNX file from `labrig export`"
        )
    source.stored_config.warn_of_unread_packages()
    return model_builder_for(builder)


def users_representer(source: ModelSource) -> Call | None:
    """Return the plan of the recogniser's decoder (its representer), or None if that is CTCRepresenter.

    A checkpoint without its experiment cannot import a user's decoder, and raises NeedsExperiment.
    """
    if source.has_config:
        plan = source.config.settings.structure.representer
    else:
        plan = source.stored_config.structure_plan("representer")
    return None if plan is None or plan.component is CTCRepresenter else plan


def line_processes(source: ModelSource, height: int) -> list[Any]:
    """Return the plans of the transforms to apply to a text line's image before it is scaled to `height`.

    They are the `processes` under the key `task`, or else the default loader's without the built-in
    augmentations.
    """
    image_input = ImageInput(
        "TextRecognition", CollateLines(height, {}), {"text": "", "filename": ""}, crops_files=True
    )
    if source.has_config:
        config = source.config
        if (declared := declared_processes(config.settings.task)) is not None:
            return declared
        processes = loader_processes(config, image_input) or []
        is_from_training = not has_scored_loader(config)
    else:
        stored = source.stored_config
        if (declared := declared_processes(stored.task_plan())) is not None:
            return declared
        processes = stored_processes(stored, image_input)
        is_from_training = stored.is_training_loader
    if is_from_training:
        require_built_in(processes, lambda component: False, image_input)
    return [process for process in processes if component_of(process) not in AUGMENTATIONS]


def stored_processes(stored: StoredConfig, image_input: ImageInput) -> list[Any]:
    """Return the plans of the processes of the loader stored in a checkpoint. All must be built in.

    A recogniser resizes and normalises its lines itself, so a user's dataset is fine if it lists no
    `processes`.
    """
    if not any("processes" in path for path, _ in leaves(stored.loader)):
        return []
    return planned_processes(list(datasets_in(stored.loader_plans().get("dataset"))), image_input) or []
