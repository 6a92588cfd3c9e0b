"""The task that an experiment's components declare, for an experiment without the key `task`."""

import sys
from collections.abc import Iterable
from typing import Any

from concern.config.plan import Call
from concern.errors import InputError
from concern.seeding import CPU
from experiment.catalogue import is_built_in
from experiment.config import ExperimentConfig
from experiment.inference.loading import choose_loader
from experiment.inference.preparation import datasets_in, has_processes
from experiment.task import Task
from experiment.task_table import TASKS_OF_DATA_COMPONENTS, check_task_name, load_task_class
from structure.builder import Builder
from structure.joined import users_module

Declaration = str | type[Task]  # This is a task's name, or its class.


def declared_task(config: ExperimentConfig) -> Declaration | None:
    """Return the task that the experiment's components declare, or None if they declare none.

    The builder, the model, the representer and the measurer can declare it in the class attribute
    `labrig_task`. If none does, the built-in datasets and data processes of the default loader may imply it.
    As a last resort, the model is built and inspected.
    """
    if declaration := agreed_task(structure_declarations(config)):
        return declaration
    if declaration := agreed_task(data_declarations(config)):
        return declaration
    module = untrained_module(config)
    if declaration := agreed_task(class_declarations([type(module)])):
        return declaration
    # A model with `read_input` takes inputs other than prompts, such as the images of a captioning model.
    if hasattr(module, "read_input") or not (base := generating_base(module)):
        return None
    # An encoder-decoder's inputs are known to be prompts only if its validation generates text too.
    representer = getattr(config.settings.structure.representer, "component", None)
    return "language" if not base.config.is_encoder_decoder or hasattr(representer, "run_model") else None


def structure_declarations(config: ExperimentConfig) -> dict[Any, Declaration]:
    """Return the tasks that the builder, the model, the representer and the measurer declare, by class."""
    structure = config.settings.structure
    plans = (structure.builder, structure.representer, structure.measurer)
    components = [plan.component for plan in plans if isinstance(plan, Call)]
    if structure.builder.component is Builder:
        model = structure.builder.arguments["model"].component
        # What a function such as `from_pretrained` returns is known only once it has run.
        components.append(model if isinstance(model, type) else type(untrained_module(config)))
    return class_declarations(components)


def class_declarations(classes: Iterable[Any]) -> dict[Any, Declaration]:
    """Return the `labrig_task` of each class that has one, by class.

    Raise InputError if a `labrig_task` is neither a subclass of Task nor the name of a task.
    """
    declarations = {}
    for component in classes:
        declaration = getattr(component, "labrig_task", None)
        if declaration is None:
            continue
        if not (isinstance(declaration, type) and issubclass(declaration, Task)):
            try:
                declaration = check_task_name(str(declaration))
            except ValueError as error:
                raise InputError(f"{component.__name__}.labrig_task: {error}") from None
        declarations[component] = declaration
    return declarations


def data_declarations(config: ExperimentConfig) -> dict[Any, Declaration]:
    """Return the tasks that the default loader's datasets and data processes imply, by built-in class.

    For example, ClassFolders or a subclass of it gives `{ClassFolders: "classification"}`.
    """
    plans = []
    for dataset in datasets_in(choose_loader(config)):
        plans.append(dataset)
        if has_processes(dataset):
            plans += dataset.arguments.get("processes") or ()
    bases = [
        base for plan in plans if isinstance(plan, Call) for base in getattr(plan.component, "__mro__", ())
    ]
    return {
        base: TASKS_OF_DATA_COMPONENTS[base.__name__]
        for base in bases
        if is_built_in(base) and base.__name__ in TASKS_OF_DATA_COMPONENTS
    }


def agreed_task(declarations: dict[Any, Declaration]) -> Declaration | None:
    """Return the task on which all `declarations` agree, or None if there are no declarations.

    `declarations` maps a component's class to the task that it declares. Raise InputError if they disagree.
    """
    task_classes = {
        load_task_class(task) if isinstance(task, str) else task for task in declarations.values()
    }
    if len(task_classes) > 1:
        claims = ", and ".join(
            f"{component.__name__} is for `{getattr(task, '__name__', task)}`"
            for component, task in declarations.items()
        )
        raise InputError(
            f"the experiment's components disagree on its task: {claims}; choose with the key `task`"
        )
    return next(iter(declarations.values()), None)


def untrained_module(config: ExperimentConfig) -> Any:
    """Build and return the user's module without its trained weights, so that it can be inspected.

    The built-in Builder keeps its module, so prediction does not have to build the module a second time.
    """
    builder = config.settings.structure.builder
    if builder.component is Builder:
        return config.construction.build(builder).model
    return users_module(config.build_model_alone(CPU))


def generating_base(module: Any) -> Any:
    """Return the module, or its base under peft, if that is a generative model of transformers, or None."""
    # Importing these libraries takes seconds. If the module comes from one, it has been imported already.
    if "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel):
        module = module.get_base_model()
    if not (
        "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)
    ):
        return None
    return module if module.can_generate() else None
