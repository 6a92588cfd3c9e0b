"""The settings that a detector needs for prediction, and the YAML spec that stores them in an export."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import yaml
from pydantic import TypeAdapter, ValidationError

from concern.config.markers import Role
from concern.config.plan import Call, Construction
from concern.errors import InputError
from concern.roles import ModelBuilder, Process, Representer
from data.detection.augment import AugmentDetectionData
from data.detection.augmenters import Pixels, ShortSide
from experiment.inference.exported import ExportedFile
from experiment.inference.opening import ModelSource
from experiment.inference.stored_config import (
    NeedsExperiment,
    check_stored_settings,
    lone_construction,
    settings_for,
)

SPEC_ENTRY = "labrig_spec"
FORMAT_ENTRY = "labrig_format"
SPEC_FORMAT = "1"


@dataclass(kw_only=True)
class SpecStructure:
    representer: Representer
    builder: Annotated[ModelBuilder, Role("builder", default="Builder")] | None = None


@dataclass(kw_only=True)
class Spec:
    """The keys of the YAML in an exported detector's metadata, which overrides can change."""

    structure: SpecStructure
    processes: Sequence[Process]


@dataclass(frozen=True)
class DetectorPlan:
    """The validated constructor calls of a detector's parts, from which those parts can be built.

    Args:
        builder: Builds the model. It is None for an ONNX file, which needs no PyTorch model.
        representer: Turns the model's map into regions.
        processes: The transforms that preprocess an image, in order.
    """

    builder: Call | None
    representer: Call
    processes: Sequence[Any]

    def build_parts(self, construction: Construction | None = None) -> tuple[list[Process], Any]:
        """Build and return `(processes, representer)`, the detector's preprocessing and postprocessing.

        Pass an experiment's `construction` to build them with that experiment's seed and flags.
        """
        construction = construction or lone_construction()
        return construction.build(list(self.processes)), construction.build(self.representer)

    def metadata(self) -> dict[str, str]:
        """Return the metadata entries that store this plan as YAML in an exported file."""
        structure = {"builder": settings_for(self.builder), "representer": settings_for(self.representer)}
        spec = {"structure": structure, "processes": settings_for(self.processes)}
        return {FORMAT_ENTRY: SPEC_FORMAT, SPEC_ENTRY: yaml.safe_dump(spec, sort_keys=False)}

    def with_short_side(self, side: Any) -> "DetectorPlan":
        """Return a copy that resizes an image's shorter side to `side`, or this plan if `side` is None."""
        if side is None:
            return self
        try:
            length = TypeAdapter(Pixels).validate_python(side)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].replace("Input", "it")
            raise InputError(f"--image-short-side (`short_side`) cannot be {side}: {problem}") from None
        origin, path = self.representer.origin, ("processes",)
        augmenter = Call(ShortSide, origin, path, {"size": length})
        resizer = Call(
            AugmentDetectionData, origin, path, {"augmenter_args": [augmenter], "only_resize": True}
        )
        return replace(
            self, processes=[resizer, *(process for process in self.processes if not is_resizer(process))]
        )


def is_resizer(process: Any) -> bool:
    """Return whether a planned process is an AugmentDetectionData, which `--image-short-side` replaces.

    Raise InputError for a subclass that overrides `compose` or `__call__`, since replacing it would silently
    drop that custom behaviour.
    """
    component = getattr(process, "component", None)
    if not (isinstance(component, type) and issubclass(component, AugmentDetectionData)):
        return False
    if (component.compose, component.__call__) != (
        AugmentDetectionData.compose,
        AugmentDetectionData.__call__,
    ):
        raise InputError(
            f"--image-short-side (`short_side`) would replace {component.__name__}, which may do more than "
            "resize; change that process's own arguments instead"
        )
    return True


def plan_from_spec(
    spec: dict[str, Any], source: ModelSource, users_names: Collection[str] = ()
) -> DetectorPlan:
    """Validate a weights file's detector settings (`spec`) with the user's overrides, and return the plan.

    `users_names` are the names of the user's classes in the original experiment. A built-in component with
    such a name is not used, since it would be the wrong class.
    """
    plans = check_stored_settings(
        spec, source.weights, source.overrides, source.shorthands, users_names, Spec
    )
    structure = plans["structure"].arguments
    return DetectorPlan(structure.get("builder"), structure["representer"], plans["processes"])


def read_spec(export: ExportedFile, with_builder: bool) -> dict[str, Any]:
    """Return the settings (`structure` and `processes`) stored in the metadata of an exported detector.

    The model's builder is included only if `with_builder` is true, since an ONNX file needs none.
    """
    if export.entries.get(FORMAT_ENTRY, SPEC_FORMAT) != SPEC_FORMAT:
        raise export.newer_error()
    roles = ("builder", "representer") if with_builder else ("representer",)
    try:
        spec = yaml.safe_load(export.entries[SPEC_ENTRY])
        structure = {key: value for key, value in spec["structure"].items() if key.startswith(roles)}
        processes = spec["processes"]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError):
        raise export.damage_error(SPEC_ENTRY) from None
    if not isinstance(processes, list):
        raise export.damage_error(SPEC_ENTRY)
    return {"structure": structure, "processes": processes}


def differences(export: ExportedFile, plan: DetectorPlan) -> list[str]:
    """Return phrases for a warning that say how an exported detector's settings differ from those in `plan`.

    The representer and the processes are compared. An example is "`thresh` 0.3, not 0.5".
    """
    spec = read_spec(export, with_builder=False)
    try:
        structure = check_stored_settings({"structure": spec["structure"]}, export.path)["structure"]
        exported_representer = settings_for(structure.arguments["representer"])
    except (NeedsExperiment, KeyError):
        exported_representer = spec["structure"].get("representer")
    exported, used = as_mapping(exported_representer), as_mapping(settings_for(plan.representer))
    phrases = [
        f"`{key}` {exported.get(key, 'as by default')}, not {used.get(key, 'the default')}"
        for key in exported | used
        if exported.get(key) != used.get(key)
    ]
    exported_processes = [canonical_process(process, export) for process in spec["processes"]]
    used_processes = settings_for(plan.processes)
    if exported_processes != used_processes:
        unmatched = [process for process in exported_processes if process not in used_processes]
        text = yaml.safe_dump(unmatched or exported_processes, default_flow_style=True, width=999).strip()
        phrases.append(f"in `processes`, {text}")
    return phrases


def as_mapping(component: Any) -> dict[str, Any]:
    """Return a component's settings as a dict, expanding a bare class name to `{"class": name}`."""
    return component if isinstance(component, dict) else {"class": component}


def canonical_process(settings: Any, export: ExportedFile) -> Any:
    """Return the settings of an exported file's data process in the canonical form of `settings_for`.

    Equivalent spellings then compare equal. A user's process cannot be validated here, so it is only
    shortened to its class name if it has no arguments.
    """
    try:
        return settings_for(check_stored_settings({"processes": [settings]}, export.path)["processes"][0])
    except NeedsExperiment:
        mapping = as_mapping(settings)
        return mapping if len(mapping) > 1 else mapping.get("class")
