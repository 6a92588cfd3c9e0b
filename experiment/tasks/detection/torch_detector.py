"""A detector that needs torch: one from a checkpoint, a safetensors file or an experiment."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from concern.errors import InputError
from concern.roles import Sample
from concern.seeding import CPU, preserving_generators
from concern.tensors import to_device
from data.detection.collation import collate
from experiment.distributed.devices import choose_device
from experiment.inference.loading import BuildModel, load_trained_model, model_builder_for
from experiment.inference.onnx_session import OnnxSession
from experiment.inference.opening import ModelSource
from experiment.model.db_calls import output_call
from experiment.tasks.detection import TASK_NAME
from experiment.tasks.detection.detector import Detector
from experiment.tasks.detection.onnx_detector import probability_maps
from experiment.tasks.detection.planning import find_plan
from experiment.tasks.detection.spec import DetectorPlan
from structure.detection.inference import speed_up
from structure.detection.representer import crop_padding


class TorchDetector(Detector):
    """A detector whose processes and representer work on tensors, as they do in validation.

    Args:
        predict: Returns the model's prediction for a batch.
        plan: Has the processes and the representer.
        source: Where the plan came from. If it is an experiment, the parts are built with its seed and its
            flags.
        device: The device to which each batch is moved for `predict`.
    """

    def __init__(
        self,
        predict: Callable[[Any], Any],
        plan: DetectorPlan,
        source: ModelSource,
        device: torch.device = CPU,
    ) -> None:
        """Build the transforms and the postprocessing in `plan`, around `predict`, which runs a batch."""
        config = source.config if source.is_experiment else None
        with preserving_generators():
            super().__init__(*plan.build_parts(config.construction if config else None))
        self.predict = predict
        self.device = device
        self.represent = output_call(
            self.representer.represent, self.representer, config.flags if config else {}
        )
        # A user's model or representer may keep state, so only one thread at a time is inside each.
        self.model_lock = threading.Lock()
        self.representer_lock = threading.Lock()

    def batch_of(self, samples: list[Sample]) -> dict[str, Any]:
        return to_device(collate(samples), self.device)

    @torch.no_grad()
    def run(self, samples: list[Sample]) -> Any:
        batch = self.batch_of(samples)
        with self.model_lock:  # A user's model may keep state, so one thread runs it at a time.
            prediction = self.predict(batch)
        with self.representer_lock:
            return self.represent(batch, prediction)

    @torch.no_grad()
    def map_of(self, sample: Sample) -> np.ndarray:
        batch = self.batch_of([sample])
        with self.model_lock:  # A user's model may keep state, so one thread runs it at a time.
            prediction = self.predict(batch)
        return crop_padding(batch, self.representer.chosen_maps(prediction))[0][0]


def open_torch_detector(source: ModelSource, short_side: Any, device_name: str) -> TorchDetector:
    """Load a detector from an experiment, a checkpoint or a safetensors file, and optimise it for inference.

    An experiment's weights may also be an ONNX file. `short_side` overrides the detector's own resizing.
    """
    with preserving_generators():
        plan = find_plan(source, short_side)
    if source.onnx:
        return TorchDetector(partial(maps_for_batch, source.onnx.session()), plan, source)
    device = choose_device(device_name)
    model = load_detector_model(source, plan, device)
    speed_up(model)
    return TorchDetector(partial(model, training=False), plan, source, device)


def model_builder(source: ModelSource, plan: DetectorPlan) -> BuildModel:
    """Return a function that builds the detector's model on a device, without its trained weights."""
    if source.is_experiment:
        return source.config.build_model_alone
    assert plan.builder
    return model_builder_for(plan.builder)


def load_detector_model(source: ModelSource, plan: DetectorPlan, device: torch.device) -> nn.Module:
    """Build the detector's model, load its trained weights, and return it in eval mode."""
    config = source.config if source.is_experiment else None
    return load_trained_model(model_builder(source, plan), source.weights, device, config)


def open_for_loader(source: ModelSource) -> Callable[[Any], Any] | None:
    """Return a function that runs the source's ONNX detector on a loader's batch, for `predict --data`.

    The result is None if the weights are not an ONNX file. In either case, warn if the exported file's
    settings differ from the experiment's.
    """
    if source.onnx:
        source.onnx.require_task(TASK_NAME, "a detector")
    # `find_plan` is called only for its warning. Its errors do not matter, since the loader does the
    # preprocessing.
    with suppress(InputError):
        find_plan(source)
    return partial(maps_for_batch, source.onnx.session()) if source.onnx else None


def maps_for_batch(session: OnnxSession, batch: dict[str, Any]) -> torch.Tensor:
    """Run an ONNX detector on a loader's batch, and return probability maps (batch, 1, height, width).

    If the batch is padded, `batch["unpadded"]` has the height and the width of each image before padding.
    """
    images = batch["image"].numpy()
    if "unpadded" not in batch:
        return torch.from_numpy(probability_maps(session, images))
    maps = np.zeros_like(images[:, :1])
    # Each image is run alone, since padding would change its map.
    for image, image_map, (rows, columns) in zip(images, maps, batch["unpadded"], strict=True):
        image_map[:, :rows, :columns] = probability_maps(session, image[None, :, :rows, :columns])[0]
    return torch.from_numpy(maps)
