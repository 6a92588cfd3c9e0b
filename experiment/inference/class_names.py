"""Comparing the class names of a transformers classifier with its data's, and giving it those for export."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from concern.code_origin import is_user_class
from concern.config.plan import Call, calls_in
from concern.errors import InputError
from data.classes import list_names
from experiment.config import ExperimentConfig

log = logging.getLogger("labrig")

LABEL_COLUMNS = ("labels", "label")


def names_in_data(config: ExperimentConfig, loader: Call | None) -> Iterator[Sequence[Any]]:
    """Yield each list of class names that a loader's datasets have, starting with the outermost dataset.

    `loader` is the loader's constructor call in the config. Names come from the argument `label_names`, from
    a dataset's `classes`, or from the ClassLabel feature of a Hugging Face dataset's label column. No dataset
    is built for this, so only those that are already built are inspected.
    """
    built = config.construction.built
    inputs = config.settings.structure.builder.arguments.get("inputs") or {}
    columns = [inputs["labels"]] if "labels" in inputs else list(LABEL_COLUMNS)
    for call in calls_in(loader):
        if isinstance(column := call.arguments.get("label"), str):  # tokenize_rows renames this column.
            columns = [column]
        dataset = built.get(call)
        candidates = [call.arguments.get("label_names"), getattr(dataset, "classes", None)]
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            for feature in map(features.get, columns):
                # With a label for each token, the ClassLabel is inside a list feature.
                candidates.append(getattr(getattr(feature, "feature", feature), "names", None))
        yield from (names for names in candidates if isinstance(names, list | tuple))


def name_classes(
    config: ExperimentConfig, model_config: Any, candidates: Sequence[Sequence[Any]]
) -> list[str]:
    """Set `id2label` and `label2id` in a transformers config to the data's class names, and return the names.

    `candidates` are lists of class names, and the first with one name for each of the model's classes is
    used. An `id2label` that the experiment file sets is kept, unless it has the same names in another order,
    since the model has learnt the data's order. The result is empty if the config was not changed.
    """
    old_names = list((getattr(model_config, "id2label", None) or {}).values())
    complete_lists = [list(map(str, names)) for names in candidates if names and len(names) == len(old_names)]
    if not complete_lists:
        return []
    names = complete_lists[0]
    if declares_names(config) and set(names) != set(old_names):
        return []
    model_config.id2label = dict(enumerate(names))
    model_config.label2id = {name: number for number, name in enumerate(names)}
    return names


def declares_names(config: ExperimentConfig) -> bool:
    """Return whether the experiment file gives the model an `id2label`."""
    return any(call.arguments.get("id2label") for call in calls_in(config.settings.structure.builder))


def align_classes(config: ExperimentConfig, model: Any, candidates: Iterable[Sequence[Any]]) -> None:
    """Reorder the outputs of a pretrained classifier that has the data's classes in another order.

    Raise InputError if that is needed but impossible. `candidates` are as for `name_classes`. Names are
    compared without regard to letter case.
    """
    known = [str(name) for _, name in sorted((getattr(model.config, "id2label", None) or {}).items())]
    if not known or declares_names(config):
        return
    names = next((list(map(str, names)) for names in candidates if len(names) == len(known)), [])
    folded_known, folded_names = ([name.casefold() for name in group] for group in (known, names))
    if folded_names == folded_known or sorted(folded_names) != sorted(folded_known):
        return
    head = output_layer(model, len(known))
    if head is None or len(set(folded_known)) < len(known):
        raise InputError(
            f"the pretrained model numbers its classes as {list_names(known)}, but the training data as "
            f"{list_names(names)}, so what it has learnt would count as wrong; number the data as the model "
            "does, or give the model an `id2label` in the data's order to learn the classes anew"
        )
    order = [folded_known.index(name) for name in folded_names]
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.copy_(parameter[order])
    name_classes(config, model.config, [names])
    log.info(f"the outputs of the pretrained model are put in the data's order: {list_names(names)}")


def output_layer(model: nn.Module, class_count: int) -> nn.Linear | None:
    """Return the one layer that gives the classes' scores, or None if it is quantized or cannot be told.

    A class of the user's may have other weights for each class. The frozen copy that peft keeps of a trained
    layer does not count.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    heads = [layer for layer in layers if layer.out_features == class_count]
    if is_user_class(type(model)) or not heads or heads[-1] is not layers[-1]:
        return None
    *others, head = heads
    if any(layer.weight.requires_grad or not torch.equal(layer.weight, head.weight) for layer in others):
        return None
    return head if type(head) is nn.Linear else None
