"""The two ways to combine loaders: each batch from one of them, or one batch from each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from concern.config.markers import Objection
from concern.errors import InputError, suggest
from concern.imaging.uint8 import Uint8Batch
from concern.seeding import generator
from data.loading.sampler import Position
from data.loading.several_feed import SeveralLoaders


@dataclass(kw_only=True)
class MixedLoaders(SeveralLoaders):
    """Each batch comes from one of the loaders, which is drawn by weight.

    Args:
        weights: How often each loader is drawn, by name; by default in proportion to the loaders' lengths.
        batches: The number of batches in an epoch; by default as many as the loaders have together.
        named: Whether a batch is `{name: batch}`, so that the model knows which loader it came from.
    """

    weights: dict[str, PositiveFloat] = field(default_factory=dict)
    batches: PositiveInt | None = None
    named: bool = False

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        """Yield the config errors in `loaders`, and any mismatch between its names and those in `weights`."""
        yield from SeveralLoaders.objections(arguments)
        loaders, weights = arguments["loaders"], arguments.get("weights") or {}
        unknown = [name for name in weights if name not in loaders]
        for name in unknown:
            yield Objection("weights", f"there is no loader `{name}`", suggest(name, loaders))
        if weights and not unknown:
            for name in loaders:
                if name not in weights:
                    yield Objection("weights", f"the loader `{name}` has no weight", "give each loader one")

    def choose(self, lengths: dict[str, int | None], seed: int, position: Position) -> list[str]:
        """Draw one loader at random for the batch at `position`, and return its name in a list.

        Without `weights`, the loaders are weighted by `lengths`, their numbers of batches per epoch.
        """
        names = list(lengths)
        weights = np.array([(self.weights or lengths)[name] for name in names], np.float64)
        drawn = generator(seed, "mix", *position).choice(len(names), p=weights / weights.sum())
        return [names[drawn]]

    def join(self, contents: dict[str, Any]) -> Any:
        return named_batches(contents) if self.named else next(iter(contents.values()))

    def epoch_length(self, lengths: dict[str, int | None]) -> int | None:
        """Return the number of batches in a training epoch: `batches`, or else the sum of `lengths`.

        `lengths` has each loader's number of batches. If one is unknown, so is the sum, which is then None.
        An unknown length also raises an InputError unless `weights` is given.
        """
        unknown = [name for name, length in lengths.items() if not length]
        if unknown and not self.weights:
            raise InputError(f"the loader `{unknown[0]}` has no length to weight it by; give `weights`")
        if self.batches:
            return self.batches
        return None if unknown else sum(filter(None, lengths.values()))


@dataclass(kw_only=True)
class ZippedLoaders(SeveralLoaders):
    """Each batch is a dict that holds one batch of every loader, under its name.

    Args:
        length: Which loader sets the epoch's length. Shorter ones restart, and longer ones carry over.
    """

    length: Literal["longest", "shortest"] = "longest"

    def choose(self, lengths: dict[str, int | None], seed: int, position: Position) -> list[str]:
        return list(lengths)

    def join(self, contents: dict[str, Any]) -> Any:
        return named_batches(contents)

    def epoch_length(self, lengths: dict[str, int | None]) -> int | None:
        """Return the number of batches of the longest or the shortest loader, or None if any is unknown."""
        known = list(filter(None, lengths.values()))
        if len(known) < len(lengths):
            return None
        return max(known) if self.length == "longest" else min(known)

    def is_epoch_over(self, finished: frozenset[str]) -> bool:
        return super().is_epoch_over(finished) if self.length == "longest" else bool(finished)

    def require_fair_shares(self, processes: int) -> None:
        """Raise an InputError unless each process gets the same fraction of every loader's batch.

        A process's gradient has one weight, which is its fraction of the smallest batch.
        """
        sizes = {
            name: loader.batch_size for name, loader in self.loaders.items() if loader.batch_sampler is None
        }
        uneven = [name for name, size in sizes.items() if size % processes]
        if uneven and len(set(sizes.values())) > 1:
            raise InputError(
                f"the zipped batches differ in size, so each must divide evenly among the {processes} "
                f"processes; make `loaders.{uneven[0]}.batch_size` a multiple of {processes}"
            )


def named_batches(contents: dict[str, Any]) -> dict[str, Any]:
    """Return `{loader name: batch}` as the combined batch.

    If any batch is a Uint8Batch, whose images are not yet converted to floats, the result is a Uint8Batch
    too. That makes `to_device` look inside it and convert them.
    """
    if any(type(content) is Uint8Batch for content in contents.values()):
        return Uint8Batch(contents)
    return dict(contents)
