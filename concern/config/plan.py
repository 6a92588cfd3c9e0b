"""The plan, which is a checked experiment as a tree of constructor calls, and building objects from it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from concern.config.nodes import KeyPath, Origin
from concern.config.registry import Component
from concern.config.signature import takes_flags
from concern.errors import InputError


@dataclass(eq=False)
class Call:
    component: Component
    origin: Origin
    path: KeyPath
    arguments: dict[str, Any] = field(default_factory=dict)
    positional: list[Any] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)  # of the arguments
    partial: bool = False  # the caller supplies the remaining arguments
    ready_made: Any = None  # the object itself, if Python code gave one; it is then not built

    def __str__(self) -> str:
        return f"{self.origin}: {'.'.join(self.path) or 'the experiment'} ({self.component.__name__})"

    def place_of(self, complaint: str) -> str:
        """Where to report an error: at the path argument that its message names, or else at the component."""
        paths = {key: value for key, value in self.arguments.items() if isinstance(value, PurePath)}
        named = [key for key, value in paths.items() if str(value) in complaint]
        return f"{self.origins[named[0]]}: {'.'.join([*self.path, *named])}" if len(named) == 1 else str(self)


class Construction:
    """Makes each call once, so a definition is one object wherever it is used.

    Args:
        before: Called just before each constructor, with the component's key path.
        flags: Passed as `cmd` to DB-style components.
    """

    def __init__(self, before: Callable[[KeyPath], None], flags: dict[str, Any]) -> None:
        self.before = before
        self.flags = flags
        self.built: dict[Call, Any] = {}

    def build(self, plan: Any) -> Any:
        if isinstance(plan, Call):
            if plan not in self.built:
                self.built[plan] = self.call(plan)
            return self.built[plan]
        if type(plan) is dict:
            return {key: self.build(value) for key, value in plan.items()}
        return type(plan)(map(self.build, plan)) if type(plan) in (list, tuple, set, frozenset) else plan

    def call(self, call: Call) -> Any:
        if call.ready_made is not None:
            return call.ready_made
        positional, arguments = self.build(call.positional), self.build(call.arguments)
        if takes_flags(call.component):
            arguments.setdefault("cmd", dict(self.flags))
        if call.partial:
            return functools.partial(call.component, *positional, **arguments)
        self.before(call.path)
        try:
            return call.component(*positional, **arguments)
        except InputError as error:
            raise InputError(f"{call.place_of(str(error))}: {error}") from None
        except Exception as error:
            error.add_note(f"while building {call}")
            raise

    def locate(self, error: BaseException) -> None:
        """Note on an error the innermost component whose method it passed through."""
        calls = {id(built): call for call, built in self.built.items()}
        found, traceback = None, error.__traceback__
        while traceback:
            found = calls.get(id(traceback.tb_frame.f_locals.get("self")), found)
            traceback = traceback.tb_next
        placing = ("while building", "while importing", "in the component")
        if found and not any(note.startswith(placing) for note in getattr(error, "__notes__", ())):
            error.add_note(f"in the component at {found}")
