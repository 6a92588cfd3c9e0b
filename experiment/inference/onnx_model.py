"""An ONNX file of `labrig export`'s, called as the model that it came from."""

import json
import reprlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from concern.errors import InputError
from concern.extras import require
from concern.files import shown
from experiment.inference.frozen import other_values, summary
from experiment.inference.marks import FORMAT, KEY
from experiment.inference.nested import Place, tensors_in


def open_onnx(content: bytes) -> Any:
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # it would print each error as well as raise it
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run_onnx(runner: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    arrays = runner.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {one.name: torch.as_tensor(array) for one, array in zip(runner.get_outputs(), arrays, strict=True)}


class OnnxModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        require("onnxruntime")
        try:
            self.runner = open_onnx(path.read_bytes())
            self.facts = json.loads(self.runner.get_modelmeta().custom_metadata_map.get(KEY, "{}"))
        except Exception as error:  # its errors have no common base
            raise InputError(f"cannot run {shown(path)}: {error}") from None
        if self.facts.get("format", FORMAT) != FORMAT:
            raise InputError(f"{shown(path)} is from a newer labrig; upgrade to open it")
        if "batch_keys" not in self.facts:
            raise InputError(f"{shown(path)} does not say which keys of a batch it reads; use a checkpoint")

    def __call__(self, batch: Any, training: bool = False) -> Any:
        self.refuse_other_values(batch)
        tensors, inputs = tensors_in(batch), {}
        for name, place in self.facts["batch_keys"].items():
            if tuple(place) not in tensors:
                raise InputError(f"{shown(self.path)} reads `{name}`, but the batch has no such tensor")
            inputs[name] = tensors[tuple(place)]
        sizes = {"batch": batch} if isinstance(batch, int) else {}
        for name, tensor in inputs.items():
            sizes |= dict(zip(self.facts["inputs"][name]["shape"], tensor.shape, strict=False))
        for name, most in self.facts.get("largest_sizes", {}).items():
            if sizes.get(name, 0) > most:
                raise InputError(f"{shown(self.path)} takes a `{name}` of at most {most}, not {sizes[name]}")
        for name, kind in self.facts["draws"].items():
            form = self.facts["inputs"][name]
            shape = [size if isinstance(size, int) else sizes[size] for size in form["shape"]]
            draw = torch.randn if kind == "noise" else torch.rand
            inputs[name] = draw(shape, dtype=getattr(torch, form["dtype"]))
        try:
            outputs = run_onnx(self.runner, inputs)
        except Exception as error:
            raise InputError(f"{shown(self.path)} cannot take this batch: {error}") from None
        return nested({tuple(place): outputs[name] for name, place in self.facts["output_keys"].items()})

    def refuse_other_values(self, batch: Any) -> None:
        for name, frozen in self.facts.get("frozen", {}).items():
            if (found := summary(dict(other_values(batch)).get(tuple(frozen["key"])))) != frozen["value"]:
                raise InputError(
                    f"{shown(self.path)} is right only while `{name}` is {reprlib.repr(frozen['value'])}, "
                    f"but a batch has {reprlib.repr(found)}; use the checkpoint, or collate `{name}` as a "
                    "tensor and export again"
                )


def nested(tensors: dict[Place, Tensor]) -> Any:
    """The tensors at their places, in dicts and tuples."""
    if () in tensors:
        return tensors[()]
    parts = {
        key: nested({place[1:]: tensor for place, tensor in tensors.items() if place[0] == key})
        for key in dict.fromkeys(place[0] for place in tensors)
    }
    if all(isinstance(key, int) for key in parts):
        return tuple(parts.get(index) for index in range(max(parts) + 1))
    return parts
