"""Finding the tokenizer or processor of a transformers model, to export it together with the model."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from concern.attributes import PathAndValue, held_objects, walk_objects
from concern.code_origin import is_library_instance, is_user_module
from concern.config.plan import Call, calls_in
from concern.errors import InputError
from experiment.inference.outside import behaviour_of
from experiment.inference.trained import LoadedModel
from experiment.provenance.local_files import TOKENIZER_NAME, tokenizer_calls

# These are transformers' base classes of preprocessors, each with its name in messages. A processor combines
# several of the other kinds.
KINDS = {
    "PreTrainedTokenizerBase": "tokenizer",
    "ImageProcessingMixin": "image processor",
    "FeatureExtractionMixin": "feature extractor",
    "ProcessorMixin": "processor",
}
# From a folder with none of these files, transformers makes an empty tokenizer without an error.
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MAX_SEARCHED_OBJECTS = 20_000
BILINEAR = 2  # This is the value of Pillow's `Resampling.BILINEAR`.


def kind_of(value: Any) -> str | None:
    """Return which kind of transformers preprocessor a value is, such as "tokenizer", or None if not one."""
    for class_name, kind in KINDS.items():
        if is_library_instance(value, "transformers", class_name):
            return kind
    return None


def find_preprocessors(trained: LoadedModel, loader: Call | None) -> list[Any]:
    """Return the tokenizer and processors that the experiment uses, at most one of each kind, for export.

    `loader` is a data loader's constructor call in the config. The objects that it builds are searched first,
    by type. If they hold no preprocessor, the other built components are searched, and then the global
    variables of the user's modules that define the loader's components. Raise InputError if the loader has a
    preprocessor that cannot be built.
    """
    calls = list(calls_in(loader))
    loader_parts, errors = [], {}
    for call in calls:
        try:
            loader_parts.append(trained.build(call))
        except (InputError, OSError) as error:  # A dataset may be missing here, and is not needed for this.
            errors[call] = error
    refuse_unbuilt(tokenizer_calls(loader), errors)
    modules = [sys.modules.get(getattr(call.component, "__module__", "")) for call in calls]
    variables = [value for module in filter(is_user_module, modules) for value in vars(module).values()]
    for roots in (loader_parts, trained.config.components(), variables):
        if preprocessors := preprocessors_in(roots):
            return preprocessors
    refuse_unbuilt([call for call in calls if any(map(TOKENIZER_NAME.search, call.arguments))], errors)
    return []


def refuse_unbuilt(calls: Iterable[Call], errors: Mapping[Call, Exception]) -> None:
    """Raise InputError if one of these constructor calls, which make or hold a preprocessor, has failed.

    `errors` maps each call that failed to its exception.
    """
    for call in calls:
        if call in errors:
            raise InputError(
                f"the folder needs the experiment's tokenizer or processor, but {call} cannot be built: "
                f"{errors[call]}"
            )


def preprocessors_in(roots: Iterable[Any]) -> list[Any]:
    """Return one tokenizer or processor of each kind among the objects `roots` and all that they contain.

    The result is in the order of KINDS. Raise InputError if two of the same kind differ, since an exported
    folder can hold only one.
    """

    def held_by(path: str, parent: Any) -> Iterable[PathAndValue]:
        """Return the children of `parent` to search. Preprocessors, modules and classes are not entered."""
        is_leaf = kind_of(parent) or isinstance(parent, torch.nn.Module | type | type(sys))
        return () if is_leaf else held_objects(path, parent)

    by_kind: dict[str, Any] = {}
    for _, value in walk_objects([("", root) for root in roots], held_by, max_objects=MAX_SEARCHED_OBJECTS):
        if not (kind := kind_of(value)):
            continue
        first = by_kind.setdefault(kind, value)
        if first is not value and settings_of(first) != settings_of(value):
            raise InputError(
                f"the data is prepared with two {kind}s that differ, and a folder holds only one; define the "
                f"model's {kind} once for all uses, or name a loader that has no other with --data"
            )
    return [by_kind[kind] for kind in KINDS.values() if kind in by_kind]


def settings_of(preprocessor: Any) -> Any:
    """Return a value that is equal for two preprocessors that turn an input into the same numbers."""
    if kind_of(preprocessor) == "tokenizer":
        return behaviour_of(preprocessor, ["An example, 1."])["tokens"], preprocessor.get_vocab()
    return preprocessor.to_json_string()


def tokenizer_among(preprocessors: Iterable[Any]) -> Any:
    """Return the first tokenizer among the preprocessors, looking inside processors too, or None."""
    for preprocessor in preprocessors:
        tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        if kind_of(tokenizer) == "tokenizer":
            return tokenizer
    return None


def published_preprocessors(name: str, revision: str | None) -> list[Any]:
    """Return a list with the tokenizer or processor of a model's folder or hub repository, or `[]`."""
    import transformers

    def has_file(file_name: str) -> bool:
        """Return whether the model's folder or hub repository has this file."""
        try:
            return bool(transformers.utils.cached_file(name, file_name, revision=revision))
        except (OSError, ValueError):
            return False

    has_processor = any(map(has_file, PROCESSOR_FILES))
    if any(map(has_file, TOKENIZER_FILES)):
        loaders = ["AutoProcessor" if has_processor else "AutoTokenizer"]
    else:
        loaders = ["AutoImageProcessor", "AutoFeatureExtractor"] if has_processor else []
    for loader in loaders:
        with suppress(Exception):  # A wrong Auto class or a missing library can raise any kind of error.
            return [getattr(transformers, loader).from_pretrained(name, revision=revision)]
    return []


def image_processors_for(preparation: Mapping[str, Any] | None) -> list[Any]:
    """Return a list with one transformers image processor that does an image classifier's preprocessing.

    `preparation` describes that preprocessing: the size, the channel order, and `mean` and `std` on a scale
    of 0 to 255. Its `resize` is "fill" for scaling the shorter side and then cropping the centre. The list is
    empty if `preparation` is None, or if transformers has no equivalent processor.
    """
    import transformers

    if not (
        preparation
        and preparation["channels"] == "RGB"
        and (preparation["resize"] != "fill" or preparation["width"] == preparation["height"])
    ):
        return []
    settings: dict[str, Any] = {"do_resize": bool(preparation["resize"]), "do_center_crop": False}
    size = {"height": preparation["height"], "width": preparation["width"]}
    if preparation["resize"] == "fill":
        settings |= {"size": {"shortest_edge": size["width"]}, "do_center_crop": True, "crop_size": size}
    elif preparation["resize"]:
        settings["size"] = size
    mean, std = ([value / 255 for value in preparation[key]] for key in ("mean", "std"))
    return [transformers.BitImageProcessor(image_mean=mean, image_std=std, resample=BILINEAR, **settings)]
