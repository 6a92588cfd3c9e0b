"""The tree that an experiment file is parsed into. It is plain data, and each node knows its origin."""

import contextlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from concern.masking import mask

KeyPath = tuple[str, ...]

NULLS = {"", "~", "null", "Null", "NULL"}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INTEGER = re.compile(r"[-+]?(\d+(_\d+)*|0x[0-9a-fA-F]+(_[0-9a-fA-F]+)*|0b[01]+(_[01]+)*)", re.ASCII)
DECIMAL = re.compile(r"[-+]?(\d+(_\d+)*(\.(\d+(_\d+)*)?)?|\.\d+(_\d+)*)([eE][-+]?\d+)?", re.ASCII)
NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


@dataclass(eq=False)
class Source:
    """The text that nodes were read from: a file, a dict given instead of a file, or one override.

    Args:
        name: What messages call the source.
        path: The file, or None for a dict or an override.
        priority: A source with a higher priority is applied later, so its values win.
    """

    name: str
    text: str
    path: Path | None = None
    priority: int = 0
    is_dict: bool = False

    @property
    def is_override(self) -> bool:
        """Whether this is an override or a flag, and not a file or a dict."""
        return self.path is None and not self.is_dict

    @cached_property
    def lines(self) -> list[str]:
        """The lines of the text, split at the characters that YAML counts as line ends."""
        return re.split("[\n\x85\u2028\u2029]", self.text)

    @property
    def folder(self) -> Path:
        """The folder from which relative paths start: the file's, or else the working directory."""
        return self.path.parent if self.path else Path.cwd()


@dataclass(frozen=True)
class Origin:
    """The location where something was written: a source, with a line and a column that count from 1."""

    source: Source
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}" if self.source.path else self.source.name


@dataclass(frozen=True)
class Variable:
    """An environment variable whose value is a part of a scalar's text.

    Args:
        span: Where that part starts and ends.
        is_secret: Whether the variable is known to be a secret, whatever its value.
        is_set: False for a secret that the environment lacks. The text then has its placeholder.
    """

    name: str
    span: tuple[int, int]
    is_secret: bool = False
    is_set: bool = True

    def overlaps(self, span: tuple[int, int]) -> bool:
        """Return whether this variable's part of the scalar's text overlaps the `(start, end)` span."""
        return self.span[0] < span[1] and span[0] < self.span[1]


class SecretText(str):
    """A string in the plan that holds a secret. A component receives it as a plain string.

    Attributes:
        stored_text: What a file may hold instead, with placeholders for the secrets.
        unset_variables: The environment variables that the string needs but lacks.
    """

    stored_text: str
    unset_variables: list[str]


@dataclass(eq=False)
class Node:
    """One value of an experiment, as it was written."""

    origin: Origin


@dataclass(eq=False)
class Scalar(Node):
    """A single value, kept as the text that was written.

    Whether `12e3` is a name or a number depends on the argument that it is given to.

    Args:
        quoted: Whether it was written in quotes, which makes it a string unless the annotation requires
            another type.
        literal: Whether `^` and `$` in the text are plain characters, and not references or placeholders.
        removes_value: Whether it is a null that overrides an inherited value.
        filled_from: Where the values that filled its `${…}` placeholders were written.
        checked_value: The value that the check has converted the text to.
        variables: The environment variables that filled its placeholders.
        stored_text: If it holds a secret, the text to store and show, with a placeholder for that secret.
    """

    text: str
    quoted: bool = False
    literal: bool = False
    removes_value: bool = False
    filled_from: tuple[Origin, ...] = ()
    checked_value: Any = None
    variables: tuple[Variable, ...] = ()
    stored_text: str | None = None

    @property
    def unset_variables(self) -> list[str]:
        """The names of the secret variables that the text needs, but the environment lacks."""
        return [variable.name for variable in self.variables if not variable.is_set]

    @property
    def natural_value(self) -> Any:
        """The value that the text has without a type annotation: None, a bool, a number or a string."""
        return self.text if self.quoted else interpret(self.text)

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.text in NULLS


@dataclass(eq=False)
class PythonObject(Scalar):
    """A class, a function or an already built object that was given through the Python API.

    Its text is the dotted name of the class or function.

    Args:
        written_as: What config.yaml shows for the object. The check sets it.
    """

    value: Any = None
    written_as: Node | None = None


@dataclass(eq=False)
class ListNode(Node):
    """A list of nodes."""

    items: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """One key of a mapping, with its value."""

    key: Scalar
    node: Node

    @property
    def priority(self) -> int:
        """The priority of the source in which the key was written."""
        return self.key.origin.source.priority


@dataclass(eq=False)
class MappingNode(Node):
    """A mapping from keys to nodes.

    Args:
        overridden_scalar: The scalar that this mapping overrides, if any. It may name the mapping's class, as
            when `optimizer.lr=0.1` overrides `optimizer: Adam`.
    """

    entries: dict[str, Entry] = field(default_factory=dict)
    overridden_scalar: Scalar | None = None

    def get(self, key: str) -> Node | None:
        """Return the node under `key`, or None if there is no such key."""
        return self.entries[key].node if key in self.entries else None

    def put(self, key: str, node: Node) -> "MappingNode":
        """Set `key` to `node` in place, and return this mapping."""
        self.entries[key] = Entry(Scalar(node.origin, key), node)
        return self

    def without(self, *keys: str) -> "MappingNode":
        """Return a copy of this mapping that lacks the given keys."""
        return MappingNode(
            self.origin, {key: entry for key, entry in self.entries.items() if key not in keys}
        )


@dataclass(eq=False)
class Layers(Node):
    """A stack of values that are still to be merged. Later layers override earlier ones."""

    layers: list[Node]


@dataclass(eq=False)
class Reference(Node):
    """A `^name`, which refers to the `define` entry of that name."""

    name: str


@dataclass(eq=False)
class Broken(Node):
    """A placeholder for a value whose mistake is already reported, so that it causes no further message."""


def interpret(text: str) -> Any:
    """Convert unquoted text to None, a bool, a number or a string.

    The rules are YAML's, except that `4e-4` is a number, `010` is ten, and dates and times are text.
    """
    if text in NULLS:
        return None
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if INTEGER.fullmatch(text):
        with contextlib.suppress(ValueError):  # The number may have more digits than Python converts.
            return int(text, 0 if "x" in text or "b" in text else 10)
    elif DECIMAL.fullmatch(text):
        return float(text)
    elif NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def to_scalar(value: Any, origin: Origin) -> Scalar:
    """Return the node for a single Python value, such as a JSON or TOML parser gives."""
    if value is None:
        return Scalar(origin, "null")
    if isinstance(value, bool):
        return Scalar(origin, "true" if value else "false")
    if isinstance(value, int | float):
        return Scalar(origin, str(value).replace("inf", ".inf").replace("nan", ".nan"))
    stored_text = value.stored_text if isinstance(value, SecretText) else None
    return Scalar(origin, str(value), quoted=True, stored_text=stored_text)


def describe(node: Node) -> str:
    """Return a short description of a node, for a message such as "expected a number, found …"."""
    if isinstance(node, PythonObject):
        name = node.text.rpartition(".")[2]
        return f"`{name}`" if getattr(node.value, "__name__", None) == name else f"a ready-made {name}"
    if isinstance(node, Scalar):
        if node.is_null:
            return "nothing"
        if not node.text:
            return "empty text"
        text = node.stored_text or mask(node.text)
        return f"`{text}`" if len(text) <= 60 else f"`{text[:57]}…`"
    if isinstance(node, ListNode):
        return f"a list of {len(node.items)}"
    if isinstance(node, Reference):
        return f"`^{node.name}`"
    return "a mapping"


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and node.is_null
