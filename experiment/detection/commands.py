"""`labrig predict` for a text detector."""

from concern.config.resolve import absolute
from concern.errors import InputError, raise_together
from concern.files import shown
from experiment.detection.detector import Detector
from experiment.detection.opening import open_detector
from experiment.detection.predicting import ResultFolder, find_images, predict_files
from experiment.detection.predictor import Predictor
from experiment.detection.spec import Changes
from experiment.inference.request import Request


def changes_of(request: Request) -> Changes:
    return Changes(request.overrides, request.shorthands, request.arguments.image_short_side)


def load_predictor(request: Request) -> Predictor:
    arguments = request.arguments
    if request.recipe:
        from experiment.detection.torch_detector import of_recipe

        detector: Detector = of_recipe(
            request.recipe, arguments.image_short_side, arguments.device
        ).speed_up()
    else:
        detector = open_detector(request.model, changes_of(request), arguments.device)
    rescale = not arguments.no_rescale and arguments.image_short_side is None
    return Predictor(detector, rescale=rescale, dpi=arguments.dpi, orientation=arguments.orientation)


def predict(request: Request) -> None:
    arguments = request.arguments
    if not (places := request.inputs + (arguments.image_path or [])):
        raise InputError("name a checkpoint or an experiment, and then an image, a folder or a pattern")
    images, folder = find_images(places), absolute(arguments.result_dir)
    results = ResultFolder(folder, arguments.json, arguments.visualize, arguments.crops)
    outcome = predict_files(load_predictor(request), images, results)
    if outcome.written:
        total = outcome.written + len(outcome.failures)
        print(f"Wrote the results of {outcome.written} of {total} images to {shown(folder)}")
    raise_together(f"{len(outcome.failures)} images could not be read:", outcome.failures)
