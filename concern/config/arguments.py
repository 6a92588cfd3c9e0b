"""Matching the keys written for one component with its constructor's parameters."""

import inspect
from dataclasses import dataclass, replace
from types import GenericAlias
from typing import TYPE_CHECKING, Any, get_args

from concern.config.advice import is_key_of, misplaced_key_hint, other_tools_key_hint
from concern.config.compose import ROOT, SECTIONS
from concern.config.nodes import Broken, Entry, Items, KeyPath, Node, Reference, Scalar, Table, describe
from concern.config.plan import Call
from concern.config.shapes import ANYTHING, NULL, Listed, Shape, Slot, in_words, shapes_of
from concern.config.signature import REQUIRED, Parameter, is_configurable, signature_of
from concern.config.syntax import ARGUMENT_SUFFIXES, unescape_key
from concern.errors import nearest, suggest

if TYPE_CHECKING:
    from concern.config.check import Checker

Kind = inspect.Parameter


@dataclass
class GivenArgument:
    """An argument as it was written."""

    entry: Entry
    path: KeyPath
    table: Table | None = None

    def drop(self) -> None:
        """Take it out of the tree too, so that the saved file holds only what counts."""
        if self.table:
            self.table.entries.pop(self.entry.key.text, None)


def is_unset(node: Node, shapes: tuple[Shape, ...]) -> bool:
    """Whether this is a null that takes an inherited value away, as opposed to the value None."""
    return isinstance(node, Scalar) and node.unsets and NULL not in shapes and ANYTHING not in shapes


def with_nested(shapes: tuple[Shape, ...], outer: Slot) -> tuple[Shape, ...]:
    """These shapes, with `outer` in place of any slot for a component of its kind."""
    assert outer.supplied
    nested: list[Shape] = []
    for shape in shapes:
        if isinstance(shape, Listed):
            shape = replace(shape, items=[with_nested(item, outer) for item in shape.items])
        elif isinstance(shape, Slot) and not shape.uncalled and not outer.lacking(shape.wanted):
            shape = replace(outer, supplied=replace(outer.supplied, extra=()))
        nested.append(shape)
    return tuple(nested)


class ArgumentChecker:
    """Fills in a Call's arguments.

    They come from the component's own mapping, and from the keys "beside" it: the `model_args` or
    `model_kwargs` written next to `model`.
    """

    def __init__(self, checker: "Checker", call: Call, slot: Slot) -> None:
        self.checker = checker
        self.report = checker.report
        self.call = call
        self.name = call.name
        self.signature = signature_of(call.component)
        self.class_keys = ("class", "cls") if slot.role and slot.role.listed else ("class",)
        self.supplied = slot.supplied.names if slot.supplied else ()
        self.parameters = {
            key: one for key, one in self.signature.parameters.items() if key not in self.supplied
        }
        if slot.supplied:
            for key, annotation in slot.supplied.stricter:
                if key in self.parameters:
                    default = self.parameters[key].default
                    if isinstance(default, tuple) and get_args(annotation)[1:] == (...,):
                        annotation = GenericAlias(tuple, get_args(annotation)[:1] * len(default))
                    shapes = shapes_of(annotation)
                    if NULL in self.parameters[key].shapes:
                        shapes += (NULL,)
                    self.parameters[key] = replace(self.parameters[key], shapes=shapes)
            for key, one in self.parameters.items():
                if key in slot.supplied.unless_given and one.required:
                    self.parameters[key] = replace(one, default=None)
                elif slot.supplied.nests:
                    self.parameters[key] = replace(one, shapes=with_nested(one.shapes, slot))
            for key, annotation in slot.supplied.extra:
                self.parameters.setdefault(key, Parameter(shapes_of(annotation), default=None))
        self.slots = [
            key for key, one in self.parameters.items() if any(isinstance(s, Slot) for s in one.shapes)
        ]
        self.given: dict[str, GivenArgument] = {}
        self.excused: set[str] = set()  # parameters whose absence is already explained by a misspelt key

    def check(self, node: Table, beside: tuple[Entry, ...]) -> None:
        failures = self.report.failures
        self.gather(node, self.call.path)
        for entry in beside:
            self.gather_beside(entry)
        self.drop_keys_of_replaced_class(node)
        self.choose_among_alternatives()
        self.require_unless_replaced()
        besides = {key: self.take_beside(key) for key in self.slots}
        for key, given in list(self.given.items()):
            parameter = self.parameters.get(key) or self.unknown(key, given)
            if parameter and not parameter.required and is_unset(given.entry.node, parameter.shapes):
                given.drop()
            elif parameter:
                plan = self.checker.value(
                    given.entry.node, parameter.shapes, given.path, besides.get(key, ())
                )
                self.call.arguments[key], self.call.nodes[key] = plan, given.entry.node
                if parameter.no_effect and plan:
                    problem = f"`{key}` does nothing: {parameter.no_effect.reason}"
                    self.report.warn(given.entry.key.origin, given.path, problem, "remove it")
        if not self.checker.templates:
            self.report_missing()
            if self.report.failures == failures and not self.report.incomplete:
                self.report_objections()
        self.pass_by_position()

    def gather(self, table: Table, path: KeyPath) -> None:
        for key, entry in list(table.entries.items()):
            if key in self.class_keys and path == self.call.path:
                continue
            name = key if key in self.parameters else unescape_key(key)
            if name not in self.parameters and name.removesuffix("_class") in self.slots:
                name = name.removesuffix("_class")
            self.add(name, GivenArgument(entry, (*path, key), table))

    def gather_beside(self, entry: Entry) -> None:
        path = (*self.call.path[:-1], entry.key.text) if entry.key.text else self.call.path
        node = entry.node
        if isinstance(node, Reference):
            self.checker.used.add(node.name)
            node = self.checker.definitions[node.name]
        if isinstance(node, Table):
            self.gather(node, path)
        elif isinstance(node, Items):
            self.gather_positional(node, path, first=0 if entry.key.text else 1)
        elif isinstance(node, Broken):
            self.excused.update(self.parameters)
            self.report.failures += 1
        elif not (isinstance(node, Scalar) and node.null):
            self.excused.update(self.parameters)
            problem = f"expected the arguments of {self.name}, found {describe(node)}"
            self.report.add(node.origin, path, problem, "write them as `{name: value}`")

    def gather_positional(self, node: Items, path: KeyPath, first: int) -> None:
        names = [key for key, one in self.parameters.items() if one.kind is not Kind.KEYWORD_ONLY]
        for index, item in enumerate(node.items):
            if index == len(names):
                problem = f"{self.name} takes {len(names)} arguments by position"
                self.report.add(item.origin, path, problem, "name the arguments in a mapping")
                return
            key = Scalar(item.origin, names[index])
            if self.parameters[key.text].kind is Kind.VAR_POSITIONAL:
                self.add(key.text, GivenArgument(Entry(key, Items(item.origin, node.items[index:])), path))
                return
            self.add(key.text, GivenArgument(Entry(key, item), (*path, str(index + first))))

    def add(self, name: str, given: GivenArgument) -> None:
        self.given[name] = self.later(self.given[name], given) if name in self.given else given

    def later(self, one: GivenArgument, other: GivenArgument) -> GivenArgument:
        """Of two keys for one argument, keep the later file's or override's. In one file they clash."""
        earlier, later = sorted((one, other), key=lambda given: given.entry.rank)
        if earlier.entry.rank == later.entry.rank:
            problem = f"`{later.path[-1]}` clashes with `{earlier.path[-1]}` at {earlier.entry.key.origin}"
            self.report.add(later.entry.key.origin, later.path, problem, "keep one of them")
        earlier.drop()
        return later

    def drop_keys_of_replaced_class(self, node: Table) -> None:
        """A component's `stands_in_for` names a class that an earlier file may have meant without saying."""
        replaced: Any = getattr(self.call.component, "stands_in_for", None)
        if replaced and (name := node.entries.get("class")):
            for key in signature_of(replaced).parameters.keys() - self.parameters.keys():
                if key in self.given and self.given[key].entry.rank < name.rank:
                    self.given.pop(key).drop()

    def choose_among_alternatives(self) -> None:
        """A component's `alternatives` names two keys, of which only one may be given."""
        keys: Any = getattr(self.call.component, "alternatives", ())
        given = [self.given[key] for key in keys if key in self.given] if isinstance(keys, tuple) else []
        if len(given) == 2 and not any(getattr(one.entry.node, "null", False) for one in given):
            winner = self.later(*given)
            losing_key = keys[1] if winner is given[0] else keys[0]
            loser = self.given.pop(losing_key)
            if losing_key in self.slots and winner.entry.key.origin.source.is_override:
                problem = f"`{winner.path[-1]}` replaces the file's `{loser.path[-1]}`"
                fix = f"to keep that, change its own arguments, under `{'.'.join(loser.path)}`"
                self.report.warn(winner.entry.key.origin, winner.path, problem, fix)

    def require_unless_replaced(self) -> None:
        """A component's `required_unless` names, for a key, the own or top-level keys that can stand in."""
        root = self.checker.definitions.get(ROOT)
        written = {key: one.node for key, one in getattr(root, "entries", {}).items()}
        written |= {key: given.entry.node for key, given in self.given.items()}
        present = {key for key, node in written.items() if not getattr(node, "null", False)}
        for key, others in getattr(self.call.component, "required_unless", {}).items():
            if key in self.parameters and present.isdisjoint(others):
                shapes = tuple(shape for shape in self.parameters[key].shapes if shape is not NULL)
                self.parameters[key] = replace(self.parameters[key], shapes=shapes, default=REQUIRED)

    def take_beside(self, key: str) -> tuple[Entry, ...]:
        names = [key + suffix for suffix in ARGUMENT_SUFFIXES if key + suffix not in self.parameters]
        beside = [self.given.pop(name) for name in names if name in self.given]
        if beside and key not in self.given and not self.parameters[key].required:
            origin, path = beside[0].entry.key.origin, beside[0].path
            self.report.missing(origin, path, f"`{path[-1]}` has no class to go to", f"add `{key}: …`")
        return tuple(given.entry for given in beside)

    def unknown(self, key: str, given: GivenArgument) -> Parameter | None:
        origin = given.entry.key.origin
        if key in self.supplied:
            self.report.add(origin, given.path, f"labrig supplies `{key}` itself", "remove it")
            return None
        if self.signature.open and not is_configurable(self.call.component):
            return Parameter((ANYTHING,))
        names = [*self.parameters]
        if not self.call.path:
            if not origin.source.is_override:
                names += SECTIONS
            else:  # an override, whose path may start at a definition
                names += self.checker.definitions.keys() - {ROOT}
        suffixes = [suffix for suffix in ("_args", "_class") if nearest(key[-len(suffix) :], [suffix])]
        spellings = [slot + suffix for slot in self.slots for suffix in suffixes]
        match = nearest(key, [*names, *spellings, "class", "base"])
        fix = f"did you mean `{match}`?" if match else suggest(key, names)
        if ours := other_tools_key_hint(key, self.call, self.checker.registry):
            match, fix = match if match and match in ours else None, ours
        elif elsewhere := misplaced_key_hint(key, self.call, self.checker.definitions, origin, match):
            match, fix = None, elsewhere
        elif len(self.call.path) == 1 and not match and is_key_of(key, self.checker.root):
            fix = f"move `{key}` to the top level"
        if self.signature.open:
            if origin.source.name != "flag":  # a flag reaches it through `cmd`
                self.report.warn(origin, given.path, f"{self.name} has no State `{key}`", fix)
            return Parameter((ANYTHING,))
        self.report.add(origin, given.path, f"unknown key `{key}` for {self.name}", fix)
        if match in self.parameters and match not in self.given:
            self.excused.add(match)
            self.check_misspelt_section(given, self.parameters[match])
        return None

    def check_misspelt_section(self, given: GivenArgument, parameter: Parameter) -> None:
        """Check a misspelt section as the one that was meant, to report its own mistakes too."""
        if isinstance(given.entry.node, Table) and any(isinstance(one, Slot) for one in parameter.shapes):
            self.checker.value(given.entry.node, parameter.shapes, given.path)

    def report_missing(self) -> None:
        for key, parameter in self.parameters.items():
            if parameter.required and key not in self.given and key not in self.excused:
                fix = f"add `{key}`: {in_words(parameter.shapes)}"
                self.report.missing(self.call.origin, self.call.path, f"{self.name} needs `{key}`", fix)

    def report_objections(self) -> None:
        objections = getattr(self.call.component, "objections", None)
        if not inspect.isroutine(objections):
            return
        for objection in objections(self.call.arguments):
            given = self.given.get(objection.key) if isinstance(objection.key, str) else None
            about = objection.key if isinstance(objection.key, Call) else self.call
            origin, path = (given.entry.key.origin, given.path) if given else (about.origin, about.path)
            tell = self.report.warn if objection.is_warning else self.report.add
            tell(origin, path, objection.problem, objection.fix)

    def pass_by_position(self) -> None:
        """Move what cannot be passed by name, and all before it, into the positional arguments."""
        arguments: dict[str, Any] = self.call.arguments
        keys = list(self.parameters)
        unnamed = [
            index
            for index, (key, one) in enumerate(self.parameters.items())
            if key in arguments and one.kind in (Kind.POSITIONAL_ONLY, Kind.VAR_POSITIONAL)
        ]
        for key in keys[: max(unnamed, default=-1) + 1]:
            value = arguments.pop(key, self.parameters[key].default)
            spread = self.parameters[key].kind is Kind.VAR_POSITIONAL and isinstance(value, list)
            if spread:
                self.call.positional.extend(value)
            else:
                self.call.positional.append(value)
