"""A model as a function from named tensors to named tensors, which is what an exported file holds."""

import inspect
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.seeding import seed_globals
from concern.tensors import map_tensors
from experiment.inference.frozen import frozen_values
from experiment.inference.nested import Place, leaves, name_of, tensors_in, with_tensors
from experiment.inference.watching import GivenDraws, Watch
from structure.joined import Supervised

BATCH = "batch"

Axes = Mapping[str, Mapping[int, str]]  # by tensor: the names of the axes whose size is free


class Case(NamedTuple):
    """Inputs, and what the original model makes of them."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass
class Graph:
    """`module` takes the inputs in order. The first case is traced, and all are checked."""

    module: nn.Module
    cases: list[Case]
    axes: Axes
    facts: dict[str, Any]  # for the file's metadata


class Trial:
    """One call of the original model, watched."""

    def __init__(self, model: nn.Module, batch: Any, size: int) -> None:
        self.size = size
        self.batch = map_tensors(batch, torch.clone)  # the labels may be the very tensor that is the input
        own = map_tensors(self.batch, torch.clone)  # a model may change its batch
        watch = Watch(tensors_in(own))
        with torch.no_grad(), watch:
            pred = model(own, training=False)
        self.outputs = outputs_in(pred)
        self.needed, self.touched = watch.behind(pred) | watch.seen_by_python, watch.touched
        self.kinds, self.draws = [kind for kind, _ in watch.draws], [draw for _, draw in watch.draws]
        self.tensors = tensors_in(self.batch)


def outputs_in(pred: Any) -> dict[Place, Tensor]:
    for place, value in leaves(pred):
        if not (value is None or isinstance(value, Tensor)):
            raise InputError(
                f"an exported model gives only tensors, but `{name_of(place, 'output')}` is a "
                f"{type(value).__name__}; make it in a representer, or export to .safetensors"
            )
    if not (outputs := tensors_in(pred)):
        raise InputError("the model returns nothing with `training=False`; have it return its prediction")
    return outputs


class Called(nn.Module):
    """Puts its inputs into a batch like the example, and calls the model on that."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        inputs: Sequence[Place],
        unused: Mapping[Place, Sequence[int | tuple[int, int]]],
        outputs: Mapping[Place, str],
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.unused, self.outputs = model, inputs, unused, outputs
        self.example = lambda: example  # as an attribute, its tensors would count as the module's

    def forward(self, *tensors: Tensor) -> Any:
        example, draws = self.example(), tensors[len(self.inputs) :]
        given = dict(zip(self.inputs, tensors, strict=False))
        for place, sizes in self.unused.items():  # such as targets, for a loss that nobody takes
            shape = [size if isinstance(size, int) else tensors[size[0]].shape[size[1]] for size in sizes]
            given[place] = tensors_in(example)[place].new_zeros(shape)
        given = {place: tensor.clone() for place, tensor in given.items()}
        batch = draws[0].shape[0] if isinstance(example, int) else with_tensors(example, given)
        with GivenDraws(draws) if draws else nullcontext():
            pred = self.model(batch, training=False)
        if isinstance(pred, Tensor):
            return pred
        return {self.outputs[place]: tensor for place, tensor in tensors_in(pred).items()}


def graph_of(model: nn.Module, batches: Sequence[tuple[Any, int]], declared: Axes) -> Graph:
    """From batches with their numbers of samples. An axis is free if its size differs among them."""
    seed_globals("export")
    trials = [Trial(model, batch, size) for batch, size in batches]
    first, needed = trials[0], set().union(*(trial.needed for trial in trials))
    places = [place for place in first.tensors if place in needed]
    if not (places or first.draws):
        raise InputError(
            "the prediction depends on no tensor of the batch, and on no draw of torch.randn or torch.rand, "
            "so a graph would have no input; collate the inputs as tensors, or export to .safetensors"
        )
    keys = [key_of(model, place) for place in places]
    names = unique([*keys, *first.kinds])
    if shorter := shortened(batches[1][0], dict(zip(names, places, strict=False)), declared):
        trials.append(Trial(model, shorter[0], batches[1][1]))
    for trial in trials:
        if (trial.kinds, list(trial.outputs)) != (first.kinds, list(first.outputs)) or not (
            needed <= trial.tensors.keys() & first.tensors.keys()
        ):
            raise InputError(
                "the model's inputs, outputs or random draws differ in number from batch to batch, as in a "
                "list with a tensor for each sample; stack or pad them, or export to .safetensors"
            )
    output_names = unique([*names, *(name_of(place, "output") for place in first.outputs)])[len(names) :]
    cases = [
        Case(
            dict(zip(names, [*(trial.tensors[place] for place in places), *trial.draws], strict=True)),
            dict(zip(output_names, trial.outputs.values(), strict=True)),
        )
        for trial in trials
    ]
    sizes = {name: sizes_of(case.inputs[name] for case in cases) for name in names}
    where = {  # an axis of an input, for each way in which sizes vary
        one: (index, axis) for index, name in enumerate(names) for axis, one in enumerate(sizes[name])
    }
    unused = {
        place: [
            one[0] if len(set(one)) == 1 else where.get(one, one[0])
            for one in sizes_of(trial.tensors.get(place, first.tensors[place]) for trial in trials)
        ]
        for place in first.tensors
        if place in first.touched - needed
    }
    module = Called(model, first.batch, places, unused, dict(zip(first.outputs, output_names, strict=True)))
    facts = {
        "batch_keys": dict(zip(names, map(list, places), strict=False)),
        "draws": dict(zip(names[len(places) :], first.kinds, strict=True)),
        "output_keys": dict(zip(output_names, map(list, first.outputs), strict=True)),
        "frozen": frozen_values(model, first.batch),
    }
    return Graph(named(module, names), cases, free_axes(cases, [one.size for one in trials], declared), facts)


def key_of(model: nn.Module, place: Place) -> str:
    """Of an `(input, target)` pair, the first is `input`."""
    is_first_of_pair = isinstance(model, Supervised) and place[:1] == (0,)
    return name_of(place[1:] if is_first_of_pair else place, "input")


def unique(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in range(2, len(found) + 3))
        found.append(next(one for one in (name, *numbered) if one not in found))
    return found


def sizes_of(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    """For each axis, its size in each of the tensors."""
    return list(zip(*(tensor.shape for tensor in tensors), strict=False))


def shortened(batch: Any, places: Mapping[str, Place], declared: Axes) -> list[Any]:
    """The batch cut short along the axes that are declared free, if there are any, so that they vary."""
    tensors = tensors_in(batch)
    lengths = set()
    for name, axes in declared.items():
        if name not in places or not all(0 <= axis < tensors[places[name]].ndim for axis in axes):
            raise InputError(
                f"`free_axes` names an axis that no input has; the inputs are {', '.join(places)}"
            )
        lengths |= {(axis, tensors[places[name]].shape[axis]) for axis in axes if axis}

    def cut(tensor: Tensor) -> Tensor:
        for axis, length in lengths:
            if tensor.shape[axis : axis + 1] == (length,):  # targets go with their inputs
                tensor = tensor.narrow(axis, 0, length // 2 + 1 if length > 2 else 1)
        return tensor

    return [map_tensors(batch, cut)] if lengths else []


def free_axes(cases: Sequence[Case], batch_sizes: Sequence[int], declared: Axes) -> Axes:
    """Axes whose sizes go together get one name."""
    labels = {tuple(batch_sizes): BATCH}
    tensors = [case.inputs | case.outputs for case in cases]
    return {
        name: {
            axis: labels.setdefault(sizes, declared.get(name, {}).get(axis, f"{name}_axis_{axis}"))
            for axis, sizes in enumerate(sizes_of(one[name] for one in tensors))
            if len(set(sizes)) > 1
        }
        for name in tensors[0]
    }


def named(module: nn.Module, names: Iterable[str]) -> nn.Module:
    """torch.export names a program's inputs after the parameters of `forward`."""
    words = [re.sub(r"\W|^(?=\d)", "_", name) for name in names]
    words = unique(f"{word}_" if keyword.iskeyword(word) or word == "self" else word for word in words)
    method = module.forward

    def forward(*tensors: Tensor) -> Any:
        return method(*tensors)

    parameters = [inspect.Parameter(word, inspect.Parameter.POSITIONAL_OR_KEYWORD) for word in words]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module.forward = forward
    return module.eval()
