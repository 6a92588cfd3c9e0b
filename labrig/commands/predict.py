from argparse import Namespace
from functools import partial
from pathlib import Path

from concern.config.compose import is_file
from concern.config.resolve import absolute
from concern.errors import InputError, raise_together
from concern.files import shown
from experiment.detection.detector import Detector, Source
from experiment.detection.predicting import find_images, predict_files
from experiment.distributed.devices import choose_device
from experiment.run.console import console, log
from labrig import flags
from labrig.commands.shared import is_experiment, load_recipe


def load_detector(arguments: Namespace, device: str, short_side: str | None = None) -> Detector:
    """`arguments.words` is a model or an experiment, and then overrides."""
    first = (arguments.config or arguments.words)[0]
    if is_experiment(first):
        recipe = load_recipe(arguments, flags.PREDICT)
        for warning in recipe.document.warnings:
            log.warning(str(warning))
        source = Source.of_recipe(recipe)
        return Detector(source, choose_device(device), short_side=short_side)
    values = flags.given(flags.PREDICT, arguments)
    if idle := [flag.long for flag in values if flag not in flags.OUTPUT]:
        raise InputError(f"{idle[0]} goes with an experiment file, but {first} is a model")
    overrides, shorthands = (
        [word for word in arguments.words if word != first],
        partial(flags.overrides_for, values),
    )
    return Detector(
        Source.of_weights(absolute(first)), choose_device(device), overrides, shorthands, short_side
    )


def run(arguments: Namespace) -> int:
    model, rest = ([], arguments.words) if arguments.config else (arguments.words[:1], arguments.words[1:])
    while rest and is_experiment(rest[0]) and not Path(rest[0]).is_dir():  # a folder holds images
        model, rest = [*model, rest[0]], rest[1:]
    overrides = [word for word in rest if "=" in word and not is_file(Path(word)) and not Path(word).is_dir()]
    places = [word for word in rest if word not in overrides] + (arguments.image_path or [])
    if not places or not (model or arguments.config):
        raise InputError("name a checkpoint or an experiment, and then an image, a folder or a pattern")
    arguments.words = [*model, *overrides]
    with console("info"):
        images, folder = find_images(places), absolute(arguments.result_dir)
        detector = load_detector(arguments, arguments.device, arguments.image_short_side)
        detector.speed_up()
        failures = predict_files(
            detector, images, folder, arguments.json, arguments.visualize, arguments.orientation
        )
    if len(failures) < len(images):
        print(
            f"Wrote the results of {len(images) - len(failures)} of {len(images)} images to {shown(folder)}"
        )
    raise_together(f"{len(failures)} images could not be read:", failures)
    return 0
