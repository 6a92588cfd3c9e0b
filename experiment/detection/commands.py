"""`labrig predict` for a text detector."""

from concern.config.resolve import absolute
from concern.errors import InputError, raise_together
from concern.files import shown
from experiment.detection.detector import Detector
from experiment.detection.opening import open_detector
from experiment.detection.predicting import find_images, predict_files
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
    return Predictor(detector, orientation=arguments.orientation)


def predict(request: Request) -> None:
    arguments = request.arguments
    if not (places := request.inputs + (arguments.image_path or [])):
        raise InputError("name a checkpoint or an experiment, and then an image, a folder or a pattern")
    images, folder = find_images(places), absolute(arguments.result_dir)
    failures = predict_files(load_predictor(request), images, folder, arguments.json, arguments.visualize)
    if len(failures) < len(images):
        print(
            f"Wrote the results of {len(images) - len(failures)} of {len(images)} images to {shown(folder)}"
        )
    raise_together(f"{len(failures)} images could not be read:", failures)
