"""Finding out how an experiment's loader preprocesses an image, so that prediction can do the same to a file.

For built-in datasets, the experiment's config is enough, and no data is opened. A user's dataset or collator
may do more than its `processes` (its list of transforms). It is therefore built, and its first sample is
compared with the result of running only those processes on the same image.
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
from data.loading.collating import default_collate
from data.loading.loader import DataLoader
from data.processes.running import run_processes
from experiment.catalogue import is_built_in
from experiment.config import ExperimentConfig
from experiment.inference.loading import choose_loader
from experiment.inference.stored_config import settings_for

log = logging.getLogger("labrig")

# The maximum mean difference between two images that count as the same, as a fraction of the pixels' standard
# deviation. Two JPEG decoders differ by less.
DECODER_TOLERANCE = 0.05


@dataclass(frozen=True)
class ImageInput:
    """How a built-in task turns a preprocessed image into a batch for its model.

    Args:
        task_class: The name of the task's class. Error messages suggest setting its argument `processes`.
        collate: Joins processed samples into a batch that has an `image`.
        labels: Placeholder values for the other keys of a sample, since an image to predict on has no labels.
        crops_files: Whether a sample's image may be only a crop of the file that its `filename` names.
    """

    task_class: str
    collate: Collator
    labels: Mapping[str, Any]
    crops_files: bool = False

    @property
    def advice(self) -> str:
        """The end of an error message, which tells the user how to declare the preprocessing."""
        return f"say how to prepare an image with `task: {{class: {self.task_class}, processes: […]}}`"


def datasets_in(plan: Any) -> Iterator[Call]:
    """Yield the constructor call of each dataset in a loader's plan, with wrappers before what they wrap.

    The search does not go inside a dataset that has `processes`. A dataset in there, such as the pages from
    which text lines are cropped, only supplies raw material.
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
    """Return whether a dataset's plan takes a list of transforms in `processes`, even an empty one."""
    lists_processes = isinstance(dataset.arguments.get("processes"), list | tuple)
    return lists_processes or is_subclass(dataset.component, ProcessedDataset)


def planned_processes(datasets: Sequence[Call], image_input: ImageInput) -> list[Any] | None:
    """Return the plans of the `processes` of the first dataset that takes any, or None if no dataset does.

    Prediction can preprocess an image in only one way, so warn if a later dataset has different processes.
    """
    processed_datasets = [dataset for dataset in datasets if has_processes(dataset)]
    if not processed_datasets:
        return None
    first, *later = [list(dataset.arguments.get("processes") or ()) for dataset in processed_datasets]
    if any(settings_for(processes) != settings_for(first) for processes in later):
        origin = processed_datasets[0].origin
        log.warning(
            f"the joined datasets have different `processes`, and those of the first ({origin}) "
            f"are used; for others, {image_input.advice}"
        )
    return first


def declared_processes(task: Any) -> list[Any] | None:
    """Return the plans of the `processes` under the experiment's key `task`, or None if it lists none.

    `task` is that key's value. Users list processes there to say explicitly how to preprocess an image.
    """
    processes = task.arguments.get("processes") if isinstance(task, Call) else None
    return None if processes is None else list(processes)


def loader_processes(
    config: ExperimentConfig, image_input: ImageInput, checks_collator: bool = True
) -> list[Any] | None:
    """Return the plans of the data processes (transforms) that the default loader applies to an image.

    The result is None if the loader's dataset has no `processes`. A user's dataset or collator is tested on
    one sample, and InputError is raised if it changes the image in a way that the processes do not reproduce.
    A caller that applies the loader's `collect_fn` itself passes `checks_collator=False`.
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
    # Map the process objects that the dataset really used back to their plans.
    plans = {id(built): plan for plan, built in config.construction.built.items()}
    return [plans.get(id(process)) or plan_of_object(process, datasets[0]) for process in dry_run.processes]


def plan_of_object(process: Any, dataset: Call) -> Call:
    """Wrap a data process that `dataset` created in its own code as a plan that builds to that object."""
    return Call(type(process), dataset.origin, dataset.path, ready_made=process)


class DryRun:
    """A test load of a dataset's first sample, to see whether its `processes` are all that changes an image.

    Attributes:
        processes: The built processes that the sample passed through, or None if the dataset has none.
        raw_sample: The sample before the first process, or None if it could not be recorded.
        sample: The sample as the dataset returned it.
        batch: The batch that the loader's collator made of that one sample.
    """

    def __init__(self, config: ExperimentConfig, datasets: Sequence[Call], collator: Any) -> None:
        """Load and collate a dataset's first sample, recording it before and after its transforms."""
        build = config.construction.build
        dataset = build(datasets[0])
        processed_plan = next(filter(has_processes, datasets), None)
        processed_dataset = build(processed_plan) if processed_plan else dataset
        if isinstance(processed_dataset, DatasetView):
            processed_dataset, _ = locate_innermost(processed_dataset, 0)
        self.raw_sample: Sample | None = None
        self.processes: Sequence[Any] | None
        if isinstance(processed_dataset, ProcessedDataset):
            processes = processed_dataset.processes
            processed_dataset.processes = [self.record, *processes]
            try:
                self.sample = first_sample(dataset)
            finally:
                processed_dataset.processes = processes
            self.processes = None if self.raw_sample is None else processes
        else:
            self.sample = first_sample(dataset)
            self.processes = build(processed_plan.arguments["processes"]) if processed_plan else None
        collate = build(collator) or getattr(dataset, "collate", None) or default_collate
        self.batch = to_device(collate([copy.copy(self.sample)]), CPU)

    def record(self, sample: Sample) -> Sample:
        """Keep a copy of the raw sample, and return the sample. This is inserted as the first process."""
        self.raw_sample = copy.deepcopy(sample)
        seed_globals("dry run")  # A process may draw from the global generators.
        return sample

    def is_explained_by_processes(self, image_input: ImageInput) -> bool:
        """Return whether running just the processes and the task's collator reproduces the loader's image.

        If not, the user's dataset or collator has a step that prediction would miss.
        """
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
        """Yield `(sample, processes still to run)` for each point from which to replay preprocessing.

        The best starting point is the image file, read with and without its EXIF rotation. Without a file, it
        is the sample recorded before the first process. Without that, it is the finished sample, so only the
        collator is tested.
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
    """Return the first sample of a map-style or iterable dataset, after seeding the global generators."""
    seed_globals("dry run")
    return next(iter(dataset))


def image_in(sample_or_batch: Any) -> Any:
    """Return the `image` of a dict or the input of an `(input, target)` pair, or None for anything else."""
    if isinstance(sample_or_batch, Mapping):
        return sample_or_batch.get("image")
    return sample_or_batch[0] if isinstance(sample_or_batch, list | tuple) and sample_or_batch else None


def images_in_file(filename: Any) -> list[np.ndarray]:
    """Return a file's image with and without its EXIF rotation, or `[]` if it is not a readable image."""
    if not isinstance(filename, str | Path):
        return []
    try:
        return [read_image(Path(filename), "upright"), read_image(Path(filename), "stored")]
    except (InputError, OSError, ValueError):
        return []


def is_same_image(image: torch.Tensor, expected: torch.Tensor) -> bool:
    """Return whether two preprocessed images are equal, apart from the small differences between decoders."""
    if image.shape != expected.shape:
        return False
    difference = (image.double() - expected.double()).abs().mean()
    return bool(difference <= DECODER_TOLERANCE * expected.double().std() + 1e-6)


def require_built_in(
    processes: Sequence[Any], is_allowed: Callable[[Any], bool], image_input: ImageInput
) -> None:
    """Raise InputError if the training loader's `processes` include a user's class that `is_allowed` rejects.

    Without a validation loader, prediction uses the training processes minus their augmentation. labrig
    cannot know whether a user's process is augmentation, or a step that every image needs.
    """
    for process in processes:
        component = component_of(process)
        if not (is_built_in(component) or is_allowed(component)):
            raise InputError(
                f"the experiment has no validation loader, and labrig cannot tell whether training's "
                f"{component.__name__} is only augmentation; add a loader, or {image_input.advice}"
            )


def component_of(plan: Any) -> Any:
    """Return the class or function that a process's plan calls. A plain function is returned unchanged."""
    return plan.component if isinstance(plan, Call) else plan
