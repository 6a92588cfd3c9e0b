"""Giving a class the same number in every dataset of an experiment, by its name."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from concern.errors import InputError
from data.loading.contents import all_datasets_in, wrapped_datasets
from data.loading.hugging_face import is_hugging_face_instance
from data.row_origin import origin_of

log = logging.getLogger("labrig")

Names = tuple[str, ...]


class RenumbersClasses(ABC):
    """A built-in dataset whose classes can be given other numbers."""

    @abstractmethod
    def renumber_classes(self, classes: Sequence[str]) -> None:
        """Renumber the labels, so that each is its class's index in `classes`, a superset of the names."""


def classes_of(dataset: Any) -> Names:
    """Return a dataset's class names in the order of their label numbers, or () if it has no names."""
    origin = origin_of(dataset)
    if origin and origin.classes:
        return origin.classes
    if is_hugging_face_instance(dataset, "Dataset", "IterableDataset"):
        features = (origin.source if origin else dataset).features or {}
        labels = [feature for feature in features.values() if is_hugging_face_instance(feature, "ClassLabel")]
        return tuple(labels[0].names) if len(labels) == 1 else ()
    names = getattr(dataset, "classes", None)
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def datasets_with_classes(dataset: Any) -> list[Any]:
    """Return the datasets that name their classes, among `dataset` and those that it splits or joins."""
    return [inner for inner in all_datasets_in(dataset) if not wrapped_datasets(inner) and classes_of(inner)]


def unite_classes(datasets: Iterable[Any]) -> Names:
    """Make the training datasets use the same label number for each class, and return the class names.

    The names are in label order. That is the order of a dataset that has all the classes, or else sorted
    order.
    """
    named = [inner for dataset in datasets for inner in datasets_with_classes(dataset)]
    numberings = [classes_of(dataset) for dataset in named]
    all_names = set().union(*numberings)
    names = next((names for names in numberings if set(names) == all_names), tuple(sorted(all_names)))
    can_renumber = all(isinstance(dataset, RenumbersClasses) for dataset in named)
    for dataset in named:
        # A user's datasets with wholly different names may map them to numbers in a way of their own.
        if can_renumber or any(
            set(classes_of(dataset)) & set(other) for other in numberings if other != classes_of(dataset)
        ):
            use_numbering(dataset, names, "train")
    return names


def match_classes(dataset: Any, numberings: Sequence[Sequence[str]], loader_name: str) -> None:
    """Make a validation or test set use the training data's label numbers, or raise an InputError.

    `numberings` has each training loader's class names, in label order. A dataset that shares no name with
    any of them is left alone. It has classes of another kind, such as the unseen people in a test of face
    recognition.
    """
    for inner in datasets_with_classes(dataset):
        names = classes_of(inner)
        if not numberings or names in map(tuple, numberings):
            continue
        closest = max(numberings, key=lambda numbering: len(set(names).intersection(numbering)))
        if set(names).intersection(closest):
            use_numbering(inner, tuple(closest), loader_name)


def use_numbering(dataset: Any, training_names: Names, loader_name: str) -> None:
    """Make each of a dataset's labels the index of its class in `training_names`.

    Only built-in datasets can be renumbered. Raise an InputError, which names `loader_name`, if the numbers
    disagree and cannot be changed.
    """
    names = classes_of(dataset)
    numbers_agree = all(name == other for name, other in zip(names, training_names, strict=False))
    unknown_names = [name for name in names if name not in training_names]
    if isinstance(dataset, RenumbersClasses) and not unknown_names:
        dataset.renumber_classes(training_names)
        if not numbers_agree:
            log.info(f"{loader_name}: the classes are numbered by their names: {list_names(training_names)}")
    elif numbers_agree:
        return
    elif unknown_names:
        raise InputError(
            f"{loader_name} has classes that the training data lacks: {list_names(unknown_names)}; "
            "give both datasets the same list of all the classes"
        )
    else:
        name = next(name for number, name in enumerate(names) if training_names[number] != name)
        raise InputError(
            f"{loader_name} numbers its classes differently: `{name}` is {names.index(name)} there, but "
            f"{training_names.index(name)} in training; give both datasets the same classes in the same "
            f"order: {list_names(training_names)}"
        )


def list_names(names: Sequence[str]) -> str:
    """Return the first few names, for a message."""
    return ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
