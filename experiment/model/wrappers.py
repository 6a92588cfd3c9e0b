"""Giving saved weights the names that they have in a model which wraps them, or which they wrapped."""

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
    """Return the saved weights, and each also under the name that it has inside the model's wrappers.

    A wrapper may be around the whole model, as `backbone.` in `backbone.fc.weight` is, or around one layer,
    as `base.` in `fc.base.weight` is. The saved weights may also come from a wrapper that the model lacks.
    `path` is their file, for messages. A model with `adapt_weights` names the weights itself.
    """
    if hasattr(users_module(model), "adapt_weights") and not has_peft_layers(model):
        return weights
    places = Places(model)
    translated = translate_weights(model, weights)
    shapes = {str(name): known_shape(value) for name, value in translated.items()}
    if all(name in shapes for name in places.shapes):
        return weights
    unmoved = places.assign(shapes, "", "")
    moves = {prefixes: places.assign(shapes, *prefixes) for prefixes in places.likely_moves(shapes)}
    moves = {prefixes: sources for prefixes, sources in moves.items() if len(sources) > len(unmoved)}
    sources, old, new = unmoved, "", ""
    if moves:
        most = max(map(len, moves.values()))
        (old, new), *rivals = sorted(prefixes for prefixes in moves if len(moves[prefixes]) == most)
        sources = moves[old, new]
        if other := next((rival for rival in rivals if moves[rival] != sources), None):
            raise ambiguous(path, f"`{old}*` as `{new}*`", f"`{other[0]}*` as `{other[1]}*`")
        log.info(f"`{old}*` in {display_path(path)} is loaded as `{new}*`")
    if all(key == name for key, name in sources.items()):
        return weights
    places.require_one_place_each(sources, path)
    # A weight of another shape is renamed too, so that it is reported as that.
    unused_names = shapes.keys() - sources.values() - places.shapes.keys()
    sources = places.assign({name: ANY_SHAPE for name in shapes if name in unused_names}, old, new) | sources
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
    """The keys of a model's state dict, by the names that saved weights may have for them."""

    def __init__(self, model: nn.Module) -> None:
        self.shapes = {key: known_shape(value) for key, value in model.state_dict().items()}
        self.shapes |= dict.fromkeys(packed_weights(model))  # These are quantised as they are loaded.
        self.peft_names = unwrapped_names(model)
        self.keys_by_name: dict[str, list[str]] = defaultdict(list)
        for key in self.shapes:
            for name in dict.fromkeys(self.names_of(key)):
                self.keys_by_name[name].append(key)

    def names_of(self, key: str) -> Iterator[str]:
        """Yield the names that a key of the model would have with and without the wrapper of its layer."""
        yield key
        if key in self.peft_names:
            yield from self.peft_names[key]
            return
        yield (plain_key := without_compile_prefix(key))
        *owner, leaf = plain_key.split(".")
        if len(owner) >= 2 and (owner[-2], leaf) == ("parametrizations", "original"):
            yield ".".join([*owner[:-2], owner[-1]])
        elif len(owner) >= 2 and not owner[-1].isdigit():  # A member of a Sequential is not wrapped by it.
            yield ".".join([*owner[:-1], leaf])

    def fits(self, key: str, shape: Shape) -> bool:
        """Return whether a saved weight of this shape can be loaded under a key of the model."""
        return shape == ANY_SHAPE or self.shapes[key] in (None, shape)

    def assign(self, shapes: Mapping[str, Shape], old: str, new: str) -> dict[str, str]:
        """Return the saved name for each key that gets a weight, if the prefix `old` becomes `new`."""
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
        """Return each `(old prefix, new prefix)` that places most of the saved weights, or fills most keys.

        Fewer could match by chance.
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
        """Raise InputError if a saved weight fits several modules of a wrapper that is not peft's."""
        keys_by_source: dict[str, str] = {}
        for key, name in sources.items():
            if key not in self.peft_names and keys_by_source.setdefault(name, key) != key:
                raise ambiguous(path, f"`{name}` as `{keys_by_source[name]}`", f"`{name}` as `{key}`")


def splits_of(name: str) -> Iterator[tuple[str, str]]:
    """Yield `(prefix, rest)` for each short prefix of a dotted name, the empty one first."""
    parts = name.split(".")
    for count in range(min(len(parts), MAX_PREFIX_PARTS + 1)):
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])
