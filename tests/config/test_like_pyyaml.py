"""What PyYAML reads, labrig reads alike."""

import copy
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from concern.config.mistakes import Budget, Report
from concern.config.nodes import ListNode, MappingNode, Source
from concern.config.yaml_reader import YamlReader

SCALARS = [
    *(
        "1",
        "-12_000",
        "0x1F",
        "-0x1f",
        "0b1_01",
        "1.5",
        "1_0.2_5",
        "6.0e+3",
        "-.inf",
        "yes",
        "Off",
        "~",
        "null",
    ),
    *("a b", "a:b", "é", "'it''s'", '"a\\n\\u00e9\\/"', "''", "'1'", "! 1"),
    *("!!str 1", "!!float 1", '!!int "3"', "!!bool 'no'", "!!null ''", "!!int 1:30"),
]


class Reference(yaml.SafeLoader):
    """PyYAML's merging goes wrong where two mappings have the very same key node, so each gets a copy."""

    def compose_node(self, parent, index):
        node = super().compose_node(parent, index)
        return copy.copy(node) if isinstance(node, yaml.ScalarNode) else node


def read(text):
    report = Report()
    node = YamlReader(Source("test", text), Budget(report)).read()
    return list(map(str, report.mistakes.values())) or plain(node)


def plain(node):
    if isinstance(node, MappingNode):
        return {key: plain(entry.node) for key, entry in node.entries.items()}
    return list(map(plain, node.items)) if isinstance(node, ListNode) else node.natural_value


class Author:
    """Writes a random document, with each way to spell a key, an anchor and a merge."""

    def __init__(self, random):
        self.random, self.count = random, 0
        self.anchors = {"key": {}, "mapping": {}, "other": {}}

    def anchored(self, kind, text, meaning=None):
        if self.random.random() < 0.5:
            return text
        self.count += 1
        self.anchors[kind][f"*n{self.count} "] = meaning
        return f"&n{self.count} {text}"

    def key(self, used):
        aliases = [alias for alias, name in self.anchors["key"].items() if name not in used]
        if aliases and self.random.random() < 0.3:
            alias = self.random.choice(aliases)
            used.add(self.anchors["key"][alias])
            return alias
        used.add(name := self.random.choice([one for one in "abcdef" if one not in used]))
        return self.anchored("key", self.random.choice(["{}", "'{}'", "!!str {}"]).format(name), name)

    def entries(self, depth, indent):
        used = set()
        for _ in range(self.random.randint(1, 4)):
            if (known := list(self.anchors["mapping"])) and "<<" not in used and self.random.random() < 0.3:
                used.add("<<")  # PyYAML's versions disagree about a second
                alias, own = self.random.choice(known), "{a: 0, f: 0}"
                sources = self.random.choice([alias, f"[{alias}, {own}]", f"[{own}, {alias}]"])
                yield self.random.choice(["<<", "!!merge <<"]), sources
            else:
                yield self.key(used), self.value(depth + 1, indent)

    def block(self, depth):
        indent = "  " * depth
        forms = ["\n{0}{1}: {2}", "\n{0}? {1}\n{0}: {2}", "\n{0}# note\n{0}{1} : {2}"]
        return "".join(self.random.choice(forms).format(indent, *one) for one in self.entries(depth, indent))

    def value(self, depth, indent):
        """`indent` is None inside brackets."""
        kind = self.random.choice(["scalar", "alias", "list", "flow", "block"][: 2 if depth > 2 else 5])
        aliases = [alias for ones in self.anchors.values() for alias in ones]
        if kind == "alias" and aliases:
            return self.random.choice(aliases)
        if kind == "list":
            items = [self.value(depth + 1, None) for _ in range(self.random.randint(0, 3))]
            return self.anchored("other", f"[{', '.join(items)}]")
        if kind == "flow":
            pairs = [f"{key}: {value}" for key, value in self.entries(depth, None)]
            return self.anchored("mapping", "{" + ", ".join(pairs) + "}")
        if kind == "block" and indent is not None:
            return self.anchored("mapping", self.block(depth))
        blocks = [] if indent is None else [f"{style}\n{indent}  1\n{indent}  2" for style in ("|", ">-")]
        return self.anchored("other", self.random.choice([*SCALARS, *blocks]))


@settings(max_examples=150)
@given(st.randoms(use_true_random=True), st.sampled_from(["", "---", "%YAML 1.1\n---", "%OTHER x\n---"]))
def test_random_documents_give_the_same_values_in_the_same_order(random, heading):
    text = heading + Author(random).block(0) + random.choice(["", "\n", "\n...\n"])
    assert repr(read(text)) == repr(yaml.load(text, Reference)), text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: !!set {x, z}", ["x", "z"]),
        ("a: !!omap [x: 1, z: 2]", [["x", 1], ["z", 2]]),
        ("a: !!timestamp 2024-01-02", "2024-01-02"),
        ("a: {<<: {x: 1, z: 1}, <<: {x: 2}}", {"x": 2, "z": 1}),
        ("a: |\n  \tx", "\tx"),
        (json.dumps({"a": "😀"}), "😀"),
    ],
)
def test_rare_forms(text, expected):
    assert read(text) == {"a": expected}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("&k a: 1\n*k : 2", "written twice"),
        ("!!python/name:os.system a: 1", "is not allowed"),
        ("a: !!int x", "is no `!!int`"),
        ('a: "\\ud83d"', "not valid YAML"),
    ],
)
def test_what_has_no_one_meaning_is_one_mistake(text, problem):
    (mistake,) = read(text)
    assert problem in mistake
