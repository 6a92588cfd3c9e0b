"""`labrig predict` for a text detector."""

import logging

import numpy as np

from concern.config.resolve import absolute
from concern.errors import InputError, raise_together
from concern.files import shown
from data.files.finding import find_images
from data.files.pages import DEFAULT_DPI, DOCUMENT_SUFFIXES
from experiment.inference.request import Request
from experiment.tasks.detection.detector import Detector
from experiment.tasks.detection.opening import open_detector
from experiment.tasks.detection.spec import Changes
from experiment.tasks.documents.outputs.folder import ResultFolder, formats_in
from experiment.tasks.documents.predicting import predict_files
from experiment.tasks.documents.predictor import Predictor

log = logging.getLogger("labrig")


def changes_of(request: Request) -> Changes:
    return Changes(request.overrides, request.shorthands, request.arguments.image_short_side)


def load_predictor(request: Request) -> Predictor:
    arguments = request.arguments
    if request.config:
        from experiment.tasks.detection.torch_detector import of_config

        detector: Detector = of_config(
            request.config, arguments.image_short_side, arguments.device
        ).speed_up()
    else:
        detector = open_detector(request.model, changes_of(request), arguments.device)
    if getattr(detector.representer, "dest", "binary") != "binary":
        detector.find([np.zeros((64, 64, 3), np.uint8)])  # if there is no such map, no image is to blame
    dpi = DEFAULT_DPI if arguments.dpi is None else arguments.dpi
    rescale = not arguments.no_rescale and arguments.image_short_side is None
    return Predictor(
        detector,
        recognizer=arguments.recognizer,
        dictionary=arguments.dictionary,
        turn=not arguments.no_turn,
        rescale=rescale,
        dpi=dpi,
        orientation=arguments.orientation,
        device=arguments.device,
    )


def listed(names: list[str]) -> str:
    return ", ".join(names[:9] + ["…"] * bool(names[9:]))


def predict(request: Request) -> None:
    arguments = request.arguments
    if not (places := request.inputs + (arguments.image_path or [])):
        raise InputError("name a checkpoint or an experiment, and then an image, a folder or a pattern")
    images, folder = find_images(places, DOCUMENT_SUFFIXES), absolute(arguments.result_dir)
    has_text = arguments.recognizer is not None
    if arguments.no_turn and not has_text:
        raise InputError("--no-turn goes with --recognizer; without one, no page is turned")
    formats = formats_in((arguments.format or []) + ["json"] * arguments.json, has_text)
    results = ResultFolder(
        folder, formats, has_text=has_text, overlays=arguments.visualize, crops=arguments.crops
    )
    outcome = predict_files(load_predictor(request), images, results)
    if arguments.dpi is not None and not outcome.has_pdf:
        log.warning("--dpi did nothing, since no PDF was read")
    if stale := results.left_over(images):
        log.warning(
            f"{shown(folder)} still holds what an earlier run wrote for these images, which may not match: "
            f"{listed(stale)}; delete that, or choose another --result-dir"
        )
    for writer in results.writers:
        if writer.kept:
            log.warning(
                f"{shown(writer.folder)} already has labels or images of these names, which may have been "
                f"corrected and were kept: {listed(writer.kept)}; for new ones, choose another --result-dir"
            )
    total = outcome.written + len(outcome.failures)
    if outcome.written:
        kept = ", except for the labels that were kept" if any(one.kept for one in results.writers) else ""
        print(f"Wrote the results of {outcome.written} of {total} images to {shown(folder)}{kept}")
    raise_together(f"{len(outcome.failures)} of {total} images could not be read:", outcome.failures)
