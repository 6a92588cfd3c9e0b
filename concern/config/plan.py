"""The plan, which is a checked experiment as a tree of constructor calls, and building objects from it."""

import functools
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from traceback import walk_tb
from typing import Any, NamedTuple

from concern.config.nodes import Items, KeyPath, Node, Origin, Scalar
from concern.config.registry import Component
from concern.config.signature import takes_flags
from concern.errors import InputError


class WrittenPath(NamedTuple):
    """An argument that is a path, or text that may be one."""

    value: PurePath | str
    node: Scalar
    keys: KeyPath

    @property
    def origin(self) -> Origin:
        """Where it was last set, which may be in a value that `${}` or `$load_root$` filled in."""
        return max([self.node.origin, *self.node.filled_from], key=lambda origin: origin.source.rank)

    def __str__(self) -> str:
        place = str(self.origin)
        if self.origin != self.node.origin:
            if self.origin.source.is_override:
                place += f" {self.origin.source.text}"
            place += f", through {self.node.origin}"
        return f"{place}: {'.'.join(self.keys)}"

    def is_named_in(self, text: str) -> bool:
        return bool(re.search(rf"(?<![\w.-]){re.escape(str(self.value))}(?![\w-])", text))

    def holds(self, other: "WrittenPath") -> bool:
        return PurePath(self.value) in PurePath(other.value).parents


def written_paths(value: Any, node: Node | None, keys: KeyPath) -> Iterator[WrittenPath]:
    if isinstance(value, PurePath | str) and value and isinstance(node, Scalar):
        yield WrittenPath(value, node, keys)
    elif isinstance(value, list | tuple) and isinstance(node, Items):
        for index, (item, item_node) in enumerate(zip(value, node.items, strict=False)):
            yield from written_paths(item, item_node, (*keys, str(index)))


@dataclass(eq=False)
class Call:
    component: Component
    origin: Origin
    path: KeyPath
    arguments: dict[str, Any] = field(default_factory=dict)
    positional: list[Any] = field(default_factory=list)
    nodes: dict[str, Node] = field(default_factory=dict)  # the arguments as they were written
    partial: bool = False  # the caller supplies the remaining arguments
    ready_made: Any = None  # the object itself, if Python code gave one; it is then not built

    def __str__(self) -> str:
        return f"{self.origin}: {'.'.join(self.path) or 'the experiment'} ({self.name})"

    @property
    def name(self) -> str:
        owner = getattr(self.component, "__self__", None)  # of a classmethod
        return (
            f"{owner.__name__}.{self.component.__name__}"
            if isinstance(owner, type)
            else self.component.__name__
        )

    def culprits(self, complaint: str) -> str:
        """The places of the paths that an error names, or else of those that a later file or an override set.

        A component that is imported from a recipe is otherwise known only by the recipe's line.
        """
        paths = [
            path
            for key, value in self.arguments.items()
            for path in written_paths(value, self.nodes.get(key), (*self.path, key))
        ]
        later = [path for path in paths if path.origin.source.rank > self.origin.source.rank]
        named = [
            path
            for path in paths
            if (isinstance(path.value, PurePath) or path in later) and path.is_named_in(complaint)
        ]
        # An error about `scans/labels` names `scans` too.
        named = [one for one in named if not any(one.holds(other) for other in named)]
        return "; ".join(map(str, named or [path for path in later if isinstance(path.value, PurePath)]))


def is_file_missed_by_library(error: Exception) -> bool:
    """Whether only installed code ran below the call, so that a traceback would show the user nothing."""
    _, *files = (frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__))
    return isinstance(error, FileNotFoundError) and all(
        file.startswith((sysconfig.get_path("stdlib"), "<frozen "))
        or {"site-packages", "dist-packages"} & set(PurePath(file).parts)
        for file in files
    )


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
        except Exception as error:
            if isinstance(error, InputError) or is_file_missed_by_library(error):
                raise InputError(f"{call.culprits(str(error)) or call}: {error}") from None
            error.add_note(f"while building {call}")
            if culprits := call.culprits(str(error)):
                error.add_note(f"with the path from {culprits}")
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


def calls_in(plan: Any) -> Iterator[Call]:
    """The outermost first."""
    if isinstance(plan, Call):
        yield plan
        plan = [*plan.arguments.values(), *plan.positional]
    if isinstance(plan, dict | list | tuple):
        for inner in plan.values() if isinstance(plan, dict) else plan:
            yield from calls_in(inner)
