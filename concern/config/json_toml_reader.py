"""JSON and TOML to nodes. anyconfig gives the values; their parsers keep no places, so a scan finds those."""

import bisect
import contextlib
import json
import re
from typing import Any

from concern.config.mistakes import Budget
from concern.config.nodes import Broken, Entry, Items, KeyPath, Node, Origin, Scalar, Source, Table, scalar_of
from concern.config.yaml_reader import report_duplicate

TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\Z)|\'\'\'.*?(?:'{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?'''
    r"""|\#[^\n]*|\n\s*|[\[\]{},=:.]|[^\s\[\]{},=:.\#"']+""",
    re.DOTALL,
)


def read_json_or_toml(source: Source, kind: str, budget: Budget) -> Node:
    import anyconfig  # its search for plugins is slow, and most experiments are YAML

    if not source.text.strip():
        return Table(Origin(source))
    places = Places(source, budget)
    failures = budget.report.failures
    with contextlib.suppress(Unreadable):  # the parser will say why
        if kind == "toml":
            places.scan_toml()
        else:
            places.scan_value((), places.here())
    try:
        return places.node(anyconfig.loads(source.text, ac_parser=kind), ())
    except (ValueError, RecursionError) as error:
        if kind == "toml" and budget.report.failures > failures:
            return Broken(Origin(source))  # a duplicate key, which is already reported with both lines
        found = re.search(r"line (\d+),? column (\d+)", str(error))
        if found:
            origin = Origin(source, int(found[1]), int(found[2]))
        else:
            origin = Origin(source, len(source.lines), 1)
        problem = re.split(r": line \d| \(at ", str(error))[0]
        fix = "check the commas, brackets and quotes"
        if kind == "json":
            fix += "; JSON has no comments"
        return budget.report.add(origin, (), f"this is not valid {kind.upper()}: {problem}", fix)


class Unreadable(Exception):
    pass


class Places:
    """Where each key and value starts. One scan suits both formats' arrays and inline tables."""

    def __init__(self, source: Source, budget: Budget) -> None:
        self.source = source
        self.budget = budget
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", source.text))]
        self.tokens = (match for match in TOKEN.finditer(source.text) if not match[0].startswith("#"))
        self.keys: dict[KeyPath, Origin] = {(): Origin(source)}
        self.values: dict[KeyPath, Origin] = {}
        self.lengths: dict[KeyPath, int] = {}  # the items so far in each of TOML's arrays of tables
        self.advance()

    def node(self, value: Any, path: KeyPath, near: Origin | None = None) -> Node:
        origin = self.values.get(path) or self.keys.get(path) or near or Origin(self.source)
        self.budget.spend(origin, len(path), path, values=0)
        if isinstance(value, list):
            return Items(origin, [self.node(item, (*path, str(i)), origin) for i, item in enumerate(value)])
        if not isinstance(value, dict):
            return scalar_of(value, origin)
        table = Table(origin)
        for key, item in value.items():
            inner = (*path, key)
            table.entries[key] = Entry(
                Scalar(self.keys.get(inner, origin), key), self.node(item, inner, origin)
            )
        return table

    def advance(self) -> None:
        match = next(self.tokens, None)
        self.token, self.offset = (match[0], match.start()) if match else ("", len(self.source.text))

    def take(self, *tokens: str) -> bool:
        """Pass any line ends, and then the next token if it is one of these."""
        while self.token.startswith("\n"):
            self.advance()
        if taken := self.token in tokens:
            self.advance()
        return taken

    def here(self) -> Origin:
        self.take()
        line = bisect.bisect(self.line_starts, self.offset)
        return Origin(self.source, line, self.offset - self.line_starts[line - 1] + 1)

    def scan_toml(self) -> None:
        table: KeyPath = ()
        while not self.take(""):
            origin = self.here()
            if not self.take("["):
                self.scan_pair(table)
                continue
            is_array = self.take("[")
            table = self.scan_key(())
            if is_array:
                self.lengths[table] = self.lengths.get(table, 0) + 1
                table = (*table, str(self.lengths[table] - 1))
            self.record(table, origin, origin)
            while self.token == "]":
                self.advance()

    def scan_key(self, path: KeyPath) -> KeyPath:
        while True:
            origin = self.here()
            if self.token in "[]{},=:.":
                raise Unreadable
            path = (*path, unquote(self.token))
            self.budget.spend(origin, len(path), path, values=0)
            self.keys.setdefault(path, origin)
            self.advance()
            if not self.take("."):
                return path
            if path in self.lengths:
                path = (*path, str(self.lengths[path] - 1))

    def scan_pair(self, table: KeyPath) -> None:
        origin = self.here()
        path = self.scan_key(table)
        if not self.take("=", ":"):
            raise Unreadable
        self.scan_value(path, origin)

    def scan_value(self, path: KeyPath, key: Origin) -> None:
        self.record(path, key, self.here())
        if self.take("{"):
            while not self.take("}"):
                self.scan_pair(path)
                self.take(",")
        elif self.take("["):
            index = 0
            while not self.take("]"):
                self.scan_value((*path, str(index)), self.here())
                self.take(",")
                index += 1
        elif self.token in ",]}":
            raise Unreadable
        else:
            while self.token not in ",]}" and not self.token.startswith("\n"):
                self.advance()

    def record(self, path: KeyPath, key: Origin, value: Origin) -> None:
        self.budget.spend(value, len(path), path)
        # Inside a repeated table every key would seem repeated too.
        if path in self.values and self.keys[path].line >= self.keys.get(path[:-1], key).line:
            report_duplicate(self.budget.report, key, self.keys[path], path)
            self.keys[path] = key
        self.values[path] = value


def unquote(token: str) -> str:
    with contextlib.suppress(ValueError):
        return json.loads(token) if token.startswith('"') else token.strip("'")
    return token
