"""Reading JSON and TOML into nodes.

anyconfig gives the values. Its parsers keep no lines or columns, so a scan of the tokens finds those.
"""

import bisect
import contextlib
import json
import re
from typing import Any

from concern.config.mistakes import Budget
from concern.config.nodes import (
    Broken,
    Entry,
    KeyPath,
    ListNode,
    MappingNode,
    Node,
    Origin,
    Scalar,
    Source,
    to_scalar,
)
from concern.config.yaml_reader import report_duplicate

TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\Z)|\'\'\'.*?(?:'{3,5}|\Z)|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?'''
    r"""|\#[^\n]*|\n\s*|[\[\]{},=:.]|[^\s\[\]{},=:.\#"']+""",
    re.DOTALL,
)


def read_json_or_toml(source: Source, file_format: str, budget: Budget) -> Node:
    """Return the tree of nodes for the source's text, or a `Broken` node if it is not valid.

    Args:
        file_format: Either "json" or "toml".
    """
    import anyconfig  # Its search for plugins is slow, and most experiments are YAML.

    if not source.text.strip():
        return MappingNode(Origin(source))
    scanner = OriginScanner(source, budget)
    failure_count = budget.report.failure_count
    with contextlib.suppress(ScanError):  # The parser will say what is wrong.
        if file_format == "toml":
            scanner.scan_toml()
        else:
            scanner.scan_value((), scanner.current_origin())
    try:
        return scanner.to_node(anyconfig.loads(source.text, ac_parser=file_format), ())
    except (ValueError, RecursionError) as error:
        if file_format == "toml" and budget.report.failure_count > failure_count:
            return Broken(Origin(source))  # The scan has reported a duplicate key, with both lines.
        position = re.search(r"line (\d+),? column (\d+)", str(error))
        if position:
            origin = Origin(source, int(position[1]), int(position[2]))
        else:
            origin = Origin(source, len(source.lines), 1)
        problem = re.split(r": line \d| \(at ", str(error))[0]
        fix = "check the commas, brackets and quotes"
        if file_format == "json":
            fix += "; JSON has no comments"
        return budget.report.add(origin, (), f"this is not valid {file_format.upper()}: {problem}", fix)


class ScanError(Exception):
    """Raised to stop the scan at an unexpected token. The real parser then reports the syntax error."""


class OriginScanner:
    """Finds where each key and value starts in a JSON or TOML text, and reports duplicate keys.

    The same scan suits the arrays of both formats, JSON's objects and TOML's inline tables.
    """

    def __init__(self, source: Source, budget: Budget) -> None:
        """Start at the first token of a JSON or TOML file. `budget` limits the file's size and depth."""
        self.source = source
        self.budget = budget
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", source.text))]
        self.tokens = (match for match in TOKEN.finditer(source.text) if not match[0].startswith("#"))
        self.key_origins: dict[KeyPath, Origin] = {(): Origin(source)}
        self.value_origins: dict[KeyPath, Origin] = {}
        # This counts the items so far in each of TOML's arrays of tables.
        self.array_lengths: dict[KeyPath, int] = {}
        self.advance()

    def to_node(self, value: Any, path: KeyPath, parent_origin: Origin | None = None) -> Node:
        """Convert the parsed `value` at the key path `path` to nodes, with the scanned lines and columns."""
        origin = (
            self.value_origins.get(path) or self.key_origins.get(path) or parent_origin or Origin(self.source)
        )
        self.budget.spend(origin, len(path), path, values=0)
        if isinstance(value, list):
            return ListNode(
                origin, [self.to_node(item, (*path, str(index)), origin) for index, item in enumerate(value)]
            )
        if not isinstance(value, dict):
            return to_scalar(value, origin)
        mapping = MappingNode(origin)
        for key, item in value.items():
            item_path = (*path, key)
            mapping.entries[key] = Entry(
                Scalar(self.key_origins.get(item_path, origin), key), self.to_node(item, item_path, origin)
            )
        return mapping

    def advance(self) -> None:
        """Move to the next token, which is empty at the end of the text."""
        match = next(self.tokens, None)
        self.token = match[0] if match else ""
        self.offset = match.start() if match else len(self.source.text)

    def accept(self, *tokens: str) -> bool:
        """Skip any newlines. Then, if the current token is one of `tokens`, consume it and return True."""
        while self.token.startswith("\n"):
            self.advance()
        if self.token not in tokens:
            return False
        self.advance()
        return True

    def current_origin(self) -> Origin:
        """Skip any newlines, and return the line and column of the current token."""
        self.accept()
        line = bisect.bisect(self.line_starts, self.offset)
        return Origin(self.source, line, self.offset - self.line_starts[line - 1] + 1)

    def scan_toml(self) -> None:
        """Scan a whole TOML text, which is a sequence of table headers and `key = value` pairs."""
        table_path: KeyPath = ()
        while not self.accept(""):
            origin = self.current_origin()
            if not self.accept("["):
                self.scan_pair(table_path)
                continue
            is_array = self.accept("[")
            table_path = self.scan_key(())
            if is_array:
                self.array_lengths[table_path] = self.array_lengths.get(table_path, 0) + 1
                table_path = (*table_path, str(self.array_lengths[table_path] - 1))
            self.record(table_path, origin, origin)
            while self.token == "]":
                self.advance()

    def scan_key(self, path: KeyPath) -> KeyPath:
        """Scan a key, which in TOML may be dotted, and return `path` extended by its parts."""
        while True:
            origin = self.current_origin()
            if self.token in "[]{},=:.":
                raise ScanError
            path = (*path, unquote(self.token))
            self.budget.spend(origin, len(path), path, values=0)
            self.key_origins.setdefault(path, origin)
            self.advance()
            if not self.accept("."):
                return path
            if path in self.array_lengths:
                path = (*path, str(self.array_lengths[path] - 1))

    def scan_pair(self, table_path: KeyPath) -> None:
        """Scan one key and its value, within the table at `table_path`."""
        origin = self.current_origin()
        path = self.scan_key(table_path)
        if not self.accept("=", ":"):
            raise ScanError
        self.scan_value(path, origin)

    def scan_value(self, path: KeyPath, key_origin: Origin) -> None:
        """Scan the value at the key path `path`, and record where it and each of its parts starts."""
        self.record(path, key_origin, self.current_origin())
        if self.accept("{"):
            while not self.accept("}"):
                self.scan_pair(path)
                self.accept(",")
        elif self.accept("["):
            index = 0
            while not self.accept("]"):
                self.scan_value((*path, str(index)), self.current_origin())
                self.accept(",")
                index += 1
        elif self.token in ",]}":
            raise ScanError
        else:
            while self.token not in ",]}" and not self.token.startswith("\n"):
                self.advance()

    def record(self, path: KeyPath, key_origin: Origin, value_origin: Origin) -> None:
        """Record where the value at the key path `path` starts, and report it if it is a duplicate."""
        self.budget.spend(value_origin, len(path), path)
        # Inside a duplicate table every key would look like a duplicate too. The comparison of lines skips a
        # key whose earlier occurrence was in the first copy of the table.
        if (
            path in self.value_origins
            and self.key_origins[path].line >= self.key_origins.get(path[:-1], key_origin).line
        ):
            report_duplicate(self.budget.report, key_origin, self.key_origins[path], path)
            self.key_origins[path] = key_origin
        self.value_origins[path] = value_origin


def unquote(token: str) -> str:
    """Return the key that a token spells, without its quotes and escapes."""
    with contextlib.suppress(ValueError):
        return json.loads(token) if token.startswith('"') else token.strip("'")
    return token
