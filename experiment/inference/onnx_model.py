"""Running an ONNX file from `labrig export` instead of the PyTorch model that it was traced from."""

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
    """Run an ONNX session on CPU tensors by input name, and return tensors by output name."""
    arrays = session.run({name: tensor.numpy() for name, tensor in inputs.items()})
    return {name: torch.as_tensor(array) for name, array in arrays.items()}


class OnnxModel:
    """An exported ONNX file that is called like the original model, on a batch, to give a prediction.

    The file's metadata maps each input to its key in the batch, and each output to its key in the prediction.
    """

    def __init__(self, export: ExportedFile) -> None:
        """Open an exported ONNX file. Raise InputError unless it records which batch keys it reads."""
        self.name = display_path(export.path)
        self.session = export.session()
        self.facts = export.facts
        if "batch_keys" not in self.facts:
            raise InputError(f"{self.name} does not say which keys of a batch it reads; use a checkpoint")

    def __call__(self, batch: Any) -> Any:
        self.require_frozen_values(batch)
        inputs = self.inputs_in(batch)
        sizes = self.free_sizes(batch, inputs)
        # Export turned the model's calls of torch.randn and torch.rand into inputs, so they are drawn here.
        for name, kind in self.facts["draws"].items():
            spec = self.facts["inputs"][name]
            shape = [size if isinstance(size, int) else sizes[size] for size in spec["shape"]]
            draw = torch.randn if kind == "noise" else torch.rand
            inputs[name] = draw(shape, dtype=getattr(torch, spec["dtype"]))
        try:
            outputs = run_on_tensors(self.session, inputs)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(f"{self.name} cannot take this batch: {error}") from None
        return nest({tuple(path): outputs[name] for name, path in self.facts["output_keys"].items()})

    def inputs_in(self, batch: Any) -> dict[str, Tensor]:
        """Return the batch's tensors that the graph reads, by the names of its inputs."""
        tensors = tensors_by_path(batch)
        if isinstance(batch, Tensor):  # This is the input of an `(input, target)` pair, without a target.
            tensors[(0,)] = batch
        inputs = {}
        for name, path in self.facts["batch_keys"].items():
            if tuple(path) not in tensors:
                raise InputError(f"{self.name} reads `{name}`, but the batch has no such tensor")
            inputs[name] = tensors[tuple(path)]
        return inputs

    def free_sizes(self, batch: Any, inputs: dict[str, Tensor]) -> dict[str, int]:
        """Return the size of each dynamic axis in this batch, by axis name.

        `inputs` are the batch's tensors that the graph reads. Raise InputError if a size exceeds the maximum
        that was recorded at export.
        """
        # A model without data gets the number of samples as its batch.
        sizes = {"batch": batch} if isinstance(batch, int) else {}
        for name, tensor in inputs.items():
            sizes |= dict(zip(self.facts["inputs"][name]["shape"], tensor.shape, strict=False))
        for axis, limit in self.facts["largest_sizes"].items():
            if sizes.get(axis, 0) > limit:
                raise InputError(f"{self.name} takes a `{axis}` of at most {limit}, not {sizes[axis]}")
        return sizes

    def require_frozen_values(self, batch: Any) -> None:
        """Raise InputError if a non-tensor value in the batch differs from the one traced into the graph."""
        for name, frozen in self.facts["frozen"].items():
            value = value_summary(non_tensor_values(batch).get(tuple(frozen["key"])))
            if value != frozen["value"]:
                raise InputError(
                    f"{self.name} is right only while `{name}` is {reprlib.repr(frozen['value'])}, "
                    f"but a batch has {reprlib.repr(value)}; use the checkpoint, or collate `{name}` as a "
                    "tensor and export again"
                )


def nest(tensors: dict[KeyPath, Tensor]) -> Any:
    """Rebuild a nested prediction of dicts and tuples from its tensors by key path.

    For example, `{("a", 0): x, ("a", 2): y}` gives `{"a": (x, None, y)}`.
    """
    if () in tensors:
        return tensors[()]
    children = {}
    for key in dict.fromkeys(path[0] for path in tensors):
        children[key] = nest({path[1:]: tensor for path, tensor in tensors.items() if path[0] == key})
    if all(isinstance(key, int) for key in children):
        return tuple(children.get(index) for index in range(max(children) + 1))
    return children
