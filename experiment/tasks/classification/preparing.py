"""Finding a classifier's image preprocessing and class names, by default from its validation dataset."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2

from concern.config.plan import Call
from concern.errors import InputError
from concern.files import display_path
from concern.imaging.pixels import describe_style
from concern.roles import Process, Sample
from concern.seeding import generator
from data.classification.dataset import collate
from data.classification.folders import ClassFolders, class_folders
from data.classification.idx import IdxImages
from data.files.images import Orientation, read_header, warn_if_dark
from data.files.pages import pages_of
from data.processes.geometry import ResizeToFill
from data.processes.normalize import NormalizeImage
from data.processes.running import run_processes
from experiment.catalogue import is_built_in
from experiment.inference.loading import choose_loader
from experiment.inference.preparation import ImageInput, datasets_in, is_subclass, loader_processes
from experiment.inference.trained import LoadedModel
from experiment.workflows.predict import trained_class_names

log = logging.getLogger("labrig")

IMAGE_INPUT = ImageInput("ImageClassification", collate, {"label": 0, "classes": (), "filename": ""})


@dataclass
class Preparation:
    """The preprocessing that turns an image file into a classifier's sample.

    Args:
        processes: The transforms to apply to the sample.
        size: The width and height to which the image is stretched first, or None to leave its size.
        orientation: Whether the file's EXIF rotation is applied.
    """

    processes: Sequence[Process]
    size: tuple[int, int] | None = None
    orientation: Orientation = "upright"

    def sample(self, path: Path, classes: tuple[str, ...]) -> Sample:
        """Return the processed sample for an image file, or raise InputError if that cannot be read."""
        read_header(path)  # This refuses a PDF, and a file of several pages.
        image = pages_of(path, self.orientation)[0].read()
        warn_if_dark(image, path)
        if self.size and image.shape[1::-1] != self.size:
            image = cv2.resize(image, self.size, interpolation=cv2.INTER_AREA)
        sample = {"image": image, "label": 0, "classes": classes, "filename": str(path)}
        return run_processes(self.processes, sample, generator(0))

    def description(self) -> dict[str, Any] | None:
        """Return the resizing and the normalisation as JSON values, for an exported file's metadata.

        The result is None unless the processes are just NormalizeImage, or ResizeToFill and then
        NormalizeImage.
        """
        processes: Sequence[Any] = self.processes
        process_classes = [type(process) for process in processes]
        if process_classes == [NormalizeImage]:
            resize, size = "stretch" if self.size else None, self.size
        elif process_classes == [ResizeToFill, NormalizeImage]:
            resize, size = "fill", processes[0].size
        else:
            return None
        width, height = size or (None, None)
        return {"resize": resize, "width": width, "height": height, **describe_style(processes[-1].style)}


def built_in_dataset(trained: LoadedModel) -> Call | None:
    """Return the plan of the default loader's ClassFolders or IdxImages dataset (or a subclass), or None."""
    for dataset in datasets_in(choose_loader(trained.config)):
        if is_subclass(dataset.component, ClassFolders) or is_subclass(dataset.component, IdxImages):
            return dataset
    return None


def find_preparation(
    trained: LoadedModel, declared_processes: Sequence[Process] | None, checks_collator: bool = True
) -> Preparation:
    """Return the image preprocessing: the task's `declared_processes`, or else the default loader's.

    Raise InputError if there are neither. With `checks_collator`, also raise if a user's `collect_fn` changes
    the images.
    """
    if declared_processes is not None:
        return Preparation(declared_processes)
    plans = loader_processes(trained.config, IMAGE_INPUT, checks_collator)
    if plans is None:
        raise InputError(
            f"the dataset has no `processes` that prepare an image file; {IMAGE_INPUT.advice}, "
            "or give the dataset a method `read_input(path)` that returns a sample"
        )
    processes = trained.build(plans)
    dataset = built_in_dataset(trained)
    if dataset is None:
        return Preparation(processes)
    if is_subclass(dataset.component, ClassFolders):
        return Preparation(processes, orientation=dataset.arguments.get("orientation", "upright"))
    try:
        pixels = trained.build(dataset).pixels
    except InputError as error:
        if any(isinstance(process, ResizeToFill) for process in processes):
            return Preparation(processes)
        raise InputError(
            f"the size of the model's images is unknown, since the dataset cannot be read ({error}); "
            f"{IMAGE_INPUT.advice}, starting with ResizeToFill"
        ) from None
    # All images of an IDX dataset, such as MNIST, have one size, so its processes may lack a resizing step.
    return Preparation(processes, size=(pixels.shape[2], pixels.shape[1]))


class ClassNames(NamedTuple):
    """A classifier's class names, which may be empty, and their `source` in words for an error message."""

    names: tuple[str, ...]
    source: str


def find_class_names(trained: LoadedModel, declared_names: Sequence[str] | None) -> ClassNames:
    """Return the class names: the task's `declared_names`, or else an ONNX file's, a run's or a dataset's.

    If none of those has any, warn and return no names.
    """
    if declared_names:
        return ClassNames(tuple(declared_names), "`task.classes`")
    onnx = trained.source.onnx
    if onnx and (names := onnx.facts.get("classes")):
        return ClassNames(tuple(names), f"the metadata of {display_path(onnx.path)}")
    if names := trained_class_names(trained):
        return ClassNames(names, "the training data")
    try:
        names = dataset_class_names(trained)
    except (InputError, OSError) as error:
        log.warning(f"classes go by their numbers, since the dataset cannot be read: {error}")
        return ClassNames((), "the dataset")
    if not names:
        log.warning(
            "classes go by their numbers; name them with `task: {class: classification, classes: […]}`"
        )
    return ClassNames(tuple(map(str, names)), "the dataset")


def dataset_class_names(trained: LoadedModel) -> Sequence[Any]:
    """Return the `classes` of the default loader's dataset, or an empty list if it does not name them."""
    dataset = built_in_dataset(trained)
    if dataset and is_built_in(dataset.component):
        if names := dataset.arguments.get("classes"):
            return names
        if dataset.component is ClassFolders:  # Listing the folders is enough, and reads no image.
            return class_folders(dataset.arguments["folder"])
    for plan in [dataset] if dataset else datasets_in(choose_loader(trained.config)):
        names = getattr(trained.build(plan), "classes", None)
        if isinstance(names, list | tuple):
            return names
    return []


def export_facts(
    trained: LoadedModel, declared_processes: Sequence[Process] | None, declared_names: Sequence[str] | None
) -> dict[str, Any]:
    """Return an exported classifier's metadata: its image preprocessing (`preparation`) and `classes`."""
    try:
        description = find_preparation(trained, declared_processes).description()
    except InputError:  # The file is still useful to a user who knows how to preprocess the images.
        description = None
    if description is None:
        log.warning(
            "`preparation` in the file's metadata will be null, as plain settings cannot say "
            "what validation's `processes` do"
        )
    facts: dict[str, Any] = {"preparation": description}
    if names := find_class_names(trained, declared_names).names:
        facts["classes"] = names
    return facts
