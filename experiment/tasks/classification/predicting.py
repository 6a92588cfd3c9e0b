"""Classifying image files, with the same preprocessing as in validation."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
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
from experiment.tasks.classification.preparing import (
    ClassNames,
    built_in_dataset,
    find_class_names,
    find_preparation,
)
from structure.joined import Supervised

BATCH_SIZE = 16


def classify_inputs(
    trained: LoadedModel,
    inputs: list[str],
    declared_processes: Sequence[Process] | None,
    declared_names: Sequence[str] | None,
) -> Iterator[InputResult]:
    """Yield a dict of results for each image in `inputs`, and an InputError for each unreadable one.

    `declared_processes` and `declared_names` are the task's `processes` and `classes`, if the user set them.
    If neither those processes nor a built-in dataset says how to preprocess an image, the user's method
    `read_input` is used where there is one.
    """
    if not inputs:
        raise nothing_to_predict(trained.config)
    is_prepared_by_labrig = declared_processes is not None or built_in_dataset(trained)
    if not is_prepared_by_labrig and (read_input := trained.input_reader()):
        classes = find_class_names(trained, declared_names)

        def describe_output(output: Any) -> dict[str, Any]:
            return rank_classes(output[0], classes) if is_logits(trained, output) else {}

        yield from predict_words(trained, read_input, expand_inputs(inputs), describe_output)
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
                yield to_float(preparation.sample(path, classes.names))
            except InputError as error:
                failures.append(error)

    make_records = RecordMaker(trained)
    for samples in group_into_batches(readable_samples()):
        collated = trained.collate(samples) if has_collator else batch_for(trained, samples, classes.names)
        try:
            batch, output = trained.run_batch(collated)
        except RuntimeError as error:
            # Only the task's processes are new to the model. The dataset's processes have worked before.
            if declared_processes is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise rejected_image(samples[0], error) from error
        if is_logits(trained, output):
            for sample, logits in zip(samples, output, strict=True):
                yield {"filename": sample["filename"], **rank_classes(logits, classes)}
        else:
            for sample, record in zip(samples, make_records(batch, output, len(samples)), strict=True):
                yield {"filename": sample["filename"], **record}
    yield from failures


def expand_inputs(inputs: list[str]) -> list[str]:
    """Return the inputs for `read_input`, with each folder and each matching pattern replaced by its images.

    Every other input stays as it was typed, since `read_input` may take something other than a path.
    """
    words = []
    for word in inputs:
        path = os.path.expanduser(word)  # noqa: PTH111
        # Unlike pathlib, os.path and glob accept a string of any length.
        if os.path.isdir(path) or (glob.has_magic(path) and glob.glob(path, recursive=True)):  # noqa: PTH112, PTH207
            words += [str(image) for image in find_images([word])]
        else:
            words.append(word)
    return words


def rejected_image(sample: Sample, error: RuntimeError) -> InputError:
    """Return the error to report if the model raised `error` on a sample that the task's `processes` made."""
    return InputError(
        f"the model failed on {sample['filename']}, which `task.processes` made into a tensor of shape "
        f"{tuple(sample['image'].shape)}: {error}\n"
        "The processes get every image with 3 channels (BGR), even a grey one. Make them end with what the "
        "model takes, or remove them and give the dataset a method `read_input(path)`"
    )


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


def rank_classes(logits: Tensor, classes: ClassNames) -> dict[str, Any]:
    """Return one sample's most likely `class`, its `probability`, and all `probabilities`, highest first.

    If `classes` has no names, the class indices are used as names.
    """
    probabilities = logits.float().softmax(0).tolist()
    if classes.names and len(classes.names) != len(probabilities):
        raise InputError(
            f"the model has {len(probabilities)} classes, but {classes.source} names {len(classes.names)}; "
            "list one name for each with `task: {class: classification, classes: […]}`"
        )
    names = classes.names or map(str, range(len(probabilities)))
    ranking = sorted(zip(names, probabilities, strict=True), key=lambda pair: -pair[1])
    return {"class": ranking[0][0], "probability": ranking[0][1], "probabilities": dict(ranking)}
