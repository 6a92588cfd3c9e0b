"""The tree that a file is parsed into. It is plain data, and each node knows where it was written."""

import contextlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

KeyPath = tuple[str, ...]

NULLS = {"", "~", "null", "Null", "NULL"}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
INTEGER = re.compile(r"[-+]?(\d+(_\d+)*|0x[0-9a-fA-F]+(_[0-9a-fA-F]+)*|0b[01]+(_[01]+)*)", re.ASCII)
DECIMAL = re.compile(r"[-+]?(\d+(_\d+)*(\.(\d+(_\d+)*)?)?|\.\d+(_\d+)*)([eE][-+]?\d+)?", re.ASCII)
NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


@dataclass(eq=False)
class Source:
    """A file, a dict in place of one, or one override."""

    name: str
    text: str
    path: Path | None = None
    rank: int = 0  # sources of higher rank are applied later
    is_dict: bool = False

    @property
    def is_override(self) -> bool:
        return self.path is None and not self.is_dict

    @cached_property
    def lines(self) -> list[str]:
        return re.split("[\n\x85\u2028\u2029]", self.text)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path.cwd()


@dataclass(frozen=True)
class Origin:
    source: Source
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}" if self.source.path else self.source.name


@dataclass(eq=False)
class Node:
    origin: Origin


@dataclass(eq=False)
class Scalar(Node):
    """Text as it was written. Whether `12e3` is a name or a number depends on the argument it reaches."""

    text: str
    quoted: bool = False
    literal: bool = False  # `^` and `$` mean nothing in it
    unsets: bool = False  # a null that overrides an inherited value
    filled_from: tuple[Origin, ...] = ()  # where the values of its placeholders were written
    reading: Any = None  # the value that the checker converted it to

    @property
    def natural(self) -> Any:
        """The value where no annotation says otherwise."""
        return self.text if self.quoted else interpret(self.text)

    @property
    def null(self) -> bool:
        return not self.quoted and self.text in NULLS


@dataclass(eq=False)
class PythonObject(Scalar):
    """A class, a function or a ready-made object from Python. Its text is the class's dotted name."""

    value: Any = None
    written_as: Node | None = None  # in config.yaml; the checker sets it


@dataclass(eq=False)
class Items(Node):
    items: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    key: Scalar
    node: Node

    @property
    def rank(self) -> int:
        return self.key.origin.source.rank


@dataclass(eq=False)
class Table(Node):
    entries: dict[str, Entry] = field(default_factory=dict)
    laid_over: Scalar | None = None  # the scalar that this overrides, which may name its class

    def get(self, key: str) -> Node | None:
        return self.entries[key].node if key in self.entries else None

    def put(self, key: str, node: Node) -> "Table":
        self.entries[key] = Entry(Scalar(node.origin, key), node)
        return self

    def without(self, *keys: str) -> "Table":
        return Table(self.origin, {key: entry for key, entry in self.entries.items() if key not in keys})


@dataclass(eq=False)
class Layers(Node):
    """Values still to be merged, each over those before it."""

    layers: list[Node]


@dataclass(eq=False)
class Reference(Node):
    name: str


@dataclass(eq=False)
class Broken(Node):
    """Stands for a value whose mistake is already reported, so that it causes no others."""


def interpret(text: str) -> Any:
    """Read unquoted text as YAML does, but `4e-4` is a number, `010` is ten, and dates and times are text."""
    if text in NULLS:
        return None
    if text.lower() in TRUTHS:
        return TRUTHS[text.lower()]
    if INTEGER.fullmatch(text):
        with contextlib.suppress(ValueError):  # more digits than Python converts
            return int(text, 0 if "x" in text or "b" in text else 10)
    elif DECIMAL.fullmatch(text):
        return float(text)
    elif NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def scalar_of(value: Any, origin: Origin) -> Scalar:
    """The scalar for a Python value, such as JSON or TOML gives."""
    if value is None:
        return Scalar(origin, "null")
    if isinstance(value, bool):
        return Scalar(origin, "true" if value else "false")
    if isinstance(value, int | float):
        return Scalar(origin, str(value).replace("inf", ".inf").replace("nan", ".nan"))
    return Scalar(origin, str(value), quoted=True)


def describe(node: Node) -> str:
    if isinstance(node, PythonObject):
        name = node.text.rpartition(".")[2]
        return f"`{name}`" if getattr(node.value, "__name__", None) == name else f"a ready-made {name}"
    if isinstance(node, Scalar):
        if node.null:
            return "nothing"
        if not node.text:
            return "empty text"
        text = node.text if len(node.text) <= 60 else node.text[:57] + "…"
        return f"`{text}`"
    if isinstance(node, Items):
        return f"a list of {len(node.items)}"
    return f"`^{node.name}`" if isinstance(node, Reference) else "a mapping"
