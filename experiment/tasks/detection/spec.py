"""The part of an experiment that prediction needs. It travels inside exported models."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import TypeAdapter, ValidationError

from concern.config.document import Overrides, Peek, load_document
from concern.config.mistakes import ConfigError
from concern.config.overrides import Override
from concern.config.plan import Construction
from concern.config.slots import Role
from concern.config.writing import as_yaml
from concern.errors import InputError
from concern.files import shown
from concern.roles import ModelBuilder, Process, Representer
from data.detection.augmenters import Pixels
from experiment.catalogue import new_registry
from experiment.inference.references import inlined

FORMAT = 1
DEFAULT_SHORT_SIDE = 736
RESIZER = "AugmentDetectionData"
FOR_TRAINING = ("MakeSegDetectionData", "MakeBorderMap")


@dataclass(kw_only=True)
class PredictionStructure:
    representer: Representer
    builder: Annotated[ModelBuilder, Role("builder", default="Builder")] | None = (
        None  # an ONNX file needs none
    )


@dataclass(kw_only=True)
class Prediction:
    """The root of a spec, as Experiment is of an experiment file."""

    structure: PredictionStructure
    processes: Sequence[Process]
    cmd: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Changes:
    """What the user asks for in place of a spec's own settings."""

    overrides: Overrides = ()
    shorthands: Callable[[Peek], Iterable[Override]] | None = None
    short_side: Any = None


def build_spec(
    spec: dict[str, Any], changes: Changes, carrier: Path | None
) -> tuple[Prediction, dict[str, Any]]:
    """The parts, and the spec as it was changed.

    `carrier` is the file of weights that the spec came in. Unlike an experiment file, it may name no code.
    """
    spec, registry = copy.deepcopy(spec), new_registry()
    if changes.short_side is not None:
        spec["processes"] = with_short_side(spec["processes"], changes.short_side)
    if carrier:
        spec = {key: spec[key] for key in ("structure", "processes", "cmd") if key in spec}
        registry.builtins_only = True
    try:
        document = load_document([spec], Prediction, registry, changes.overrides, changes.shorthands)
    except ConfigError as error:
        if not carrier or all(one.origin.source.is_override for one in error.mistakes):
            raise
        raise InputError(
            f"{shown(carrier)} needs more than labrig's built-in components "
            f"({error.mistakes[0].problem}); name its experiment file, and it with --resume"
        ) from None
    parts = Construction(lambda path: None, spec.get("cmd", {})).build(document.plan)
    return parts, yaml.safe_load(as_yaml(document.tree()))


def without_builder(spec: dict[str, Any]) -> dict[str, Any]:
    structure = {key: one for key, one in spec["structure"].items() if not key.startswith("builder")}
    return {**spec, "structure": structure}


def differences(exported: dict[str, Any], used: dict[str, Any]) -> list[str]:
    """In words, how two specs differ in their representers and processes."""
    representers = (spec["structure"].get("representer") for spec in (exported, used))
    theirs, ours = (one if isinstance(one, dict) else {"class": one} for one in representers)
    found = [
        f"`{key}` {theirs.get(key, 'as by default')}, not {ours.get(key, 'the default')}"
        for key in theirs | ours
        if theirs.get(key) != ours.get(key)
    ]
    if exported["processes"] != used["processes"]:
        own = [one for one in exported["processes"] if one not in used["processes"]] or exported["processes"]
        found.append(f"in `processes`, {yaml.safe_dump(own, default_flow_style=True, width=999).strip()}")
    return found


def metadata_for(spec: dict[str, Any]) -> dict[str, str]:
    return {"labrig_format": str(FORMAT), "labrig_spec": yaml.safe_dump(spec, sort_keys=False)}


def spec_in(metadata: dict[str, str] | None, path: Path) -> dict[str, Any] | None:
    if not metadata or "labrig_spec" not in metadata:
        return None
    if metadata.get("labrig_format") != str(FORMAT):
        raise InputError(f"{shown(path)} is from a newer labrig; upgrade to open it")
    try:
        spec = yaml.safe_load(metadata["labrig_spec"])
        if isinstance(spec["structure"], dict) and isinstance(spec["processes"], list):
            return spec
    except (yaml.YAMLError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"the `labrig_spec` in {shown(path)} is damaged; export the model again")


def spec_of(config_text: str) -> dict[str, Any]:
    """From the text of a resolved experiment: the model, the representer and validation's processes."""
    try:
        experiment = inlined(yaml.safe_load(config_text))
        structure = experiment["structure"]
        structure = {
            key: one for key, one in structure.items() if key.startswith(("builder", "representer")) and one
        }
        loaders = [(experiment.get(one) or {}).get("data_loaders") for one in ("evaluation", "validation")]
        if scored := next(filter(None, loaders), None):
            processes = processes_of(next(iter(scored.values())))
        else:
            trained = processes_of(experiment["train"]["data_loader"])
            normalize = [one for one in trained if class_of(one) == "NormalizeImage"]
            processes = with_short_side(["MakeICDARData", *normalize], DEFAULT_SHORT_SIDE)
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, IndexError, RecursionError):
        raise InputError(
            "this is not a text detector: its datasets have no `processes` to prepare an image"
        ) from None
    if not any(key.startswith("representer") for key in structure):
        raise InputError("prediction needs `structure.representer`, to turn the model's map into regions")
    kept: dict[str, Any] = {key: experiment[key] for key in ("package", "cmd") if key in experiment}
    return {
        **kept,
        "structure": structure,
        "processes": [one for one in processes if class_of(one) not in FOR_TRAINING],
    }


def processes_of(loader: dict[str, Any]) -> list[Any]:
    dataset = loader["dataset"]
    while "processes" not in dataset:  # a split or a join
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    return list(dataset["processes"])


def class_of(component: Any) -> Any:
    return component.get("class") if isinstance(component, dict) else component


def with_short_side(processes: list[Any], side: Any) -> list[Any]:
    try:
        TypeAdapter(Pixels).validate_python(side)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input", "it")
        raise InputError(f"--image-short-side (`short_side`) cannot be {side}: {problem}") from None
    resize = {"class": RESIZER, "augmenter_args": [["ShortSide", side]], "only_resize": True}
    return [resize, *(one for one in processes if class_of(one) != RESIZER)]
