"""Giving a transformers classifier the class names of its data, so that an exported folder has them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from concern.config.plan import Call, calls_in
from experiment.inference.trained import LoadedModel

LABEL_COLUMNS = ("labels", "label")


def names_in_data(trained: LoadedModel, loader: Call | None) -> Iterator[Sequence[Any]]:
    """Yield each list of class names that a loader's datasets have, starting with the outermost dataset.

    `loader` is the loader's constructor call in the config. Names come from the argument `label_names`, from
    a dataset's `classes`, or from the ClassLabel feature of a Hugging Face dataset's label column. No dataset
    is built for this, so only those that are already built are inspected.
    """
    built = trained.config.construction.built
    inputs = trained.config.settings.structure.builder.arguments.get("inputs") or {}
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


def name_classes(trained: LoadedModel, model_config: Any, candidates: Sequence[Sequence[Any]]) -> list[str]:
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
    calls = calls_in(trained.config.settings.structure.builder)
    if any(call.arguments.get("id2label") for call in calls) and set(names) != set(old_names):
        return []
    model_config.id2label = dict(enumerate(names))
    model_config.label2id = {name: number for number, name in enumerate(names)}
    return names
