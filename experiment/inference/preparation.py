"""Finding out how an experiment's loader prepares an image, so that prediction can do the same to a file.

For built-in datasets, the checked plan says it all, and no data is opened. A dataset or a collator of the
user's may do more than its `processes` show. It is therefore built, and its first sample is compared with
what those processes alone make of the same image.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from concern.config.plan import Call
from concern.errors import InputError
from concern.imaging.uint8_array import with_floats
from concern.roles import Collator, Sample
from concern.seeding import CPU, generator, preserving_generators, seed_globals
from concern.tensors import to_device
from data.combined import DatasetView, locate_innermost
from data.dataset import ProcessedDataset
from data.files.images import read_image
from data.loading.fetcher import default_collate
from data.loading.loader import DataLoader
from data.processes.running import run_processes
from experiment.catalogue import is_built_in
from experiment.config import ExperimentConfig
from experiment.inference.loading import choose_loader
from experiment.inference.stored_config import settings_for

log = logging.getLogger("labrig")

# The mean difference that is allowed, as a share of the values' spread. Two JPEG decoders differ by less.
DECODER_TOLERANCE = 0.05


@dataclass(frozen=True)
class ImageInput:
    """How one task hands an image to its model, when only built-in code is involved.

    Args:
        task_class: The name of the task's class, whose argument `processes` the messages suggest.
        collate: Joins processed samples into a batch that has an `image`.
        labels: The other keys of a sample, with values for an image that has no labels.
        crops_files: Whether a sample may show only a part of the file that its `filename` names.
    """

    task_class: str
    collate: Collator
    labels: Mapping[str, Any]
    crops_files: bool = False

    @property
    def advice(self) -> str:
        return f"say how to prepare an image with `task: {{class: {self.task_class}, processes: […]}}`"


def datasets_in(plan: Any) -> Iterator[Call]:
    """Yield the datasets of a loader's plan, each before those that it wraps.

    The search ends at a dataset that has `processes`. A dataset inside that one, such as the pages from which
    lines are cut, only supplies material.
    """
    if isinstance(plan, dict | list | tuple):
        for item in plan.values() if isinstance(plan, dict) else plan:
            yield from datasets_in(item)
    elif isinstance(plan, Call):
        if is_subclass(plan.component, DataLoader) or (
            is_built_in(plan.component) and "loaders" in plan.arguments
        ):
            yield from datasets_in([plan.arguments.get("dataset"), plan.arguments.get("loaders")])
            return
        yield plan
        if not has_processes(plan):
            yield from datasets_in([*plan.arguments.values(), *plan.positional])


def is_subclass(component: Any, base: type) -> bool:
    return isinstance(component, type) and issubclass(component, base)


def has_processes(dataset: Call) -> bool:
    """Return whether a dataset passes its samples through `processes`, even if the file lists none."""
    lists_processes = isinstance(dataset.arguments.get("processes"), list | tuple)
    return lists_processes or is_subclass(dataset.component, ProcessedDataset)


def planned_processes(datasets: Sequence[Call], image_input: ImageInput) -> list[Any] | None:
    """Return the plans of the processes of the first dataset that has some, or None if no dataset has any."""
    holders = [dataset for dataset in datasets if has_processes(dataset)]
    if not holders:
        return None
    first, *later = [list(dataset.arguments.get("processes") or ()) for dataset in holders]
    if any(settings_for(processes) != settings_for(first) for processes in later):
        log.warning(
            f"the joined datasets have different `processes`, and those of the first ({holders[0].origin}) "
            f"are used; for others, {image_input.advice}"
        )
    return first


def declared_processes(task: Any) -> list[Any] | None:
    """Return the plans of the `processes` that the key `task` gives, or None if it gives none."""
    processes = task.arguments.get("processes") if isinstance(task, Call) else None
    return None if processes is None else list(processes)


def loader_processes(
    config: ExperimentConfig, image_input: ImageInput, checks_collator: bool = True
) -> list[Any] | None:
    """Return the plans of the usual loader's data processes, or None if its dataset has no `processes`.

    Raise InputError if the user's dataset or collator is seen to change the image in some other way. A caller
    that uses the loader's `collect_fn` itself turns `checks_collator` off.
    """
    loader = choose_loader(config)
    datasets = list(datasets_in(loader))
    processes = planned_processes(datasets, image_input)
    collator = loader.arguments.get("collect_fn") if loader and checks_collator else None
    parts = [*datasets, collator] if collator else datasets
    components = [part.component if isinstance(part, Call) else part for part in parts]
    if not datasets or all(map(is_built_in, components)):
        return processes
    users_parts = " and ".join(component.__name__ for component in components if not is_built_in(component))
    try:
        with preserving_generators():
            dry_run = DryRun(config, datasets, collator)
    except Exception as error:  # The data need not be on the machine that predicts.
        log.warning(
            f"labrig cannot check what {users_parts} does to an image, as it gives no sample: {error}"
        )
        return processes
    if not dry_run.is_explained_by_processes(image_input):
        raise InputError(
            f"{users_parts} changes an image in a way that no `processes` describe, so a file would be "
            f"prepared wrongly; move that step into the dataset's `processes`, or {image_input.advice}"
        )
    if dry_run.processes is None:
        return None
    plans = {id(built): plan for plan, built in config.construction.built.items()}
    return [plans.get(id(process)) or plan_of_object(process, datasets[0]) for process in dry_run.processes]


def plan_of_object(process: Any, dataset: Call) -> Call:
    """Return a plan for a data process that a dataset made itself, and that no experiment file names."""
    return Call(type(process), dataset.origin, dataset.path, ready_made=process)


class DryRun:
    """The loading of a dataset's first sample, with a record of what went into its processes.

    Attributes:
        processes: The built processes that the sample passed through, or None if the dataset has none.
        raw_sample: The sample as the first process got it, or None if that could not be recorded.
        sample: The sample as the dataset gave it.
        batch: That sample as the loader's collator made it into a batch.
    """

    def __init__(self, config: ExperimentConfig, datasets: Sequence[Call], collator: Any) -> None:
        build = config.construction.build
        dataset = build(datasets[0])
        holder_plan = next(filter(has_processes, datasets), None)
        holder = build(holder_plan) if holder_plan else dataset
        if isinstance(holder, DatasetView):
            holder, _ = locate_innermost(holder, 0)
        self.raw_sample: Sample | None = None
        self.processes: Sequence[Any] | None
        if isinstance(holder, ProcessedDataset):
            processes = holder.processes
            holder.processes = [self.record, *processes]
            try:
                self.sample = first_sample(dataset)
            finally:
                holder.processes = processes
            self.processes = None if self.raw_sample is None else processes
        else:
            self.sample = first_sample(dataset)
            self.processes = build(holder_plan.arguments["processes"]) if holder_plan else None
        collate = build(collator) or getattr(dataset, "collate", None) or default_collate
        self.batch = to_device(collate([copy.copy(self.sample)]), CPU)

    def record(self, sample: Sample) -> Sample:
        """Keep a copy of the sample. This is a data process that changes nothing."""
        self.raw_sample = copy.deepcopy(sample)
        seed_globals("dry run")  # A process may draw from the global generators.
        return sample

    def is_explained_by_processes(self, image_input: ImageInput) -> bool:
        """Return whether the processes and the task's own collation give the image that the loader gave."""
        loaded = image_in(self.batch)
        if not isinstance(loaded, torch.Tensor):
            return False
        for sample, processes in self.starting_points(image_input):
            try:
                with preserving_generators():
                    seed_globals("dry run")
                    processed = run_processes(processes, sample, sample.get("rng") or generator(0))
                batch = image_input.collate([{**image_input.labels, **with_floats(processed)}])
            except (InputError, KeyError, TypeError):  # The sample is not of the form that the task needs.
                continue
            if is_same_image(to_device(batch, CPU)["image"], loaded):
                return True
        return False

    def starting_points(self, image_input: ImageInput) -> Iterator[tuple[Sample, Sequence[Any]]]:
        """Yield the earliest forms of the sample that are known, each with the processes that come after it.

        The earliest is the image's file, read either way up. Without a file it is what the first process got,
        and failing that the finished sample, with which only the collator can be checked.
        """
        sample = self.raw_sample or self.sample
        if not isinstance(sample, Mapping):
            sample = {"image": image_in(sample)}
        images = images_in_file(sample.get("filename"))
        if image_input.crops_files:
            images = [image for image in images if image.shape[:2] == np.shape(sample.get("image", ()))[:2]]
        for image in images:
            start = {**image_input.labels, **(self.raw_sample or {}), "image": image}
            yield copy.deepcopy(start), self.processes or ()
        if not images:
            yield copy.deepcopy(dict(sample)), (self.processes or ()) if self.raw_sample else ()


def first_sample(dataset: Any) -> Any:
    """Return the first sample of a dataset with indices or of a stream, drawn with fixed random numbers."""
    seed_globals("dry run")
    return next(iter(dataset))


def image_in(sample_or_batch: Any) -> Any:
    """Return the `image` of a dict or the input of an `(input, target)` pair, or None for anything else."""
    if isinstance(sample_or_batch, Mapping):
        return sample_or_batch.get("image")
    return sample_or_batch[0] if isinstance(sample_or_batch, list | tuple) and sample_or_batch else None


def images_in_file(filename: Any) -> list[np.ndarray]:
    """Return a file's image both upright and as stored, or an empty list if `filename` names no image."""
    if not isinstance(filename, str | Path):
        return []
    try:
        return [read_image(Path(filename), "upright"), read_image(Path(filename), "stored")]
    except (InputError, OSError, ValueError):
        return []


def is_same_image(image: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two prepared images differ by no more than two decoders of one file would make them."""
    if image.shape != expected.shape:
        return False
    difference = (image.double() - expected.double()).abs().mean()
    return bool(difference <= DECODER_TOLERANCE * expected.double().std() + 1e-6)


def require_built_in(
    processes: Sequence[Any], is_allowed: Callable[[Any], bool], image_input: ImageInput
) -> None:
    """Raise InputError for a user's data process in training, unless `is_allowed` holds for its class.

    Without a validation loader, labrig leaves out training's augmentation. It cannot tell whether a process
    of the user's is such augmentation, or a step that every image needs.
    """
    for process in processes:
        component = component_of(process)
        if not (is_built_in(component) or is_allowed(component)):
            raise InputError(
                f"the experiment has no validation loader, and labrig cannot tell whether training's "
                f"{component.__name__} is only augmentation; add a loader, or {image_input.advice}"
            )


def component_of(plan: Any) -> Any:
    """Return the class or function that a process's plan stands for. A plain function is its own plan."""
    return plan.component if isinstance(plan, Call) else plan
