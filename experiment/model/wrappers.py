"""Renaming saved weights for fine-tuning, when only one of the two models wraps a module in another."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from concern.errors import InputError
from concern.files import display_path
from experiment.model.peft_layers import has_peft_layers, unwrapped_names
from experiment.model.prefixes import without_compile_prefix
from experiment.model.quantized import packed_weights
from experiment.model.weights import known_shape, translate_weights
from structure.joined import users_module

log = logging.getLogger("labrig")

MAX_PREFIX_PARTS = 3
Shape = tuple[int, ...] | None
ANY_SHAPE = (-1,)


def with_model_names(model: nn.Module, weights: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the saved weights, renamed to match the model's keys where a wrapper module makes them differ.

    The model may wrap the whole saved model, so that `fc.weight` becomes `backbone.fc.weight`, or one layer,
    so that it becomes `fc.base.weight`. The saved names may also have a wrapper's prefix that the model
    lacks. Raise InputError if two renamings fit equally well. `path` is the weights' file, for messages. A
    model with an `adapt_weights` method and no peft layers does its own renaming, so nothing is renamed for
    it.
    """
    if hasattr(users_module(model), "adapt_weights") and not has_peft_layers(model):
        return weights
    places = Places(model)
    translated = translate_weights(model, weights)
    shapes = {str(name): known_shape(value) for name, value in translated.items()}
    if all(name in shapes for name in places.shapes):
        return weights
    # A "move" replaces one prefix of the saved names with another. "Sources" map model keys to saved names.
    unmoved_sources = places.assign(shapes, "", "")
    moves = {prefixes: places.assign(shapes, *prefixes) for prefixes in places.likely_moves(shapes)}
    moves = {prefixes: sources for prefixes, sources in moves.items() if len(sources) > len(unmoved_sources)}
    sources, old_prefix, new_prefix = unmoved_sources, "", ""
    if moves:
        most_matches = max(map(len, moves.values()))
        (old_prefix, new_prefix), *rivals = sorted(
            prefixes for prefixes in moves if len(moves[prefixes]) == most_matches
        )
        sources = moves[old_prefix, new_prefix]
        if rival_move := next((rival for rival in rivals if moves[rival] != sources), None):
            raise ambiguous(
                path, f"`{old_prefix}*` as `{new_prefix}*`", f"`{rival_move[0]}*` as `{rival_move[1]}*`"
            )
        log.info(f"`{old_prefix}*` in {display_path(path)} is loaded as `{new_prefix}*`")
    if all(key == name for key, name in sources.items()):
        return weights
    places.require_one_place_each(sources, path)
    # A weight of the wrong shape is renamed too, so that loading reports its shape and not a missing key.
    unused_names = shapes.keys() - sources.values() - places.shapes.keys()
    sources = (
        places.assign({name: ANY_SHAPE for name in shapes if name in unused_names}, old_prefix, new_prefix)
        | sources
    )
    used_names = set(sources.values())
    renamed = {name: value for name, value in translated.items() if name not in used_names}
    return renamed | {key: translated[name] for key, name in sources.items()}


def ambiguous(path: Path, first: str, second: str) -> InputError:
    """Return the error for weights that could be loaded in two ways, which `first` and `second` describe."""
    return InputError(
        f"the weights in {display_path(path)} fit this model equally well with {first} and with {second}; "
        "give the model a method `adapt_weights(state_dict)` that renames them"
    )


class Places:
    """An index of a model's state dict keys, by each name that a saved weight could have for the key."""

    def __init__(self, model: nn.Module) -> None:
        """Record each key's shape (None accepts any shape), and index the keys by their possible names."""
        self.shapes = {key: known_shape(value) for key, value in model.state_dict().items()}
        self.shapes |= dict.fromkeys(packed_weights(model))  # These are quantised as they are loaded.
        self.peft_names = unwrapped_names(model)
        self.keys_by_name: dict[str, list[str]] = defaultdict(list)
        for key in self.shapes:
            for name in dict.fromkeys(self.names_of(key)):
                self.keys_by_name[name].append(key)

    def names_of(self, key: str) -> Iterator[str]:
        """Yield a state dict key, and then the names that it would have if its layer were not wrapped.

        For example, `fc.base.weight` and `fc.parametrizations.weight.original` both also yield `fc.weight`.
        """
        yield key
        if key in self.peft_names:
            yield from self.peft_names[key]
            return
        yield (plain_key := without_compile_prefix(key))
        *owner, leaf = plain_key.split(".")
        if len(owner) >= 2 and (owner[-2], leaf) == ("parametrizations", "original"):
            yield ".".join([*owner[:-2], owner[-1]])
        elif len(owner) >= 2 and not owner[-1].isdigit():  # A Sequential does not count as a wrapper.
            yield ".".join([*owner[:-1], leaf])

    def fits(self, key: str, shape: Shape) -> bool:
        """Return whether a saved weight of this shape can be loaded under a key of the model."""
        return shape == ANY_SHAPE or self.shapes[key] in (None, shape)

    def assign(self, shapes: Mapping[str, Shape], old: str, new: str) -> dict[str, str]:
        """Match saved weights to the model's keys, after replacing the prefix `old` of their names by `new`.

        `shapes` has each saved weight's shape by its name. Return `{model's key: saved name}` for the weights
        whose name and shape match.
        """
        sources: dict[str, str] = {}
        for name, shape in shapes.items():
            if not name.startswith(old):
                continue
            moved_name = new + name.removeprefix(old)
            if moved_name in self.shapes:
                if self.fits(moved_name, shape):
                    sources[moved_name] = name
                continue
            for key in self.keys_by_name.get(moved_name, ()):
                if self.fits(key, shape):
                    sources.setdefault(key, name)
        return sources

    def likely_moves(self, shapes: Mapping[str, Shape]) -> list[tuple[str, str]]:
        """Return the `(old prefix, new prefix)` replacements that could make saved names match the model's.

        `shapes` has each saved weight's shape by its name. A replacement must match more than half of the
        saved weights or of the model's keys, since fewer could match by chance.
        """
        prefixes_by_rest = defaultdict(list)
        for name, keys in self.keys_by_name.items():
            for prefix, rest in splits_of(name):
                prefixes_by_rest[rest].append((prefix, [self.shapes[key] for key in keys]))
        counts: Counter[tuple[str, str]] = Counter()
        for name, shape in shapes.items():
            for old, rest in splits_of(name):
                for new, fitting_shapes in prefixes_by_rest.get(rest, ()):
                    counts[old, new] += shape in fitting_shapes or None in fitting_shapes
        return [move for move, count in counts.items() if 2 * count > min(len(shapes), len(self.shapes))]

    def require_one_place_each(self, sources: Mapping[str, str], path: Path) -> None:
        """Raise InputError if one saved weight was matched to several of the model's keys, other than peft's.

        `sources` maps the model's keys to saved names, and `path` is the weights' file, for the message.
        """
        keys_by_source: dict[str, str] = {}
        for key, name in sources.items():
            if key not in self.peft_names and keys_by_source.setdefault(name, key) != key:
                raise ambiguous(path, f"`{name}` as `{keys_by_source[name]}`", f"`{name}` as `{key}`")


def splits_of(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a dotted name into `(prefix, rest)`, with up to MAX_PREFIX_PARTS in the prefix.

    For example, `a.b.c` gives `("", "a.b.c")`, `("a.", "b.c")` and `("a.b.", "c")`.
    """
    parts = name.split(".")
    for count in range(min(len(parts), MAX_PREFIX_PARTS + 1)):
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])
