"""Classifying image files, with the same preprocessing as in validation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from torch import Tensor

from concern.errors import InputError
from concern.imaging.uint8 import to_float
from concern.roles import Process, Sample
from data.classification.dataset import collate
from data.files.finding import find_images
from experiment.inference.general_task import nothing_to_predict, predict_words
from experiment.inference.loading import choose_loader
from experiment.inference.records import RecordMaker
from experiment.inference.trained import LoadedModel
from experiment.task import InputResult
from experiment.tasks.classification.preparing import built_in_dataset, find_class_names, find_preparation
from structure.joined import Supervised

BATCH_SIZE = 16


def classify_inputs(
    trained: LoadedModel,
    inputs: list[str],
    declared_processes: Sequence[Process] | None,
    declared_names: Sequence[str] | None,
) -> Iterator[InputResult]:
    """Yield a dict of results for each image in `inputs`, and then an InputError for each unreadable one.

    `declared_processes` and `declared_names` are the task's `processes` and `classes`, if the user set them.
    If neither those processes nor a built-in dataset says how to preprocess an image, the user's method
    `read_input` is used where there is one.
    """
    if not inputs:
        raise nothing_to_predict(trained.config)
    is_prepared_by_labrig = declared_processes is not None or built_in_dataset(trained)
    if not is_prepared_by_labrig and (read_input := trained.input_reader()):
        classes = find_class_names(trained, declared_names)
        for record, output in predict_words(trained, read_input, inputs):
            yield record | (rank_classes(output[0], classes) if is_logits(trained, output) else {})
        return
    paths = find_images(inputs)
    # The loader's `collect_fn` is known to accept labrig's samples only if the dataset is a built-in one.
    loader = choose_loader(trained.config)
    has_collator = bool(loader and loader.arguments.get("collect_fn") and built_in_dataset(trained))
    preparation = find_preparation(trained, declared_processes, checks_collator=not has_collator)
    classes = find_class_names(trained, declared_names)
    failures = []

    def readable_samples() -> Iterator[Sample]:
        for path in paths:
            try:
                yield to_float(preparation.sample(path, classes))
            except InputError as error:
                failures.append(error)

    make_records = RecordMaker(trained)
    for samples in group_into_batches(readable_samples()):
        collated = trained.collate(samples) if has_collator else batch_for(trained, samples, classes)
        batch, output = trained.run_batch(collated)
        if is_logits(trained, output):
            for sample, logits in zip(samples, output, strict=True):
                yield {"filename": sample["filename"], **rank_classes(logits, classes)}
        else:
            for sample, record in zip(samples, make_records(batch, output, len(samples)), strict=True):
                yield {"filename": sample["filename"], **record}
    yield from failures


def group_into_batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Yield the samples in order, in lists of up to BATCH_SIZE consecutive samples of one image size."""
    for _, same_size_samples in groupby(samples, lambda sample: sample["image"].shape):
        while batch := list(islice(same_size_samples, BATCH_SIZE)):
            yield batch


def batch_for(trained: LoadedModel, samples: list[Sample], classes: tuple[str, ...]) -> Any:
    """Collate the samples into the kind of batch that the model takes.

    That is a dict, or an `(input, target)` pair if the builder has a `loss`.
    """
    batch = collate(samples)
    if isinstance(trained.model, Supervised):
        return [batch["image"], batch["label"]]
    if not classes:
        del batch["classes"]
    return batch


def is_logits(trained: LoadedModel, output: Any) -> bool:
    """Return whether `output` counts as raw logits: a (batch, classes) tensor, with no representer in use."""
    return not trained.representer and isinstance(output, Tensor) and output.ndim == 2


def rank_classes(logits: Tensor, classes: tuple[str, ...]) -> dict[str, Any]:
    """Return one sample's most likely `class`, its `probability`, and all `probabilities`, highest first.

    `classes` has the class names. If it is empty, the class indices are used as names.
    """
    probabilities = logits.float().softmax(0).tolist()
    if classes and len(classes) != len(probabilities):
        raise InputError(
            f"the model has {len(probabilities)} classes and the validation dataset {len(classes)}; "
            "list them all in its `classes`"
        )
    names = classes or map(str, range(len(probabilities)))
    ranking = sorted(zip(names, probabilities, strict=True), key=lambda pair: -pair[1])
    return {"class": ranking[0][0], "probability": ranking[0][1], "probabilities": dict(ranking)}
