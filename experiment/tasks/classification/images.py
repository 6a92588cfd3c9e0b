"""Classifying image files, each prepared as validation prepares its own."""

import logging
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import cv2
from torch import Tensor

from concern.config.plan import Call
from concern.errors import InputError, raise_together
from concern.imaging.pixels import described
from concern.imaging.uint8 import to_float
from concern.roles import Sample
from concern.seeding import generator
from data.classification.dataset import collate
from data.classification.folders import ClassFolders, class_folders
from data.classification.idx import IdxImages
from data.files.finding import find_images
from data.files.images import read_header, warn_if_dark
from data.files.pages import pages_of
from data.processes.geometry import ResizeToFill
from data.processes.normalize import NormalizeImage
from data.processes.running import run_processes
from experiment.inference.records import Recorder
from experiment.inference.request import Request
from experiment.inference.trained import Trained
from experiment.workflows.predict import nothing_to_predict, predicting

log = logging.getLogger("labrig")

BATCH_SIZE = 16


class Preparation:
    """What the validation dataset does to an image, and what it calls the classes."""

    def __init__(self, trained: Trained, plan: Call) -> None:
        self.processes = trained.build(plan.arguments.get("processes", ()))
        self.orientation = plan.arguments.get("orientation", "upright")
        exported = trained.onnx.facts.get("classes") if trained.onnx else None
        self.classes: tuple[str, ...] = tuple(exported or plan.arguments.get("classes") or ())
        self.size: tuple[int, int] | None = None  # of IDX images, whose processes need not resize
        try:
            if plan.component is IdxImages:
                dataset = trained.build(plan)
                self.classes, self.size = dataset.classes, (dataset.pixels.shape[2], dataset.pixels.shape[1])
            elif not self.classes:
                self.classes = tuple(class_folders(plan.arguments["folder"]))
        except InputError as error:
            lost = "images keep their size" if plan.component is IdxImages else "classes go by their numbers"
            log.warning(f"{lost}, since the dataset cannot be read: {error}")

    def sample(self, path: Path) -> Sample:
        read_header(path)  # it refuses a PDF, and several pages
        image = pages_of(path, self.orientation)[0].read()
        warn_if_dark(image, path)
        if self.size and image.shape[1::-1] != self.size:
            image = cv2.resize(image, self.size, interpolation=cv2.INTER_AREA)
        sample = {"image": image, "label": 0, "classes": self.classes, "filename": str(path)}
        return run_processes(self.processes, sample, generator(0))

    def description(self) -> dict[str, Any] | None:
        """None where only code can say what is done."""
        kinds = [type(one) for one in self.processes]
        if kinds == [NormalizeImage]:
            resize, size = "stretch" if self.size else None, self.size
        elif kinds == [ResizeToFill, NormalizeImage]:
            resize, size = "fill", self.processes[0].size
        else:
            return None
        width, height = size or (None, None)
        return {"resize": resize, "width": width, "height": height, **described(self.processes[-1].style)}


def dataset_plan(trained: Trained) -> Call | None:
    return next((plan for plan in trained.data_plans() if plan.component in (ClassFolders, IdxImages)), None)


def describe(trained: Trained) -> dict[str, Any]:
    """For an exported file: how to prepare an image, and the class of each logit."""
    if not (plan := dataset_plan(trained)):
        return {}
    preparation = Preparation(trained, plan)
    if not (description := preparation.description()):
        log.warning(
            "`preparation` in the file's metadata will be null, as plain settings cannot say "
            "what validation's `processes` do"
        )
    return {"preparation": description} | ({"classes": preparation.classes} if preparation.classes else {})


def classify_files(request: Request) -> None:
    failures: list[str] = []
    with predicting(request) as (trained, write):
        if not (request.inputs and (plan := dataset_plan(trained))):
            raise nothing_to_predict(trained.config, request.inputs)
        paths, preparation = find_images(request.inputs), Preparation(trained, plan)
        records_of = Recorder(trained)
        for samples in batches(paths, preparation, failures):
            collated = collate(samples)
            if not preparation.classes:
                del collated["classes"]
            batch, output = trained.run(collated)
            if trained.representer or not (isinstance(output, Tensor) and output.ndim == 2):
                records = records_of(batch, output, len(samples))
            else:
                rows = zip(samples, output.float().softmax(1).tolist(), strict=True)
                records = [
                    {"filename": one["filename"], **ranked(row, preparation.classes)} for one, row in rows
                ]
            for record in records:
                write(record)
    raise_together(f"{len(failures)} of {len(paths)} images could not be read:", failures)


def batches(paths: list[Path], preparation: Preparation, failures: list[str]) -> Iterator[list[Sample]]:
    """Of neighbours that have one size. An image that cannot be read is noted in `failures`."""

    def readable() -> Iterator[Sample]:
        for path in paths:
            try:
                yield to_float(preparation.sample(path))
            except InputError as error:
                failures.append(str(error))

    for _, alike in groupby(readable(), lambda sample: sample["image"].shape):
        while samples := list(islice(alike, BATCH_SIZE)):
            yield samples


def ranked(probabilities: list[float], classes: tuple[str, ...]) -> dict[str, Any]:
    if classes and len(classes) != len(probabilities):
        raise InputError(
            f"the model has {len(probabilities)} classes and the validation dataset {len(classes)}; "
            "list them all in its `classes`"
        )
    names = classes or map(str, range(len(probabilities)))
    pairs = sorted(zip(names, probabilities, strict=True), key=lambda pair: -pair[1])
    return {"class": pairs[0][0], "probability": pairs[0][1], "probabilities": dict(pairs)}
