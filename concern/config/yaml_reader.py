"""Reading YAML into nodes.

The parser's events are read directly, so duplicate keys are seen, and no object is built from a tag.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from concern.config import limits
from concern.config.mistakes import Budget, Report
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
    is_null,
    to_scalar,
)
from concern.errors import suggest

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
TAG_PREFIX = "tag:yaml.org,2002:"
MERGE_TAG = TAG_PREFIX + "merge"
TEXT_TAGS = {TAG_PREFIX + name for name in ("str", "timestamp", "value")}
VALUE_TAGS = {TAG_PREFIX + name for name in ("int", "float", "bool", "null")}
PAIRS_TAGS = {TAG_PREFIX + "omap", TAG_PREFIX + "pairs"}
SET_TAG = TAG_PREFIX + "set"
ALLOWED_TAGS = {
    None,
    "!",
    TAG_PREFIX + "map",
    TAG_PREFIX + "seq",
    MERGE_TAG,
    SET_TAG,
    *TEXT_TAGS,
    *VALUE_TAGS,
    *PAIRS_TAGS,
}


def report_duplicate(report: Report, origin: Origin, first_origin: Origin, path: KeyPath) -> None:
    """Report that the last key of the key path `path` is written at `origin`, and also at `first_origin`."""
    problem = f"`{path[-1]}` is written twice, on lines {first_origin.line} and {origin.line}"
    report.add(origin, path, problem, "keep one of them")


class YamlReader:
    """Parses the text of one source as YAML, and reports its mistakes.

    Args:
        start: The offset in the text at which the YAML begins. An override's value follows its key.
    """

    def __init__(self, source: Source, budget: Budget, start: int = 0) -> None:
        """Prepare to parse `source` from the character offset `start`, within the limits of `budget`."""
        self.source = source
        self.budget = budget
        self.report = budget.report
        self.start = start
        self.anchors: dict[str, Node] = {}
        self.events: Iterator[Any] = iter(())

    def read(self) -> Node:
        """Return the source's tree of nodes, or a `Broken` node if the text is not valid YAML."""
        values_before = self.budget.value_count
        try:
            return self.read_document(LOADER)
        except yaml.MarkedYAMLError as error:
            # libyaml is faster, but refuses a few forms that PyYAML's own parser reads.
            self.budget.value_count = values_before
            self.anchors = {}
            with suppress(yaml.YAMLError, ValueError, OverflowError):
                return self.read_document(yaml.SafeLoader)
            return self.report_syntax_error(error)
        except (yaml.YAMLError, UnicodeError):
            return self.report_forbidden_character()

    def read_document(self, loader: Any) -> Node:
        """Parse the text with a PyYAML loader class, and return its one document, or else an empty table."""
        self.events = yaml.parse(self.source.text[self.start :], loader)
        documents = [
            self.read_node(next(self.events), ())
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        documents = [node for node in documents if not is_null(node)]
        if len(documents) > 1:
            self.report.add(documents[1].origin, (), "a second document starts here", "remove the `---`")
        return documents[0] if documents else MappingNode(Origin(self.source))

    def origin_of(self, mark: Any) -> Origin:
        """Convert a PyYAML position (a mark) to an Origin in this source."""
        return Origin(self.source, mark.line + 1, mark.column + 1 + self.start)

    def read_node(self, event: Any, path: KeyPath, values: int = 1) -> Node:
        """Return the node that starts with `event`, reading any further events that belong to it.

        Args:
            values: How many values the node adds to the count for the size limit. A scalar key adds 0.
        """
        origin = self.origin_of(event.start_mark)
        self.budget.spend(origin, len(path), path, values)
        if isinstance(event, yaml.AliasEvent):
            name = str(event.anchor)
            if name in self.anchors:
                return self.anchors[name]
            fix = suggest(name, self.anchors, "write the anchor first, or quote the text")
            return self.report.add(origin, path, f"no anchor `&{name}` ends before this alias", fix)
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = self.read_scalar(event, origin, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            children = enumerate(self.events_until(yaml.SequenceEndEvent))
            node = ListNode(origin, [self.read_node(child, (*path, str(index))) for index, child in children])
        else:
            node = self.read_mapping(origin, path)
        if event.tag == SET_TAG and isinstance(node, MappingNode):
            node = ListNode(origin, [entry.key for entry in node.entries.values()])
        elif event.tag in PAIRS_TAGS and isinstance(node, ListNode):
            node = ListNode(origin, [self.to_pair(item, path) for item in node.items])
        elif event.tag not in ALLOWED_TAGS:
            tag = event.tag.replace(TAG_PREFIX, "!!")
            node = self.report.add(
                origin, path, f"the tag `{tag}` is not allowed", "use `class:` for objects"
            )
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def read_scalar(self, event: Any, origin: Origin, path: KeyPath) -> Node:
        """Return the node for a scalar event. A tag such as `!!int` converts the text.

        A mistake is reported if that conversion fails.
        """
        if event.tag in VALUE_TAGS:
            try:
                value = yaml.constructor.SafeConstructor().construct_object(
                    yaml.ScalarNode(event.tag, event.value)
                )
            except (ValueError, LookupError):
                tag = event.tag.replace(TAG_PREFIX, "!!")
                return self.report.add(origin, path, f"this value is no `{tag}`", "remove the tag")
            return to_scalar(value, origin)
        # JSON writes an emoji as two escapes, a surrogate pair. The round trip through UTF-16 joins them.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        is_text = event.tag in TEXT_TAGS if event.tag else bool(event.style)
        return Scalar(origin, text, quoted=is_text)

    def to_pair(self, node: Node, path: KeyPath) -> Node:
        """Return an item of an `!!omap` or `!!pairs`, which has one key, as the list `[key, value]`."""
        if isinstance(node, MappingNode) and len(node.entries) == 1:
            (entry,) = node.entries.values()
            return ListNode(node.origin, [entry.key, entry.node])
        return self.report.add(node.origin, path, "expected one `key: value`", "remove the list's tag")

    def events_until(self, end: type) -> Iterator[Any]:
        """Yield the parser's next events, up to one of the class `end`, which is consumed."""
        while not isinstance(event := next(self.events), end):
            yield event

    def read_mapping(self, origin: Origin, path: KeyPath) -> MappingNode:
        """Read the events of a mapping that has just started, and return it with any `<<` merged in."""
        entries: dict[str, Entry] = {}
        inherited_entries: dict[str, Entry] = {}
        for event in self.events_until(yaml.MappingEndEvent):
            key = self.read_node(event, (*path, "?"), values=0 if isinstance(event, yaml.ScalarEvent) else 1)
            node = self.read_node(next(self.events), (*path, key.text if isinstance(key, Scalar) else "?"))
            if isinstance(key, Broken):
                continue
            if not isinstance(key, Scalar):
                self.report.add(key.origin, path, "a key must be text", "quote it")
            elif key.text == "<<" and not key.quoted:
                inherited_entries |= self.merged_entries(node, path)
            elif key.text in entries:
                report_duplicate(self.report, key.origin, entries[key.text].key.origin, (*path, key.text))
            else:
                entries[key.text] = Entry(key, node)
        return MappingNode(origin, inherited_entries | entries)

    def merged_entries(self, node: Node, path: KeyPath) -> dict[str, Entry]:
        """Return the entries that YAML's merge key `<<` adds. If mappings share a key, the first one wins."""
        entries: dict[str, Entry] = {}
        sources = node.items if isinstance(node, ListNode) else [node]
        for source in reversed(sources):
            if isinstance(source, MappingNode):
                self.budget.spend(node.origin, len(path), path, values=len(source.entries))
                entries |= source.entries
            elif not isinstance(source, Broken):
                self.report.add(source.origin, path, "`<<` merges only mappings", "write `<<: *anchor`")
        return entries

    def report_syntax_error(self, error: yaml.MarkedYAMLError) -> Broken:
        """Report PyYAML's error as a mistake, at the most helpful place and with a fix."""
        origin = self.origin_of(error.problem_mark)
        # libyaml looks ahead, so it can reach its own nesting limit before we reach ours.
        if "nesting depth" in str(error.problem):
            self.budget.spend(origin, limits.NESTING + 1)
        fix = "check the indentation, the brackets and the quotes; quote text that holds `: ` or ` #`"
        if error.context and error.context_mark:
            context_origin = self.origin_of(error.context_mark)
            if "flow" in error.context or "quoted" in error.context:
                line = context_origin.line
                fix = f"close the bracket or quote opened on line {line}, and quote any `${{…}}` in it"
            if "simple key" in error.context or origin.line >= len(self.source.lines):
                origin = context_origin
        if "\t" in "".join(self.source.lines[origin.line - 1 : origin.line])[: origin.column]:
            return self.report.add(origin, (), "YAML does not allow a tab here", "indent with spaces")
        return self.report.add(origin, (), f"this is not valid YAML: {error.problem}", fix)

    def report_forbidden_character(self) -> Broken:
        """Report the first character in the text that YAML does not allow."""
        match = yaml.reader.Reader.NON_PRINTABLE.search(self.source.text)
        valid_text = self.source.text[: match.start() if match else 0]
        origin = Origin(self.source, valid_text.count("\n") + 1, len(valid_text) - valid_text.rfind("\n"))
        return self.report.add(origin, (), "YAML does not allow this character", "delete it")
