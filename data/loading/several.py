"""Training on several loaders: each batch from one of them, or one batch from each."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from concern.config.slots import Objection
from concern.errors import InputError, suggest
from concern.imaging.uint8 import Uint8Batch
from concern.seeding import derive_seed, generator
from data.loading.contents import is_hugging_face_stream
from data.loading.feeds import ALONE, Batch, Feed, Peers
from data.loading.loader import DataLoader, Resumed, require_loader
from data.loading.sampler import Position, Share

log = logging.getLogger("labrig")

LAYOUT = "labrig.loaders"


@dataclass(kw_only=True)
class SeveralLoaders(ABC):
    """Each loader goes through epochs of its own, whatever the others do.

    Args:
        loaders: By name.
        num_workers: For each of them, in place of its own.
    """

    loaders: dict[str, DataLoader]
    num_workers: NonNegativeInt | None = None

    stands_in_for = DataLoader

    def __post_init__(self) -> None:
        for name, loader in self.loaders.items():
            require_loader(loader, f"loaders.{name}")

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        if not arguments["loaders"]:
            yield Objection("loaders", "there is no loader", "add one, as `name: {dataset: …}`")
        for name, loader in arguments["loaders"].items():
            if (
                loader.component is DataLoader
                and loader.ready_made is None
                and "dataset" not in loader.arguments
            ):
                yield Objection(loader, f"the loader `{name}` has no `dataset`", "add one")

    @abstractmethod
    def choose(self, lengths: dict[str, int | None], seed: int, position: Position) -> list[str]:
        """The loaders that make this batch."""

    @abstractmethod
    def join(self, contents: dict[str, Any]) -> Any: ...

    @abstractmethod
    def epoch_length(self, lengths: dict[str, int | None]) -> int | None:
        """In batches. With None, an epoch lasts until `is_epoch_over`."""

    def is_epoch_over(self, finished: frozenset[str]) -> bool:
        return finished >= self.loaders.keys()

    def by_name(self) -> dict[str, DataLoader]:
        """Sorted, since no result may depend on how the file is arranged."""
        workers: dict[str, Any] = {} if self.num_workers is None else {"num_workers": self.num_workers}
        return {name: replace(self.loaders[name], **workers) for name in sorted(self.loaders)}

    def without_workers(self) -> Self:
        return replace(self, num_workers=0)

    def feed(
        self,
        seed: int,
        training: bool,
        pin: bool = False,
        max_batches: int | None = None,
        peers: Peers = ALONE,
        resumed: Resumed | None = None,
    ) -> Feed:
        saved, feeds = stored_places(resumed.state if resumed else None), {}
        for name, loader in self.by_name().items():
            own = Resumed(saved[name]["state"]) if name in saved else None
            try:
                feeds[name] = loader.feed(derive_seed(seed, name), training, pin, max_batches, peers, own)
            except InputError as error:
                raise InputError(f"the loader `{name}`: {error}") from None
        for (name, one), (other_name, other) in combinations(feeds.items(), 2):
            if places_in(one) & places_in(other):
                raise InputError(
                    f"the loaders `{name}` and `{other_name}` share a dataset that has only one place or "
                    "epoch; give each a dataset of its own, not a reference to the same one"
                )
        return SeveralFeed(self, feeds, seed, max_batches)


@dataclass(kw_only=True)
class MixedLoaders(SeveralLoaders):
    """Each batch comes from one of the loaders, which is drawn by weight.

    Args:
        weights: Each loader's share of the batches, by name; by default in proportion to their lengths.
        batches: In an epoch; by default as many as the loaders have together.
        named: A batch is `{name: batch}`, so that the model can tell where it is from.
    """

    weights: dict[str, PositiveFloat] = field(default_factory=dict)
    batches: PositiveInt | None = None
    named: bool = False

    @staticmethod
    def objections(arguments: dict[str, Any]) -> Iterator[Objection]:
        yield from SeveralLoaders.objections(arguments)
        loaders, weights = arguments["loaders"], arguments.get("weights") or {}
        unknown = [name for name in weights if name not in loaders]
        for name in unknown:
            yield Objection("weights", f"there is no loader `{name}`", suggest(name, loaders))
        for name in (one for one in loaders if weights and not unknown and one not in weights):
            yield Objection("weights", f"the loader `{name}` has no weight", "give each loader one")

    def choose(self, lengths: dict[str, int | None], seed: int, position: Position) -> list[str]:
        shares = np.array([(self.weights or lengths)[name] for name in lengths], np.float64)
        return [[*lengths][generator(seed, "mix", *position).choice(len(shares), p=shares / shares.sum())]]

    def join(self, contents: dict[str, Any]) -> Any:
        return named_batches(contents) if self.named else next(iter(contents.values()))

    def epoch_length(self, lengths: dict[str, int | None]) -> int | None:
        unknown = [name for name, length in lengths.items() if not length]
        if unknown and not self.weights:
            raise InputError(f"the loader `{unknown[0]}` has no length to weight it by; give `weights`")
        return self.batches or (None if unknown else sum(filter(None, lengths.values())))


@dataclass(kw_only=True)
class ZippedLoaders(SeveralLoaders):
    """Each batch is a dict that holds one batch of every loader, under its name.

    Args:
        length: The loader whose length is an epoch's. The others start again, or go on in the next epoch.
    """

    length: Literal["longest", "shortest"] = "longest"

    def choose(self, lengths: dict[str, int | None], seed: int, position: Position) -> list[str]:
        return list(lengths)

    def join(self, contents: dict[str, Any]) -> Any:
        return named_batches(contents)

    def epoch_length(self, lengths: dict[str, int | None]) -> int | None:
        known = list(filter(None, lengths.values()))
        return (max if self.length == "longest" else min)(known) if len(known) == len(lengths) else None

    def is_epoch_over(self, finished: frozenset[str]) -> bool:
        return super().is_epoch_over(finished) if self.length == "longest" else bool(finished)


def named_batches(contents: dict[str, Any]) -> dict[str, Any]:
    """`to_device` makes floats only in a batch of that type."""
    return (Uint8Batch if Uint8Batch in map(type, contents.values()) else dict)(contents)


def places_in(feed: Feed) -> set[int]:
    """The ids of what keeps a place or an epoch. Each pass over a Hugging Face stream has its own."""
    streams = feed.streams()
    independent = {id(one) for one in streams if is_hugging_face_stream(one)}
    return (set(map(id, streams)) | feed.epoch_keepers()) - independent


def stored_places(state: Any) -> dict[str, Any]:
    return state.get(LAYOUT, {}) if isinstance(state, dict) else {}


class Place(NamedTuple):
    """Where one of the loaders is."""

    position: Position
    bookmark: Any
    has_finished: bool = False  # an epoch of its own, within the run's


class SeveralFeed(Feed):
    """The loaders' batch sizes may differ, so its Position and `samples` count batches."""

    def __init__(
        self, rule: SeveralLoaders, feeds: dict[str, Feed], seed: int, max_batches: int | None
    ) -> None:
        self.rule, self.feeds, self.seed = rule, feeds, seed
        self.lengths = {name: feed.batches_left() for name, feed in feeds.items()}
        self.samples = min(filter(None, (rule.epoch_length(self.lengths), max_batches)), default=None)
        self.places = {name: Place(Position(), feed.bookmark()) for name, feed in feeds.items()}

    def batches_left(self, sample: int = 0) -> int | None:
        return self.samples and max(self.samples - sample, 1)

    def sources(self) -> list[Feed]:
        return list(self.feeds.values())

    def streams(self) -> list[Any]:
        return [stream for feed in self.sources() for stream in feed.streams()]

    def first_batch(self) -> Batch:
        names = self.rule.choose(self.lengths, self.seed, Position())
        return self.joined({name: self.feeds[name].first_batch() for name in names}, 0, Position(0, 1))

    def first_epoch(self) -> Generator[Batch, None, None]:
        for batch in self.all_epochs(Position()):
            yield batch
            if batch.after.epoch:
                return

    def all_epochs(self, start: Position, share: Share = Share()) -> Iterator[Batch]:
        sources = {
            name: feed.all_epochs(self.places[name].position, share) for name, feed in self.feeds.items()
        }
        position = start
        while True:
            batches = {
                name: next(sources[name]) for name in self.rule.choose(self.lengths, self.seed, position)
            }
            places = dict(self.places)  # an earlier bookmark is still in use
            for name, batch in batches.items():
                has_finished = places[name].has_finished or batch.after.epoch > batch.epoch
                places[name] = Place(batch.after, self.feeds[name].bookmark(), has_finished)
            epoch, done = position.epoch, position.sample + 1
            finished = frozenset(name for name, place in places.items() if place.has_finished)
            if done >= self.samples if self.samples else self.rule.is_epoch_over(finished):
                position = Position(epoch + 1)
                places = {name: place._replace(has_finished=False) for name, place in places.items()}
            else:
                position = Position(epoch, done)
            self.places = places
            yield self.joined(batches, epoch, position)

    def joined(self, batches: dict[str, Batch], epoch: int, after: Position) -> Batch:
        """The smallest batch weights the step, so a process that got no sample of it adds no gradient."""
        smallest = min(batches.values(), key=lambda batch: batch.total)
        content = self.rule.join({name: batch.content for name, batch in batches.items()})
        return Batch(content, smallest.samples, smallest.total, epoch, after)

    def bookmark(self) -> dict[str, Place]:
        return self.places

    def state_at(self, bookmark: dict[str, Place]) -> Any:
        stored = {
            name: {
                "position": tuple(position),
                "state": self.feeds[name].state_at(mark),
                "finished": finished,
            }
            for name, (position, mark, finished) in bookmark.items()
        }
        return {LAYOUT: stored}

    def load_state_dict(self, state: Any) -> None:
        saved = stored_places(state)
        for name, feed in self.feeds.items():
            if name in saved:
                feed.load_state_dict(saved[name]["state"])
                self.places[name] = Place(
                    Position(*saved[name]["position"]), feed.bookmark(), saved[name]["finished"]
                )
            else:
                log.info(f"the loader `{name}` has no place in the checkpoint, and starts afresh")

    def close(self) -> None:
        for feed in self.sources():
            feed.close()
