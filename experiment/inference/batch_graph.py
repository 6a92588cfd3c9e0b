"""Building an exportable Graph of any model, by running it on real batches to see which tensors it needs."""

import inspect
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from concern.errors import InputError
from concern.nested import KeyPath, leaves, replace_at
from concern.seeding import seed_globals
from concern.tensors import map_tensors, tensors_by_path
from experiment.inference.frozen import frozen_values
from experiment.inference.graph import Example, FreeAxes, Graph
from experiment.inference.names import make_unique, name_for_path
from experiment.inference.tracking import GivenDraws, InputTracker
from structure.joined import Supervised

BATCH_AXIS = "batch"

# The size of an axis is either a constant, or a pair (input index, axis) that names the size to copy.
SizeRule = int | tuple[int, int]


class DryRun:
    """One forward pass of the original model, with a record of the tensors it read and its random draws.

    Attributes:
        size: The number of samples in the batch.
        batch: The batch as it was before the call.
        tensors: The tensors of that batch, by path.
        outputs: The tensors of the prediction, by path.
        needed_paths: The paths of the batch's tensors that the prediction depends on.
        used_paths: The paths of the batch's tensors that the model used for anything at all.
        draw_names: For each call such as `torch.randn`, the name of the graph input that will replace it.
        draws: The tensor that each of those calls returned.
    """

    def __init__(self, model: nn.Module, batch: Any, size: int) -> None:
        """Run the model on a batch of `size` samples, recording the tensors it reads and its random draws."""
        self.size = size
        self.batch = map_tensors(batch, torch.clone)  # The input and the labels may be the same tensor.
        self.tensors = tensors_by_path(self.batch)
        batch_copy = map_tensors(self.batch, torch.clone)  # A model may change its batch.
        tracker = InputTracker(tensors_by_path(batch_copy))
        with torch.no_grad(), tracker:
            prediction = model(batch_copy, training=False)
        self.outputs = output_tensors(prediction)
        self.needed_paths = tracker.sources_of(prediction) | tracker.paths_read_by_python
        self.used_paths = tracker.used_paths
        self.draw_names = [name for name, _ in tracker.draws]
        self.draws = [draw for _, draw in tracker.draws]


def output_tensors(prediction: Any) -> dict[KeyPath, Tensor]:
    """Return the tensors of a possibly nested prediction, by key path.

    Raise InputError if it contains no tensor, or a value that is neither a tensor nor None.
    """
    for path, value in leaves(prediction):
        if not (value is None or isinstance(value, Tensor)):
            raise InputError(
                f"an exported model gives only tensors, but `{name_for_path(path, 'output')}` is a "
                f"{type(value).__name__}; make it in a representer, or export to .safetensors"
            )
    if not (outputs := tensors_by_path(prediction)):
        raise InputError("the model returns nothing with `training=False`; have it return its prediction")
    return outputs


class TensorFunction(nn.Module):
    """A wrapper that takes plain tensors, as an exporter requires, for a model that takes a nested batch.

    It puts its input tensors into a copy of an example batch, and calls the model on that copy.

    Args:
        model: The model to wrap.
        example: A batch, which supplies every value that is not an input.
        input_paths: Where each input goes in the batch. Any further inputs replace the model's random draws.
        input_names: The names of all inputs, the draws included.
        zero_shapes: The shape of each tensor that the model uses but that does not affect its prediction,
            such as the targets of a discarded loss. The model is given zeros for those tensors.
        output_names: The name of each tensor of the prediction, by its path.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        input_paths: Sequence[KeyPath],
        input_names: Sequence[str],
        zero_shapes: Mapping[KeyPath, Sequence[SizeRule]],
        output_names: Mapping[KeyPath, str],
    ) -> None:
        """Wrap a model that takes a nested batch, so that an exporter can call it with plain tensors.

        Each tensor goes into a copy of the batch `example`, at its key path in `input_paths`. The class's
        docstring explains the other arguments.
        """
        super().__init__()
        self.model = model
        self.input_paths = input_paths
        self.zero_shapes = zero_shapes
        self.output_names = output_names
        # The closure keeps the batch's tensors from being treated as the module's own state.
        self.get_example = lambda: example

        def forward(*tensors: Tensor) -> Any:
            return self.predict(tensors)

        # torch.export names a program's inputs after the parameters of `forward`.
        forward.__signature__ = signature_with(input_names)  # type: ignore[attr-defined]
        self.forward = forward
        self.eval()

    def predict(self, tensors: Sequence[Tensor]) -> Any:
        """Run the model on the example batch, with `tensors` as its inputs followed by its random draws.

        Return the prediction if it is one tensor, and otherwise a dict of its tensors by output name.
        """
        example = self.get_example()
        draws = tensors[len(self.input_paths) :]
        replacements = {path: tensor.clone() for path, tensor in zip(self.input_paths, tensors, strict=False)}
        for path, rules in self.zero_shapes.items():
            # A rule is a constant size, or the pair (input index, axis) whose size is copied.
            shape = [rule if isinstance(rule, int) else tensors[rule[0]].shape[rule[1]] for rule in rules]
            replacements[path] = tensors_by_path(example)[path].new_zeros(shape)
        # A model that generates from noise has no data, and its batch is just the number of samples.
        batch = draws[0].shape[0] if isinstance(example, int) else replace_at(example, replacements)
        with GivenDraws(draws) if draws else nullcontext():
            prediction = self.model(batch, training=False)
        if isinstance(prediction, Tensor):
            return prediction
        return {self.output_names[path]: tensor for path, tensor in tensors_by_path(prediction).items()}


def signature_with(names: Iterable[str]) -> inspect.Signature:
    """Return a function signature with a parameter for each name, changed into a unique Python identifier.

    For example, `views.0` becomes `views_0`, and `class` becomes `class_`.
    """
    identifiers = [re.sub(r"\W|^(?=\d)", "_", name) for name in names]
    identifiers = make_unique(
        f"{identifier}_" if keyword.iskeyword(identifier) or identifier == "self" else identifier
        for identifier in identifiers
    )
    return inspect.Signature(
        [inspect.Parameter(identifier, inspect.Parameter.POSITIONAL_OR_KEYWORD) for identifier in identifiers]
    )


def graph_from_batches(
    model: nn.Module, batches: Sequence[tuple[Any, int]], declared_axes: FreeAxes
) -> Graph:
    """Return an exportable graph of a model, whose inputs are the batch's tensors that the prediction needs.

    An axis is free (dynamic) if its size differs among the batches.

    Args:
        model: The model, called as `model(batch, training=False)`.
        batches: Real batches, each with its number of samples. The first is traced.
        declared_axes: Further axes to make dynamic. An extra example is shortened along them, so that their
            sizes differ too.
    """
    if isinstance(model, Supervised):
        # An input without a target gets the key path that it has in a pair, so the file fits both forms.
        batches = [([batch] if isinstance(batch, Tensor) else batch, size) for batch, size in batches]
    seed_globals("export")
    runs = [DryRun(model, batch, size) for batch, size in batches]
    first_run = runs[0]
    needed_paths = set().union(*(run.needed_paths for run in runs))
    input_paths = [path for path in first_run.tensors if path in needed_paths]
    if not (input_paths or first_run.draws):
        raise InputError(
            "the prediction depends on no tensor of the batch, and on no draw of torch.randn or torch.rand, "
            "so a graph would have no input; collate the inputs as tensors, or export to .safetensors"
        )
    input_names = make_unique([*(input_name(model, path) for path in input_paths), *first_run.draw_names])
    paths_by_name = dict(zip(input_names, input_paths, strict=False))
    second_batch, second_size = batches[1]
    if lengths := declared_lengths(second_batch, paths_by_name, declared_axes):
        runs.append(DryRun(model, shorten(second_batch, lengths), second_size))
    require_same_structure(runs, needed_paths)

    all_names = make_unique([*input_names, *(name_for_path(path, "output") for path in first_run.outputs)])
    output_names = dict(zip(first_run.outputs, all_names[len(input_names) :], strict=True))
    examples = []
    for run in runs:
        inputs = [*(run.tensors[path] for path in input_paths), *run.draws]
        outputs = {output_names[path]: tensor for path, tensor in run.outputs.items()}
        examples.append(Example(dict(zip(input_names, inputs, strict=True)), outputs))
    zero_shapes = shape_rules(first_run.used_paths - needed_paths, runs, examples)
    module = TensorFunction(model, first_run.batch, input_paths, input_names, zero_shapes, output_names)
    facts = {
        "batch_keys": {name: list(path) for name, path in paths_by_name.items()},
        "draws": dict(zip(input_names[len(input_paths) :], first_run.draw_names, strict=True)),
        "output_keys": {name: list(path) for path, name in output_names.items()},
        "frozen": frozen_values(model, first_run.batch),
    }
    free_axes = find_free_axes(examples, [run.size for run in runs], declared_axes)
    batch_sizes = ", ".join(map(str, sorted(size for _, size in batches)))
    return Graph(module, examples, free_axes, f"On batches of {batch_sizes}", facts)


def input_name(model: nn.Module, path: KeyPath) -> str:
    """Return the name of the graph input for the tensor at this key path of a batch.

    For example, `("image",)` gives `image`. The first item of an `(input, target)` pair is named `input`.
    """
    is_first_of_pair = isinstance(model, Supervised) and path[:1] == (0,)
    return name_for_path(path[1:] if is_first_of_pair else path, "input")


def require_same_structure(runs: Sequence[DryRun], needed_paths: set[KeyPath]) -> None:
    """Raise InputError unless every dry run has the needed inputs, and the same outputs and random draws.

    One exported graph must fit all batches, so only the tensors' sizes may vary, and not their number.
    """
    for run in runs:
        is_like_first = run.draw_names == runs[0].draw_names and list(run.outputs) == list(runs[0].outputs)
        if not (is_like_first and needed_paths <= run.tensors.keys()):
            raise InputError(
                "the model's inputs, outputs or random draws differ in number from batch to batch, as in a "
                "list with a tensor for each sample; stack or pad them, or export to .safetensors"
            )


def sizes_by_axis(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    """Return a tuple for each axis, with the size of that axis in each of the tensors.

    For example, tensors of shapes (2, 8) and (3, 8) give `[(2, 3), (8, 8)]`.
    """
    return list(zip(*(tensor.shape for tensor in tensors), strict=False))


def shape_rules(
    paths: set[KeyPath], runs: Sequence[DryRun], examples: Sequence[Example]
) -> dict[KeyPath, list[SizeRule]]:
    """Return, for each batch tensor at `paths`, how to compute its shape from those of the graph's inputs.

    `paths` are key paths within the batch. These tensors are not inputs, so the graph must create zeros of
    the right shape for them. If an axis has the same varying sizes across the runs as an input's axis, its
    rule is `(input index, axis)`. Otherwise its rule is its size in the first run.
    """
    input_axes: dict[tuple[int, ...], SizeRule] = {}
    for index, name in enumerate(examples[0].inputs):
        for axis, sizes in enumerate(sizes_by_axis(example.inputs[name] for example in examples)):
            if len(set(sizes)) > 1:
                input_axes[sizes] = (index, axis)
    rules = {}
    for path, first_tensor in runs[0].tensors.items():
        if path in paths:
            all_sizes = sizes_by_axis(run.tensors.get(path, first_tensor) for run in runs)
            rules[path] = [input_axes.get(sizes, sizes[0]) for sizes in all_sizes]
    return rules


def declared_lengths(
    batch: Any, paths: Mapping[str, KeyPath], declared_axes: FreeAxes
) -> set[tuple[int, int]]:
    """Return `(axis, length in this batch)` for each axis that the user declared dynamic, except axis 0.

    `shorten` cuts these axes, to get an example in which their sizes differ. `paths` maps each input name in
    `declared_axes` to its key path in the batch. Raise InputError for an axis that no input has.
    """
    tensors = tensors_by_path(batch)
    lengths = set()
    for name, axes in declared_axes.items():
        if name not in paths or not all(0 <= axis < tensors[paths[name]].ndim for axis in axes):
            raise InputError(
                f"`free_axes` names an axis that no input has; the inputs are {', '.join(paths)}"
            )
        lengths |= {(axis, tensors[paths[name]].shape[axis]) for axis in axes if axis}
    return lengths


def shorten(batch: Any, lengths: set[tuple[int, int]]) -> Any:
    """Return the batch with each tensor cut to about half along the axes that match `lengths`.

    This makes an export example with other sizes. `lengths` has pairs `(axis, length)`, and a tensor is cut
    if it has that length along that axis. Targets and masks are as long as their inputs, so they are cut too.
    """

    def cut(tensor: Tensor) -> Tensor:
        for axis, length in lengths:
            if tensor.shape[axis : axis + 1] == (length,):
                tensor = tensor.narrow(axis, 0, length // 2 + 1 if length > 2 else 1)
        return tensor

    return map_tensors(batch, cut)


def find_free_axes(
    examples: Sequence[Example], batch_sizes: Sequence[int], declared_axes: FreeAxes
) -> FreeAxes:
    """Return the dynamic axes of each input and output, as `{tensor name: {axis: axis name}}`.

    An axis is dynamic if its size differs among the examples. Axes whose sizes are equal in every example
    share a name, which is `batch` if those sizes are the `batch_sizes`.
    """
    names_by_sizes = {tuple(batch_sizes): BATCH_AXIS}
    tensors = [example.inputs | example.outputs for example in examples]
    free_axes: dict[str, dict[int, str]] = {name: {} for name in tensors[0]}
    for name, axes in free_axes.items():
        for axis, sizes in enumerate(sizes_by_axis(example[name] for example in tensors)):
            if len(set(sizes)) > 1:
                new_name = declared_axes.get(name, {}).get(axis, f"{name}_axis_{axis}")
                axes[axis] = names_by_sizes.setdefault(sizes, new_name)
    return free_axes
