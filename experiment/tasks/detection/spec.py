"""The part of an experiment that a detector needs to predict, and its form in an exported file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import yaml
from pydantic import TypeAdapter, ValidationError

from concern.config.plan import Call, Construction
from concern.config.slots import Role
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
    """The checked plans of a detector's parts.

    Args:
        builder: Builds the model. It is None for an ONNX file, which needs none.
        representer: Turns the model's map into regions.
        processes: Prepare an image, in order.
    """

    builder: Call | None
    representer: Call
    processes: Sequence[Any]

    def build_parts(self, construction: Construction | None = None) -> tuple[list[Process], Any]:
        """Return the built processes and the built representer.

        An experiment gives its own `construction`.
        """
        construction = construction or lone_construction()
        return construction.build(list(self.processes)), construction.build(self.representer)

    def metadata(self) -> dict[str, str]:
        """Return the metadata entries in which an exported file carries this plan."""
        structure = {"builder": settings_for(self.builder), "representer": settings_for(self.representer)}
        spec = {"structure": structure, "processes": settings_for(self.processes)}
        return {FORMAT_ENTRY: SPEC_FORMAT, SPEC_ENTRY: yaml.safe_dump(spec, sort_keys=False)}

    def with_short_side(self, side: Any) -> "DetectorPlan":
        """Return a plan that scales an image's shorter side to `side`, or this plan if `side` is None."""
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
    """Return whether a process's plan is that of an AugmentDetectionData, which a forced size replaces.

    Raise InputError for a subclass that changes what it does to a sample, since replacing it would drop that
    too.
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
    """Check a spec that came in the source's file, with the source's overrides, and return its plan.

    `users_names` are names that stood for the user's classes in the experiment, even if a built-in has them.
    """
    plans = check_stored_settings(
        spec, source.weights, source.overrides, source.shorthands, users_names, Spec
    )
    structure = plans["structure"].arguments
    return DetectorPlan(structure.get("builder"), structure["representer"], plans["processes"])


def read_spec(export: ExportedFile, with_builder: bool) -> dict[str, Any]:
    """Return the spec in the metadata of a detector that labrig exported, with or without its builder."""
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
    """Return in words how an exported file's representer and processes differ from those of a plan."""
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
    """Return a component's settings as a mapping, even if they are only the name of its class."""
    return component if isinstance(component, dict) else {"class": component}


def canonical_process(settings: Any, export: ExportedFile) -> Any:
    """Return a built-in process's settings in the spelling of `settings_for`, so they can be compared."""
    try:
        return settings_for(check_stored_settings({"processes": [settings]}, export.path)["processes"][0])
    except NeedsExperiment:
        mapping = as_mapping(settings)
        return mapping if len(mapping) > 1 else mapping.get("class")
