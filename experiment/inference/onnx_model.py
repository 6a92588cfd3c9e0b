"""An ONNX file that `labrig export` traced from any model, run in that model's place."""

import reprlib
from typing import Any

import torch
from torch import Tensor

from concern.errors import InputError
from concern.files import display_path
from concern.nested import KeyPath
from concern.tensors import tensors_by_path
from experiment.inference.exported import ExportedFile
from experiment.inference.frozen import non_tensor_values, value_summary
from experiment.inference.onnx_session import OnnxSession


def run_on_tensors(session: OnnxSession, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the outputs of an ONNX graph by name, with tensors on both sides in place of arrays."""
    arrays = session.run({name: tensor.numpy() for name, tensor in inputs.items()})
    return {name: torch.as_tensor(array) for name, array in arrays.items()}


class OnnxModel:
    """A function from a batch to the prediction.

    The file's metadata ties its inputs and outputs to their keys.
    """

    def __init__(self, export: ExportedFile) -> None:
        self.name = display_path(export.path)
        self.session = export.session()
        self.facts = export.facts
        if "batch_keys" not in self.facts:
            raise InputError(f"{self.name} does not say which keys of a batch it reads; use a checkpoint")

    def __call__(self, batch: Any) -> Any:
        self.require_frozen_values(batch)
        inputs = self.inputs_in(batch)
        sizes = self.free_sizes(batch, inputs)
        for name, kind in self.facts["draws"].items():
            form = self.facts["inputs"][name]
            shape = [size if isinstance(size, int) else sizes[size] for size in form["shape"]]
            draw = torch.randn if kind == "noise" else torch.rand
            inputs[name] = draw(shape, dtype=getattr(torch, form["dtype"]))
        try:
            outputs = run_on_tensors(self.session, inputs)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(f"{self.name} cannot take this batch: {error}") from None
        return nest({tuple(path): outputs[name] for name, path in self.facts["output_keys"].items()})

    def inputs_in(self, batch: Any) -> dict[str, Tensor]:
        """Return the batch's tensors that the graph reads, by the names of its inputs."""
        tensors = tensors_by_path(batch)
        inputs = {}
        for name, path in self.facts["batch_keys"].items():
            if tuple(path) not in tensors:
                raise InputError(f"{self.name} reads `{name}`, but the batch has no such tensor")
            inputs[name] = tensors[tuple(path)]
        return inputs

    def free_sizes(self, batch: Any, inputs: dict[str, Tensor]) -> dict[str, int]:
        """Return the size of each named axis in this batch. Raise InputError if one passes its limit."""
        sizes = {"batch": batch} if isinstance(batch, int) else {}  # A model without data gets a number.
        for name, tensor in inputs.items():
            sizes |= dict(zip(self.facts["inputs"][name]["shape"], tensor.shape, strict=False))
        for axis, limit in self.facts["largest_sizes"].items():
            if sizes.get(axis, 0) > limit:
                raise InputError(f"{self.name} takes a `{axis}` of at most {limit}, not {sizes[axis]}")
        return sizes

    def require_frozen_values(self, batch: Any) -> None:
        """Raise InputError if the batch differs in a non-tensor value that the graph holds fixed."""
        for name, frozen in self.facts["frozen"].items():
            value = value_summary(non_tensor_values(batch).get(tuple(frozen["key"])))
            if value != frozen["value"]:
                raise InputError(
                    f"{self.name} is right only while `{name}` is {reprlib.repr(frozen['value'])}, "
                    f"but a batch has {reprlib.repr(value)}; use the checkpoint, or collate `{name}` as a "
                    "tensor and export again"
                )


def nest(tensors: dict[KeyPath, Tensor]) -> Any:
    """Return dicts and tuples that hold each tensor at its path. A missing place in a tuple holds None."""
    if () in tensors:
        return tensors[()]
    children = {}
    for key in dict.fromkeys(path[0] for path in tensors):
        children[key] = nest({path[1:]: tensor for path, tensor in tensors.items() if path[0] == key})
    if all(isinstance(key, int) for key in children):
        return tuple(children.get(index) for index in range(max(children) + 1))
    return children
