"""A recogniser that needs torch: from a checkpoint, a run folder or an experiment."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import yaml

from concern.config.document import load_document
from concern.config.mistakes import ConfigError
from concern.config.plan import Construction
from concern.config.resolve import absolute
from concern.config.slots import Role
from concern.errors import InputError
from concern.files import shown
from concern.imaging.lines import FRAME_WIDTH, prepare_line
from concern.roles import ModelBuilder
from concern.seeding import generators_kept
from experiment.catalogue import is_experiment, new_registry
from experiment.checkpoints.file import read_checkpoint
from experiment.checkpoints.loading import load_model
from experiment.config import ExperimentConfig
from experiment.distributed.devices import choose_device
from experiment.inference.loading import choose_checkpoint, load_trained
from experiment.inference.onnx_session import OnnxSession
from experiment.inference.references import inlined
from experiment.run.folder import run_of
from experiment.tasks.recognition import KEY
from experiment.tasks.recognition.onnx_recognizer import OnnxRecognizer
from experiment.tasks.recognition.recognizer import Recognizer
from structure.joined import users_module


class TorchRecognizer(Recognizer):
    """Any module will do that has CTCRecognizer's `read`, `alphabet` and `height`."""

    def __init__(self, model: Any, weights: Path, device: torch.device) -> None:
        if not all(hasattr(model, name) for name in ("read", "alphabet", "height")):
            raise InputError(
                f"{shown(weights)} is no text recogniser: {type(model).__name__} lacks CTCRecognizer's "
                "`read`, `alphabet` and `height`"
            )
        super().__init__(model.alphabet, model.height)
        self.model, self.device = model.eval(), device
        self.running = threading.Lock()  # a user's model may keep state

    @torch.no_grad()
    def log_probabilities(self, line: np.ndarray) -> np.ndarray:
        image = torch.from_numpy(prepare_line(line, self.height)).to(self.device)
        with self.running:
            return self.model.read(image[None, None])[0].cpu().numpy()


def open_with_torch(model: str, device: str) -> Recognizer:
    if is_experiment(model):
        return of_config(ExperimentConfig(model), device)
    weights, chosen = absolute(model), choose_device(device)
    if run := run_of(weights):
        return TorchRecognizer(load_trained(ExperimentConfig(run), weights, chosen), weights, chosen)
    return TorchRecognizer(model_in(weights, chosen), weights, chosen)


def of_config(config: ExperimentConfig, device: str) -> Recognizer:
    weights, chosen = choose_checkpoint(config, ("final",)), choose_device(device)
    if weights.suffix == ".onnx":
        return own_export(weights)
    return TorchRecognizer(load_trained(config, weights, chosen), weights, chosen)


@dataclass(kw_only=True)
class ModelAlone:
    builder: Annotated[ModelBuilder, Role("builder", default="Builder")]


def model_in(weights: Path, device: torch.device) -> Any:
    """Of a checkpoint outside its run folder. Unlike an experiment file, it may name no code."""
    checkpoint, registry = read_checkpoint(weights), new_registry()
    registry.builtins_only = True
    try:
        structure = inlined(yaml.safe_load(checkpoint["config"]))["structure"]
        builder = {key: one for key, one in structure.items() if key.startswith("builder")}
        document = load_document([builder], ModelAlone, registry)
    except (ConfigError, yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{shown(weights)} does not hold a model of labrig's built-in components; name its run folder, "
            "or an ONNX file from `labrig export`"
        ) from None
    with generators_kept():
        model = Construction(lambda path: None, {}).build(document.plan).builder.build(device)
    load_model(model, checkpoint, weights)
    return users_module(model)


def own_export(path: Path) -> OnnxRecognizer:
    if KEY not in (file := OnnxSession(path, threads=1)).metadata:
        raise InputError(
            f"{shown(path)} is not labrig's export of a recogniser, so the experiment's settings "
            "do not suit it; name it in place of the experiment"
        )
    return OnnxRecognizer(file)


class OnnxAsModel:
    """An exported file in CTCRecognizer's place, between an experiment's own loader and representer."""

    def __init__(self, path: Path) -> None:
        self.recognizer = own_export(path)

    def __call__(self, batch: dict[str, Any], training: bool = False) -> dict[str, Any]:
        lines = [  # each is run alone, since padding would change its last frames
            torch.from_numpy(self.recognizer.file.run(image[None, :, :, :width])[0])
            for image, width in zip(batch["image"].numpy(), batch["width"].tolist(), strict=True)
        ]
        return {
            "log_probabilities": torch.nn.utils.rnn.pad_sequence(lines, batch_first=True),
            "frames": batch["width"] // FRAME_WIDTH,
            "alphabet": self.recognizer.alphabet,
        }
