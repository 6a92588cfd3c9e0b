"""Giving a transformers classifier the class names of its data, so that an exported folder has them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from concern.config.plan import Call, calls_in
from experiment.inference.trained import LoadedModel

LABEL_COLUMNS = ("labels", "label")


def names_in_data(trained: LoadedModel, loader: Call | None) -> Iterator[Sequence[Any]]:
    """Yield each list of class names that the loader's datasets have, the outermost dataset's first.

    Names come from the argument `label_names`, from a dataset's `classes`, or from the ClassLabel feature of
    a Hugging Face dataset's label column. Only the datasets that are built already are looked at.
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
    """Put the first of the `candidates` with a name for each class into the model's config, and return it.

    An `id2label` in the experiment file stays, unless it has the data's names in another order, since the
    model has learnt the data's order. The result is empty if the config was left as it is.
    """
    old_names = list((getattr(model_config, "id2label", None) or {}).values())
    fitting = [list(map(str, names)) for names in candidates if names and len(names) == len(old_names)]
    if not fitting:
        return []
    names = fitting[0]
    calls = calls_in(trained.config.settings.structure.builder)
    if any(call.arguments.get("id2label") for call in calls) and set(names) != set(old_names):
        return []
    model_config.id2label = dict(enumerate(names))
    model_config.label2id = {name: number for number, name in enumerate(names)}
    return names
