"""Writing any trained model as ONNX, a torch.export program or safetensors."""

import json
import logging
import reprlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from concern.errors import InputError, RunError
from concern.files import atomically
from concern.seeding import CPU
from concern.tensors import identical
from experiment.inference.examples import example_batches
from experiment.inference.formats import forms_of, write_graph
from experiment.inference.graph import Axes, graph_of
from experiment.inference.marks import FORMAT, KEY
from experiment.inference.trained import Trained
from experiment.model.weights import first_few
from structure.joined import users_module
from structure.keywords import Keywords

log = logging.getLogger("labrig")


def export_model(trained: Trained, path: Path, facts: dict[str, Any], loader: str | None = None) -> None:
    """`facts` go into the file's metadata. Examples come from `loader`, by default the first one scored."""
    if trained.onnx:
        raise InputError("that model is already ONNX; export from its checkpoint")
    if path.suffix == ".safetensors":
        write_weights(trained, path, facts)
        return
    batches = example_batches(trained.loader(loader), trained.config.seed)
    graph = graph_of(trained.model, batches, declared_axes(trained, batches[0][0]))
    graph.facts |= facts
    difference = write_graph(graph, path)
    for name, frozen in graph.facts["frozen"].items():
        if name not in facts:  # as a classifier's `classes` are, which belong to the model
            log.warning(
                f"the model reads `{name}`, which is no tensor, so the file is right only while that is "
                f"{reprlib.repr(frozen['value'])}; collate it as a tensor to make it an input"
            )
    for side, forms in forms_of(graph).items():
        for name, form in forms.items():
            print(f"{side[:-1]:7}{name}: {form['dtype']} ({', '.join(map(str, form['shape']))})")
    sizes = ", ".join(map(str, sorted(size for _, size in batches)))
    print(f"On batches of {sizes}, its outputs are within {difference:.1g} of the original's.")
    if trained.representer:
        print(f"They are the model's own: {type(trained.representer).__name__} is not in the file.")


def declared_axes(trained: Trained, batch: Any) -> Axes:
    if declared := getattr(users_module(trained.model), "free_axes", None):
        return declared
    if isinstance(trained.model, Keywords) and "input_ids" in batch and batch["input_ids"].ndim == 2:
        return {"input_ids": {1: "length"}}  # its masks are cut short with it, and so are free too
    return {}


def write_weights(trained: Trained, path: Path, facts: dict[str, Any]) -> None:
    """The state dict of the user's own module, if that is enough to make a fresh one into the trained one."""
    module = users_module(trained.model)
    state = module.state_dict()
    if others := [name for name, one in state.items() if not isinstance(one, Tensor) or one.is_sparse]:
        raise InputError(f"safetensors holds only dense tensors, unlike {first_few(others)}; export to .pt2")
    # Copies, since the format refuses tensors that share memory.
    tensors = {name: one.clone(memory_format=torch.contiguous_format) for name, one in state.items()}
    content = safetensors.torch.save(tensors, {"format": "pt", KEY: json.dumps({"format": FORMAT, **facts})})
    fresh = users_module(trained.config.build_model_alone(CPU))
    fresh.load_state_dict(safetensors.torch.load(content))
    loaded = fresh.state_dict() | dict(fresh.named_buffers())
    wanted = state | dict(module.named_buffers())
    if lost := [name for name, tensor in wanted.items() if not identical(tensor, loaded.get(name))]:
        raise RunError(
            f"a model that loads these weights would differ in {first_few(lost)}, so nothing was written; "
            "make those buffers persistent, or export to .onnx or .pt2"
        )
    with atomically(path) as file:
        file.write(content)
