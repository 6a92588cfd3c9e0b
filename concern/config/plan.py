"""The plan, which is a checked experiment as a tree of constructor calls, and building objects from it."""

import functools
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import PurePath
from traceback import walk_tb
from typing import Any, NamedTuple

from concern.config.nodes import KeyPath, ListNode, Node, Origin, Scalar, SecretText
from concern.config.registry import Component
from concern.config.signature import takes_flags
from concern.errors import InputError
from concern.masking import mask_error, mask_source
from concern.nested import leaves


class WrittenPath(NamedTuple):
    """An argument that is, or may be, a file path, with where it was written, for error messages."""

    value: PurePath | str
    node: Scalar
    keys: KeyPath

    @property
    def origin(self) -> Origin:
        """Where the path was last set: in the argument itself, or in a value that a `${…}` filled in."""
        return max([self.node.origin, *self.node.filled_from], key=lambda origin: origin.source.priority)

    def __str__(self) -> str:
        """Return the place where the path was set, and its key path, for a message."""
        place = str(self.origin)
        if self.origin != self.node.origin:
            if self.origin.source.is_override:
                place += f" {mask_source(self.origin.source.text)}"
            place += f", through {self.node.origin}"
        return f"{place}: {'.'.join(self.keys)}"

    def is_named_in(self, text: str) -> bool:
        """Return whether `text` contains the file path, and not merely as a part of a longer name."""
        return bool(re.search(rf"(?<![\w.-]){re.escape(str(self.value))}(?![\w-])", text))

    def contains(self, inner_path: "WrittenPath") -> bool:
        """Return whether this path is a folder above `inner_path`."""
        return PurePath(self.value) in PurePath(inner_path.value).parents


def written_paths(value: Any, node: Node | None, keys: KeyPath) -> Iterator[WrittenPath]:
    """Yield each path or non-empty string in an argument's checked `value`, which may be a list.

    `node` is the argument as written, and `keys` is its key path.
    """
    if isinstance(value, PurePath | str) and value and isinstance(node, Scalar):
        yield WrittenPath(value, node, keys)
    elif isinstance(value, list | tuple) and isinstance(node, ListNode):
        for index, (item, item_node) in enumerate(zip(value, node.items, strict=False)):
            yield from written_paths(item, item_node, (*keys, str(index)))


@dataclass(eq=False)
class Call:
    """One call of a constructor or a function in the plan. Its arguments may hold further Calls.

    Args:
        path: The key path at which the component was written.
        nodes: The arguments as they were written, with their locations for error messages.
        partial: Whether labrig supplies further arguments later, so that building gives a
            `functools.partial`.
        ready_made: The object itself, if Python code gave one. Nothing is then called.
    """

    component: Component
    origin: Origin
    path: KeyPath
    arguments: dict[str, Any] = field(default_factory=dict)
    positional: list[Any] = field(default_factory=list)
    nodes: dict[str, Node] = field(default_factory=dict)
    partial: bool = False
    ready_made: Any = None

    def __str__(self) -> str:
        return f"{self.origin}: {'.'.join(self.path) or 'the experiment'} ({self.name})"

    @property
    def name(self) -> str:
        """The component's name in messages, which for a classmethod is `Class.method`."""
        owner = getattr(self.component, "__self__", None)
        if isinstance(owner, type):  # The component is a classmethod.
            return f"{owner.__name__}.{self.component.__name__}"
        return self.component.__name__

    def describe_suspect_paths(self, message: str) -> str:
        """Return where the file paths that probably caused an error were written, or "" for none.

        The suspects are the paths that the error's `message` mentions, or else the paths that a later file or
        an override set. Without this, an error in a component from an imported file would point only to that
        file, and not to the line where the user set the path.
        """
        paths = [
            path
            for key, value in self.arguments.items()
            for path in written_paths(value, self.nodes.get(key), (*self.path, key))
        ]
        overridden_paths = [
            path for path in paths if path.origin.source.priority > self.origin.source.priority
        ]
        named_paths = [
            path
            for path in paths
            if (isinstance(path.value, PurePath) or path in overridden_paths) and path.is_named_in(message)
        ]
        # A message about `scans/labels` also matches the path `scans`, so keep only the innermost paths.
        named_paths = [
            path for path in named_paths if not any(path.contains(inner_path) for inner_path in named_paths)
        ]
        return "; ".join(
            map(str, named_paths or [path for path in overridden_paths if isinstance(path.value, PurePath)])
        )


def is_missing_file_in_library(error: Exception) -> bool:
    """Return whether `error` is a FileNotFoundError whose traceback has only library code below the caller.

    Such a traceback would show none of the user's code, so a plain error message is more useful.
    """
    _, *files = (frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__))
    return isinstance(error, FileNotFoundError) and all(
        file.startswith((sysconfig.get_path("stdlib"), "<frozen "))
        or {"site-packages", "dist-packages"} & set(PurePath(file).parts)
        for file in files
    )


def require_secrets(call: Call) -> None:
    """Raise InputError if an argument of `call` needs a secret that the environment lacks."""
    for _, value in leaves([call.arguments, call.positional], is_leaf=is_plan_leaf):
        if isinstance(value, SecretText) and value.unset_variables:
            name = value.unset_variables[0]
            raise InputError(f"{call} needs a secret; set the environment variable `{name}`")


def is_plan_leaf(value: Any) -> bool:
    """Return whether a value in a plan (the tree of constructor calls) is not a dict, a list or a tuple."""
    return not isinstance(value, dict | list | tuple)


class Construction:
    """Builds objects from a plan. Each Call is made once, so a definition is one object wherever it is used.

    Args:
        before: Called just before each constructor, with the component's key path.
        flags: The command-line flags, which a Configurable receives as its argument `cmd`.
        around: Returns a context manager for each constructor to run in.
        adapt: Is given each component, and returns what to call in its place.
    """

    def __init__(
        self,
        before: Callable[[KeyPath], None],
        flags: dict[str, Any],
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
        adapt: Callable[[Component], Component] = lambda component: component,
    ) -> None:
        """Prepare to build components. `before` is called with each one's key path, just before it is built.

        `flags` are the command-line flags, which a Configurable receives as its argument `cmd`.
        """
        self.before = before
        self.flags = flags
        self.around = around
        self.adapt = adapt
        self.built: dict[Call, Any] = {}

    def build(self, plan: Any) -> Any:
        """Return `plan` with each Call inside it replaced by the built object. No Call is built twice."""
        if isinstance(plan, Call):
            if plan not in self.built:
                self.built[plan] = self.construct(plan)
            return self.built[plan]
        if type(plan) is dict:
            return {key: self.build(value) for key, value in plan.items()}
        if type(plan) in (list, tuple, set, frozenset):
            return type(plan)(map(self.build, plan))
        if isinstance(plan, SecretText):
            return str(plan)
        return plan

    def construct(self, call: Call) -> Any:
        """Build the arguments of `call`, and return the result of calling its component with them.

        A partial Call gives a `functools.partial` instead. If the component raises an error, its location in
        the experiment file is added to that error.
        """
        if call.ready_made is not None:
            return call.ready_made
        require_secrets(call)
        positional = self.build(call.positional)
        arguments = self.build(call.arguments)
        if takes_flags(call.component):
            arguments.setdefault("cmd", dict(self.flags))
        if call.partial:
            return functools.partial(call.component, *positional, **arguments)
        self.before(call.path)
        try:
            with self.around():
                return self.adapt(call.component)(*positional, **arguments)
        except Exception as error:
            mask_error(error)
            if isinstance(error, InputError) or is_missing_file_in_library(error):
                raise InputError(f"{call.describe_suspect_paths(str(error)) or call}: {error}") from None
            error.add_note(f"while building {call}")
            if culprits := call.describe_suspect_paths(str(error)):
                error.add_note(f"with the path from {culprits}")
            raise

    def locate(self, error: BaseException) -> None:
        """Add a note to `error` that says where in the experiment file the failing component was written.

        That is the innermost built component with a method in the traceback. Nothing is added if there is
        none, or if the error already has such a note.
        """
        calls = {id(instance): call for call, instance in self.built.items() if instance is not None}
        innermost_call = None
        for frame, _ in walk_tb(error.__traceback__):
            innermost_call = calls.get(id(frame.f_locals.get("self")), innermost_call)
        location_notes = ("while building", "while importing", "in the component")
        if innermost_call and not any(
            note.startswith(location_notes) for note in getattr(error, "__notes__", ())
        ):
            error.add_note(f"in the component at {innermost_call}")


def calls_in(plan: Any) -> Iterator[Call]:
    """Yield every Call in `plan` recursively. A Call comes before the Calls nested in its arguments."""
    for _, value in leaves(plan, is_leaf=is_plan_leaf):
        if isinstance(value, Call):
            yield value
            yield from calls_in([value.arguments, value.positional])
