"""YAML to nodes. It reads the parser's events, so it sees duplicate keys and builds no object from a tag."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from concern.config import limits
from concern.config.mistakes import Budget, Report
from concern.config.nodes import Broken, Entry, Items, KeyPath, Node, Origin, Scalar, Source, Table, scalar_of
from concern.errors import suggest

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
STANDARD = "tag:yaml.org,2002:"
MERGE = STANDARD + "merge"
TEXT_TAGS = {STANDARD + name for name in ("str", "timestamp", "value")}
VALUE_TAGS = {STANDARD + name for name in ("int", "float", "bool", "null")}
PAIRS_TAGS = {STANDARD + "omap", STANDARD + "pairs"}
SET = STANDARD + "set"
TAGS = {None, "!", STANDARD + "map", STANDARD + "seq", MERGE, SET, *TEXT_TAGS, *VALUE_TAGS, *PAIRS_TAGS}


def report_duplicate(report: Report, key: Origin, first: Origin, path: KeyPath) -> None:
    problem = f"`{path[-1]}` is written twice, on lines {first.line} and {key.line}"
    report.add(key, path, problem, "keep one of them")


class YamlReader:
    def __init__(self, source: Source, budget: Budget, start: int = 0) -> None:
        self.source = source
        self.budget = budget
        self.report = budget.report
        self.start = start  # an override's value follows its key
        self.anchors: dict[str, Node] = {}

    def read(self) -> Node:
        values_before = self.budget.values
        try:
            return self.document(LOADER)
        except yaml.MarkedYAMLError as error:
            # libyaml is faster, but refuses a few forms that PyYAML's own parser reads.
            self.budget.values, self.anchors = values_before, {}
            with suppress(yaml.YAMLError, ValueError, OverflowError):
                return self.document(yaml.SafeLoader)
            return self.syntax_mistake(error)
        except (yaml.YAMLError, UnicodeError):
            return self.character_mistake()

    def document(self, loader: Any) -> Node:
        self.events: Iterator[Any] = yaml.parse(self.source.text[self.start :], loader)
        documents = [
            self.node(next(self.events), ())
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [node for node in documents if not (isinstance(node, Scalar) and node.null)]
        if len(documents) > 1:
            self.report.add(documents[1].origin, (), "a second document starts here", "remove the `---`")
        return documents[0] if documents else Table(Origin(self.source))

    def at(self, mark: Any) -> Origin:
        return Origin(self.source, mark.line + 1, mark.column + 1 + self.start)

    def node(self, event: Any, path: KeyPath, values: int = 1) -> Node:
        origin = self.at(event.start_mark)
        self.budget.spend(origin, len(path), path, values)
        if isinstance(event, yaml.AliasEvent):
            name = str(event.anchor)
            if name in self.anchors:
                return self.anchors[name]
            fix = suggest(name, self.anchors, "write the anchor first, or quote the text")
            return self.report.add(origin, path, f"no anchor `&{name}` ends before this alias", fix)
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = self.scalar(event, origin, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            children = enumerate(self.until(yaml.SequenceEndEvent))
            node = Items(origin, [self.node(child, (*path, str(index))) for index, child in children])
        else:
            node = self.table(origin, path)
        if event.tag == SET and isinstance(node, Table):
            node = Items(origin, [entry.key for entry in node.entries.values()])
        elif event.tag in PAIRS_TAGS and isinstance(node, Items):
            node = Items(origin, [self.pair(item, path) for item in node.items])
        elif event.tag not in TAGS:
            tag = event.tag.replace(STANDARD, "!!")
            node = self.report.add(
                origin, path, f"the tag `{tag}` is not allowed", "use `class:` for objects"
            )
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def scalar(self, event: Any, origin: Origin, path: KeyPath) -> Node:
        if event.tag in VALUE_TAGS:
            try:
                value = yaml.constructor.SafeConstructor().construct_object(
                    yaml.ScalarNode(event.tag, event.value)
                )
            except (ValueError, LookupError):
                tag = event.tag.replace(STANDARD, "!!")
                return self.report.add(origin, path, f"this value is no `{tag}`", "remove the tag")
            return scalar_of(value, origin)
        # JSON writes an emoji as two escapes, each for half of it.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        return Scalar(origin, text, event.tag in TEXT_TAGS if event.tag else bool(event.style))

    def pair(self, node: Node, path: KeyPath) -> Node:
        if isinstance(node, Table) and len(node.entries) == 1:
            (entry,) = node.entries.values()
            return Items(node.origin, [entry.key, entry.node])
        return self.report.add(node.origin, path, "expected one `key: value`", "remove the list's tag")

    def until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self.events), end):
            yield event

    def table(self, origin: Origin, path: KeyPath) -> Table:
        entries: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for event in self.until(yaml.MappingEndEvent):
            key = self.node(event, (*path, "?"), values=0 if isinstance(event, yaml.ScalarEvent) else 1)
            node = self.node(next(self.events), (*path, key.text if isinstance(key, Scalar) else "?"))
            if isinstance(key, Broken):
                continue
            if not isinstance(key, Scalar):
                self.report.add(key.origin, path, "a key must be text", "quote it")
            elif key.text == "<<" and not key.quoted:
                merged |= self.merge_sources(node, path)
            elif key.text in entries:
                report_duplicate(self.report, key.origin, entries[key.text].key.origin, (*path, key.text))
            else:
                entries[key.text] = Entry(key, node)
        return Table(origin, merged | entries)

    def merge_sources(self, node: Node, path: KeyPath) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        sources = node.items if isinstance(node, Items) else [node]
        for source in reversed(sources):
            if isinstance(source, Table):
                self.budget.spend(node.origin, len(path), path, values=len(source.entries))
                entries |= source.entries
            elif not isinstance(source, Broken):
                self.report.add(source.origin, path, "`<<` merges only mappings", "write `<<: *anchor`")
        return entries

    def syntax_mistake(self, error: yaml.MarkedYAMLError) -> Broken:
        origin = self.at(error.problem_mark)
        # libyaml looks ahead, so it can reach its own nesting limit before we reach ours.
        if "nesting depth" in str(error.problem):
            self.budget.spend(origin, limits.NESTING + 1)
        fix = "check the indentation, the brackets and the quotes; quote text that holds `: ` or ` #`"
        if error.context and error.context_mark:
            opened = self.at(error.context_mark)
            if "flow" in error.context or "quoted" in error.context:
                fix = f"close the bracket or quote opened on line {opened.line}, and quote any `${{…}}` in it"
            if "simple key" in error.context or origin.line >= len(self.source.lines):
                origin = opened
        if "\t" in "".join(self.source.lines[origin.line - 1 : origin.line])[: origin.column]:
            return self.report.add(origin, (), "YAML does not allow a tab here", "indent with spaces")
        return self.report.add(origin, (), f"this is not valid YAML: {error.problem}", fix)

    def character_mistake(self) -> Broken:
        found = yaml.reader.Reader.NON_PRINTABLE.search(self.source.text)
        before = self.source.text[: found.start() if found else 0]
        origin = Origin(self.source, before.count("\n") + 1, len(before) - before.rfind("\n"))
        return self.report.add(origin, (), "YAML does not allow this character", "delete it")
