"""The flags that tasks add to `labrig predict` and `labrig export`."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence

from concern.errors import InputError
from experiment.task import Option, Task
from experiment.task_table import built_in_task_classes, installed_task_classes


def task_classes(with_installed: bool) -> list[type[Task]]:
    """Return the built-in task classes, plus the importable ones of other packages if `with_installed`."""
    installed_classes = installed_task_classes() if with_installed else {}
    return [*built_in_task_classes().values(), *installed_classes.values()]


def add_task_options(parser: ArgumentParser, command: str, with_installed: bool) -> None:
    """Add each task's flags for `command` to the parser. Of tasks that share a flag, the first defines it.

    The parsed arguments get the attribute `task_options`, which maps each flag's name to that task's title
    and its Option. `with_installed` includes the tasks of other packages.
    """
    owners: dict[str, tuple[str, Option]] = {}
    for task_class in task_classes(with_installed):
        group = parser.add_argument_group(f"for {task_class.title}")
        for option in task_class.options.get(command, ()):
            if option.name in owners:
                continue
            try:
                group.add_argument(option.name, **option.keywords)
            except argparse.ArgumentError:  # `flags_for_task` reports this, if the task is ever used.
                continue
            owners[option.name] = task_class.title, option
    parser.set_defaults(task_options=owners)


def defaults_of(options: Iterable[Option]) -> dict[str, tuple[str, object]]:
    """Return `{flag name: (argparse dest, default value)}` for these options."""
    parser = ArgumentParser(add_help=False)
    keys = {option.name: parser.add_argument(option.name, **option.keywords).dest for option in options}
    defaults = parser.parse_args([])
    return {name: (key, getattr(defaults, key)) for name, key in keys.items()}


def refuse_other_options(task: Task | None, command: str, arguments: Namespace) -> None:
    """Raise InputError if the user gave a flag that belongs only to other tasks, since it would be ignored.

    If `task` is None, the flags of all tasks are refused.
    """
    allowed = {option.name for option in task.options.get(command, ())} if task else set()
    defaults = defaults_of(option for _, option in arguments.task_options.values())
    for name, (title, _) in arguments.task_options.items():
        key, default = defaults[name]
        if name in allowed or getattr(arguments, key) == default:
            continue
        if command == "predict" and arguments.data:
            raise InputError(f"{name} is only for {title} without --data; leave it out")
        fix = "name such a model first or set its `task`, or leave the flag out" if task else "leave it out"
        raise InputError(f"{name} is only for {title}; {fix}")


def flags_for_task(task: Task, command: str, arguments: Namespace) -> Namespace:
    """Return the parsed flags to pass to a task, adding defaults for its flags that the parser did not have.

    Raise InputError if the user gave another task's flag, or if one of this task's flags clashes with an
    existing flag.
    """
    refuse_other_options(task, command, arguments)
    values = dict(vars(arguments))
    options = task.options.get(command, ())
    defaults = defaults_of(options)
    for option in options:
        key, default = defaults[option.name]
        if option.name in arguments.task_options:
            is_taken = not are_alike([option, arguments.task_options[option.name][1]])
        else:
            is_taken = key in values
        if is_taken:
            raise InputError(
                f"{type(task).__name__} has the flag {option.name}, which already means something else for "
                f"`labrig {command}`; give it another name"
            )
        values.setdefault(key, default)
    return Namespace(**values)


def are_alike(options: Sequence[Option]) -> bool:
    """Return whether argparse would parse these flags in the same way. Their help texts may differ."""
    meanings = [option.keywords | {"help": None, "metavar": None} for option in options]
    return all(meaning == meanings[0] for meaning in meanings)
