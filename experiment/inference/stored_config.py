"""Settings that are stored inside a checkpoint or an exported file. They may name only built-in components.

A weights file may come from anyone, so no code that it names is imported.
"""

import ast
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath
from typing import Annotated, Any

import yaml

from concern.config import limits
from concern.config.document import Overrides, Peek, load_document
from concern.config.markers import Role
from concern.config.mistakes import ConfigError
from concern.config.nodes import SecretText
from concern.config.overrides import Override
from concern.config.plan import Call, Construction
from concern.config.signature import signature_of
from concern.config.syntax import REFERENCE, escape
from concern.config.value_types import ComponentType
from concern.errors import InputError
from concern.files import display_path
from concern.roles import Collator, Dataset, ModelBuilder, Process, Representer
from experiment.catalogue import built_in_components, is_built_in, new_registry
from experiment.provenance.code_folder import copies_of
from experiment.run.folder import run_of
from experiment.task import Task
from experiment.task_table import BUILT_IN_TASKS

log = logging.getLogger("labrig")

# It returns the overrides that a command's flags are short for.
Shorthands = Callable[[Peek], Iterable[Override]]

MAX_PACKAGE_BYTES = 16 << 20


@dataclass(kw_only=True)
class StoredStructure:
    builder: Annotated[ModelBuilder, Role("builder", default="Builder")] | None = None
    representer: Representer | None = None


@dataclass(kw_only=True)
class StoredSettings:
    """The schema of the top-level keys that prediction can read from a weights file.

    It has the role that Experiment has for an experiment file.
    """

    structure: StoredStructure | None = None
    processes: list[Process] | None = None
    dataset: Dataset | None = None
    collect_fn: Collator | None = None
    task: Annotated[Task, Role("task")] | None = None


class NeedsExperiment(InputError):
    """A file of weights names a component that is not built in, which only its experiment may import."""

    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(
            f"{display_path(file)} needs more than labrig's built-in components ({problem}); "
            "name its experiment file, and it with --resume"
        )


def check_stored_settings(
    settings: Mapping[str, Any],
    file: Path,
    overrides: Overrides = (),
    shorthands: Shorthands | None = None,
    users_names: Collection[str] = (),
    root: type = StoredSettings,
) -> dict[str, Any]:
    """Validate settings from a weights file, and return the plan (the constructor calls) for each key.

    Raise NeedsExperiment if they are not valid with built-in components alone, or ConfigError if only the
    user's overrides are at fault.

    Args:
        settings: Values for the keys that `root` declares.
        file: The file of weights, for messages.
        overrides: The user's changes to the settings.
        shorthands: Returns the overrides that the command's flags are short for.
        users_names: The names of the user's classes in the original experiment. A built-in component with
            such a name is not used, since it would be the wrong class.
        root: The dataclass that declares the keys.
    """
    registry = new_registry()
    registry.builtins = {name: place for name, place in registry.builtins.items() if name not in users_names}
    registry.task_names = lambda: [name for name in BUILT_IN_TASKS if name not in users_names]
    registry.builtins_only = True
    try:
        return load_document([settings], root, registry, overrides, shorthands).plan.arguments
    except ConfigError as error:
        if all(mistake.origin.source.is_override for mistake in error.mistakes):
            raise
        raise NeedsExperiment(file, error.mistakes[0].problem) from None


def lone_construction() -> Construction:
    """Return a Construction that builds objects from a weights file's plans, with no seeding and no flags."""
    return Construction(lambda path: None, {})


def settings_for(plan: Any) -> Any:
    """Convert a plan (a tree of constructor calls) back into plain YAML values, to store in an exported file.

    A call becomes `{"class": name, **arguments}`, or just the name if it has no arguments. For built-in
    components, `check_stored_settings` turns the result into the same plan again.
    """
    if isinstance(plan, Call):
        name = stored_name(plan.component, plan.name)
        if plan.ready_made is not None:
            return {"class": name, "ready_made": True}
        return {"class": name, **argument_settings(plan)} if plan.arguments else name
    if isinstance(plan, dict):
        return {key: settings_for(value) for key, value in plan.items()}
    if isinstance(plan, list | tuple | set | frozenset):
        return [settings_for(item) for item in plan]
    if isinstance(plan, SecretText):
        return plan.stored_text
    if isinstance(plan, str | PurePath):
        return escape(str(plan))
    if plan is None or type(plan) in (bool, int, float):
        return plan
    return stored_name(plan, plan.__name__) if hasattr(plan, "__name__") else str(plan)


def argument_settings(call: Call) -> dict[str, Any]:
    """Return the arguments of a constructor call as plain YAML values.

    A nested component gets no `class` key if the parameter's type annotation already names exactly that
    class.
    """
    parameters = signature_of(call.component).parameters
    settings = {}
    for key, value in call.arguments.items():
        accepted_types = parameters[key].accepted_types if key in parameters else ()
        implied_classes = [
            accepted.wanted for accepted in accepted_types if isinstance(accepted, ComponentType)
        ]
        is_implied = isinstance(value, Call) and value.component in implied_classes
        settings[key] = argument_settings(value) if is_implied else settings_for(value)
    return settings


def stored_name(component: Any, name: str) -> str:
    """Return the name under which a component is stored in an exported file.

    A user's class with the name of a built-in one is prefixed with its module, so that the two are not
    confused.
    """
    if name in built_in_components() and not is_built_in(component):
        return f"{component.__module__}.{name}"
    return name


class StoredConfig:
    """The resolved experiment that is stored inside a checkpoint.

    Each part is validated only when it is needed, so a user's class in another part does no harm.

    Args:
        config_text: The experiment as YAML.
        file: The checkpoint, for messages.
    """

    def __init__(self, config_text: str, file: Path) -> None:
        """Parse the experiment's YAML that the checkpoint `file` holds. Raise InputError if it is damaged."""
        self.file = file
        try:
            self.tree = inline_references(yaml.safe_load(config_text))
            self.packages = [str(package) for package in self.tree.get("package", ())]
            self.structure = dict(self.tree["structure"])
            self.loader, self.is_training_loader = default_loader(self.tree)
        except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"the experiment in {display_path(file)} is damaged; name its experiment file, "
                "and it with --resume"
            ) from None
        self.names_by_package = {package: names_in_package(package, file) for package in self.packages}
        self.users_names = {name for names in self.names_by_package.values() for name in names or ()}

    def check(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Validate some of this experiment's settings, and return the plan of calls for each key."""
        return check_stored_settings(settings, self.file, users_names=self.users_names)

    def structure_settings(self, *roles: str) -> dict[str, Any]:
        """Return the settings under `structure` for these roles.

        For example, the role "builder" selects both `builder` and `builder_args`.
        """
        return {key: value for key, value in self.structure.items() if key.startswith(roles) and value}

    def structure_plan(self, role: str) -> Call | None:
        """Return the plan of the `builder` or the `representer`, or None if the experiment has none."""
        settings = self.structure_settings(role)
        return self.check({"structure": settings})["structure"].arguments[role] if settings else None

    def task_plan(self) -> Call | str | None:
        """Return the value of the key `task`: a name, the plan of a built-in task, or None."""
        task = self.tree.get("task")
        if task is None or (isinstance(task, str) and task not in built_in_components()):
            return task
        return self.check({"task": task})["task"]

    def loader_plans(self) -> dict[str, Any]:
        """Return the plans of the default loader's `dataset` and, if it has one, its `collect_fn`."""
        keys = [key for key in self.loader if key.startswith(("dataset", "collect_fn")) and self.loader[key]]
        return self.check({key: self.loader[key] for key in keys})

    def warn_of_unread_packages(self) -> None:
        """Warn of each `package` (the user's code) that the experiment lists but that cannot be read here.

        It may have defined a class with a built-in name, in which case the built-in class would be the wrong
        one.
        """
        for package, names in self.names_by_package.items():
            if names is None:
                log.warning(
                    f"{display_path(self.file)} was trained with the package {package}, and is used without "
                    "it. If that has a class with the name of a built-in one, name the experiment file, and "
                    "this with --resume"
                )


def inline_references(experiment: dict[str, Any]) -> dict[str, Any]:
    """Return a resolved experiment in which each reference `^name` is replaced by its entry under `define`.

    The key `define` is removed from the argument. Raise InputError if the result would be too large.
    """
    definitions = {definition.pop("name"): definition for definition in experiment.pop("define", ())}
    visits = count()

    def inline(value: Any) -> Any:
        if next(visits) > 2 * limits.VALUES:
            raise InputError(f"the experiment expands to more than {limits.VALUES:,} values")
        if isinstance(value, dict):
            return {key: inline(item) for key, item in value.items()}
        if isinstance(value, list):
            return [inline(item) for item in value]
        reference = REFERENCE.fullmatch(value) if isinstance(value, str) else None
        return inline(definitions[reference[2]]) if reference and reference[1] == "^" else value

    return inline(experiment)


def default_loader(experiment: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the settings of the loader that prediction imitates, and whether it is the training loader.

    It is the first loader under `evaluation`, or else the first under `validation`, or else the training
    loader.
    """
    for section in ("evaluation", "validation"):
        if loaders := (experiment.get(section) or {}).get("data_loaders"):
            return dict(next(iter(loaders.values()))), False
    return dict((experiment.get("train") or {}).get("data_loader") or {}), True


def names_in_package(package: str, checkpoint: Path) -> set[str] | None:
    """Return the names that a `package` file defined for a checkpoint, or None if it cannot be read.

    The copies in the checkpoint's run folder tell, or else the file as it is today.
    """
    run = run_of(checkpoint)
    copies = copies_of(run, Path(package)) if run else []
    name_sets = [names for file in copies or [Path(package)] if (names := names_defined_in(file)) is not None]
    return set().union(*name_sets) if name_sets else None


def names_defined_in(file: Path) -> set[str] | None:
    """Return the names of a Python file's classes and functions, or None if the file is unreadable.

    The file is parsed, but not run. In an experiment, a user's class takes precedence over a built-in class
    of the same name. Knowing these names prevents opening a checkpoint with the built-in class by mistake.
    """
    try:
        if not (file.suffix == ".py" and file.is_file()) or file.stat().st_size > MAX_PACKAGE_BYTES:
            return None
        module = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom) and node.level:  # A package's own modules count as the package.
            names.update(alias.asname or alias.name for alias in node.names)
    return names
