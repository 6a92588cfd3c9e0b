"""Merging layers and `base`, and filling in `${}`, `$load_root$` and `$Class`.

To "settle" a node is to resolve its top level and leave its children. That is done on demand, so a value may
refer to any other, in any order.
"""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from concern.config import limits, syntax
from concern.config.compose import ROOT, Composition
from concern.config.merging import merge_tables, patch_items
from concern.config.mistakes import Budget
from concern.config.nodes import (
    Broken,
    Entry,
    Items,
    KeyPath,
    Layers,
    Node,
    Origin,
    Reference,
    Scalar,
    Table,
    describe,
)
from concern.config.overrides import split_path, target
from concern.errors import suggest

DEFAULT_LOAD_ROOT = "datasets"


class Resolver:
    def __init__(self, composition: Composition, fields: Collection[str]) -> None:
        self.definitions = composition.definitions
        self.report = composition.report
        self.fields = fields
        self.budget = Budget(self.report)
        self.merging = Budget(self.report)
        self.settled: dict[Node, Node] = {}
        self.settling: dict[Node, KeyPath] = {}
        self.used_definitions: set[str] = set()  # definitions that `base` or `${}` used
        self.uses_load_root = False
        self.characters = 0

    def resolve(self) -> dict[str, Node]:
        """Each definition as a tree of its own, which shares no node and holds no layers."""
        return {name: self.expand(node, path_of(name), {}) for name, node in self.definitions.items()}

    def expand(self, node: Node, path: KeyPath, around: dict[Node, KeyPath]) -> Node:
        self.budget.spend(node.origin, len(path), path)
        settled = self.settle(node, path)
        if settled in around:
            return self.cycle(node.origin, [around[settled], path, around[settled]])
        if not isinstance(settled, Items | Table):
            return replace(settled)
        around = {**around, settled: path}
        if isinstance(settled, Items):
            items = [self.expand(item, (*path, str(i)), around) for i, item in enumerate(settled.items)]
            return Items(settled.origin, items)
        entries = {
            key: Entry(replace(entry.key), self.expand(entry.node, (*path, key), around))
            for key, entry in settled.entries.items()
        }
        return replace(settled, entries=entries)

    def settle(self, node: Node, path: KeyPath) -> Node:
        """The node with its own level resolved; its children are left as they are."""
        if node in self.settled:
            return self.settled[node]
        if node in self.settling:
            nodes = list(self.settling)
            paths = list(self.settling.values())[nodes.index(node) :]
            last = nodes[-1]
            culprit = last.get("base") if isinstance(last, Table) else None
            return self.cycle((culprit or last).origin, [*dict.fromkeys(paths), paths[0]])
        self.settling[node] = path
        self.merging.spend(node.origin, len(self.settling) // 2, path, values=0)
        result = node
        if isinstance(node, Layers):
            result = self.flatten(node.layers, path)
        elif isinstance(node, Table) and "base" in node.entries:
            result = self.inherit(node, path)
        elif isinstance(node, Scalar) and not node.literal:
            result = self.interpret(node, path)
        del self.settling[node]
        self.settled[node] = result
        return result

    def cycle(self, origin: Origin, paths: list[KeyPath]) -> Broken:
        names = " → ".join(".".join(path) or ROOT for path in paths)
        return self.report.add(
            origin, paths[-2], f"these form a cycle: {names}", "give one a value of its own"
        )

    def flatten(self, layers: list[Node], path: KeyPath) -> Node:
        # Only a mapping without a `base` of its own merges; anything else hides what is beneath it.
        start = len(layers) - 1
        while start and isinstance(top := layers[start], Table) and "base" not in top.entries:
            start -= 1
        result = self.settle(layers[start], path)
        for layer in layers[start + 1 :]:
            assert isinstance(layer, Table)
            result = self.lay(result, layer, path)
        return result

    def inherit(self, table: Table, path: KeyPath) -> Node:
        base = table.entries["base"].node
        if not isinstance(base, Scalar):
            problem = f"expected the name of a definition, found {describe(base)}"
            return self.report.add(base.origin, (*path, "base"), problem, "write `base_` for an argument")
        name = base.text.removeprefix("^")
        if not self.is_defined(name, base.origin, (*path, "base"), "write `base_` for an argument"):
            return Broken(base.origin)
        self.used_definitions.add(name)
        merged = self.lay(self.settle(self.definitions[name], path_of(name)), table.without("base"), path)
        return replace(merged, origin=table.origin)

    def lay(self, under: Node, over: Table, path: KeyPath) -> Node:
        if isinstance(under, Reference) and "class" not in over.entries:
            self.used_definitions.add(under.name)
        under = self.follow(under)
        if isinstance(under, Table):
            self.merging.spend(over.origin, 0, path, values=len(under.entries) // 8)
            return merge_tables(under, over, lambda node: self.class_name(node, path), path, self.report)
        if isinstance(under, Items) and "class" not in over.entries:
            return patch_items(under, over, lambda node: self.class_name(node, path), path, self.report)
        if isinstance(under, Scalar) and not under.null:
            return replace(over, laid_over=under)
        return under if isinstance(under, Broken) else over

    def follow(self, node: Node) -> Node:
        """What a reference stands for."""
        for _ in range(limits.NESTING):
            if not isinstance(node, Reference):
                break
            node = self.settle(self.definitions[node.name], path_of(node.name))
        return node

    def class_name(self, node: Node, path: KeyPath) -> str | None:
        node = self.follow(self.settle(node, path))
        name = None
        if isinstance(node, Table):
            name = node.get("class") or node.get("cls")
        elif isinstance(node, Items) and node.items:
            name = node.items[0]
        if name:
            node = self.settle(name, path)
        return node.text if isinstance(node, Scalar) else None

    def is_defined(self, name: str, origin: Origin, path: KeyPath, otherwise: str) -> bool:
        if name not in self.definitions:
            fix = suggest(name, self.definitions.keys() - {ROOT}, f"add it under `define`, or {otherwise}")
            self.report.missing(origin, path, f"nothing is defined as `{name}`", fix)
        return name in self.definitions

    def interpret(self, scalar: Scalar, path: KeyPath) -> Node:
        text, origin = scalar.text, scalar.origin
        if marked := syntax.REFERENCE.fullmatch(text) or syntax.CLASS.fullmatch(text):
            marks, name = marked.groups()
            if len(marks) > 1:
                return Scalar(origin, text[1:], quoted=True, literal=True)
            if marks == "$":
                return Table(origin).put("class", Scalar(origin, name))
            defined = self.is_defined(name, origin, path, f"write `^{text}` for text")
            return Reference(origin, name) if defined else Broken(origin)
        if (whole := syntax.PLACEHOLDER.fullmatch(text)) and whole[1] == "$":
            value = self.fill(whole[2], origin, path)
            if not isinstance(value, Scalar):
                return value
            return replace(value, origin=origin, filled_from=(value.origin, *value.filled_from))
        return self.interpolate(scalar, path) if "$" in text else scalar

    def interpolate(self, scalar: Scalar, path: KeyPath) -> Node:
        """Fill the placeholders inside longer text. Before one, each `$$` is a plain dollar."""
        pieces = syntax.PLACEHOLDER.split(scalar.text)
        filled_from: dict[Origin, None] = {}
        for index in range(1, len(pieces), 3):
            escaped, live = divmod(len(pieces[index]), 2)
            pieces[index] = "$" * escaped
            if live:
                value = self.fill(pieces[index + 1], scalar.origin, path)
                if isinstance(value, Broken):
                    return value
                if not isinstance(value, Scalar):
                    problem = f"`${pieces[index + 1]}` is {describe(value)}, which cannot be part of a text"
                    return self.report.add(scalar.origin, path, problem, "name a single value")
                pieces[index + 1] = value.text
                filled_from |= dict.fromkeys([value.origin, *value.filled_from])
        self.characters += sum(map(len, pieces))
        if self.characters > limits.TEXT_LENGTH:
            problem = f"`${{}}` puts together more than {limits.TEXT_LENGTH:,} characters"
            raise self.report.past_limit(scalar.origin, path, problem, "look for text that multiplies")
        return Scalar(
            scalar.origin, "".join(pieces), scalar.quoted, literal=True, filled_from=(*filled_from,)
        )

    def fill(self, placeholder: str, origin: Origin, path: KeyPath) -> Node:
        if placeholder in ("load_root$", "{load_root}"):
            return self.load_root(origin)
        if not placeholder.endswith("}"):
            return self.report.add(
                origin, path, "this `${` is not closed", "add `}`, or write `$${` for text"
            )
        inside = placeholder[1:-1].strip()
        if not inside.startswith("env:"):
            return self.look_up(split_path(inside), origin, path)
        name, has_default, default = (part.strip() for part in inside.removeprefix("env:").partition(","))
        if name not in os.environ and not has_default:
            fix = f"set it, or give a default: `${{env:{name},value}}`"
            return self.report.add(origin, path, f"the environment variable `{name}` is not set", fix)
        return Scalar(origin, os.environ.get(name, default), literal=True)

    def load_root(self, origin: Origin) -> Scalar:
        self.uses_load_root = True
        given = self.peek(("load_root",))
        folder = given.text if isinstance(given, Scalar) and not given.null else DEFAULT_LOAD_ROOT
        filled_from = (given.origin,) if given else ()
        return Scalar(origin, str(absolute(folder)), quoted=True, literal=True, filled_from=filled_from)

    def peek(self, keys: KeyPath) -> Node | None:
        """The experiment's value at a path, if it has one."""
        node = self.settle(self.definitions[ROOT], ())
        for depth, key in enumerate(keys, 1):
            child = children(node).get(key)
            if child is None:
                return None
            node = self.follow(self.settle(child, keys[:depth]))
        return node

    def look_up(self, keys: KeyPath, origin: Origin, path: KeyPath) -> Node:
        name, rest = target(keys, self.definitions, self.fields)
        self.used_definitions.add(name)
        walked = path_of(name)
        node = self.settle(self.definitions[name], walked)
        for key in rest:
            node = self.follow(node)
            if isinstance(node, Broken):
                break
            inside = children(node)
            if key not in inside:
                problem = (
                    f"`${{{'.'.join(keys)}}}` finds no `{key}` in {'.'.join(walked) or 'the experiment'}"
                )
                names = list(inside)
                if not walked:
                    names += self.definitions.keys() - {ROOT}
                if (written := ".".join(keys)).startswith("oc.env:"):  # OmegaConf's spelling
                    fix = f"write `${{{written.removeprefix('oc.')}}}`"
                elif key.isupper() and not walked:
                    fix = f"write `${{env:{key}}}`"
                else:
                    fix = suggest(key, names, "write that value in the file; defaults are not seen here")
                return self.report.missing(origin, path, problem, fix)
            walked = (*walked, key)
            node = self.settle(inside[key], walked)
        return node


def path_of(name: str) -> KeyPath:
    return () if name == ROOT else (name,)


def children(node: Node) -> dict[str, Node]:
    if isinstance(node, Table):
        return {key: entry.node for key, entry in node.entries.items()}
    return {str(index): item for index, item in enumerate(node.items)} if isinstance(node, Items) else {}


def absolute(text: str) -> Path:
    # Unlike Path's methods, these leave links alone and take any text.
    return Path(os.path.abspath(os.path.expanduser(text.replace("\0", ""))))  # noqa: PTH100, PTH111
