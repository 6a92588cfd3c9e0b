"""The `state_dict` of a stream (iterable dataset), and what a checkpoint stores about a stream."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from data.dataset_interface import has_state
from data.loading.contents import is_hugging_face_stream, reachable_objects

# A checkpoint holds a stream's state under one of these keys.
WHOLE_KEY = "labrig.stream"
SPLIT_KEY = "labrig.split_stream"
UNREAD_KEY = "labrig.unread_stream"  # No batch was read yet, so splitting is still undecided.


@dataclass
class SavedStream:
    """What a checkpoint stores to resume an iterable dataset, or one worker's part of it.

    Each state is a list of `state_dict`s, as `StreamStates.copy_states` returns it.
    """

    state: list[Any] | None  # the state after the last batch that was trained on
    epoch_start: list[Any] | None = None  # the state at the start of the epoch
    ahead: list[int] | None = None  # the digests of the samples that come next, or None at an epoch's end
    ahead_size: int = 0  # the number of samples that had been read ahead
    latest: list[Any] | None = None  # the state after those samples, with any change that a hook made since
    drifts_from: int | None = None  # See `StreamOpener.drifts_from`.
    epoch_was_set: bool = True  # whether the epoch that is under way began with a call of `set_epoch`

    @staticmethod
    def from_checkpoint(stored: dict[str, Any] | None) -> "SavedStream":
        """Rebuild a SavedStream from a checkpoint's entry, or return an empty one if the entry has none."""
        if stored and WHOLE_KEY in stored:
            return SavedStream(**stored[WHOLE_KEY])
        return SavedStream(None)

    def for_checkpoint(self) -> dict[str, Any]:
        return {WHOLE_KEY: vars(self)}


def state_has_position(stream: Any) -> bool:
    """Return whether an iterable dataset has a `state_dict` that may restore its read position.

    A Hugging Face dataset's does not count, because it leaves out the shuffle buffer.
    """
    return has_state(stream) and not is_hugging_face_stream(stream)


class StreamStates:
    """Saves and restores an iterable dataset's `state_dict` or, if it has none, those of nested iterables."""

    def __init__(self, dataset: Any) -> None:
        """Find the objects whose `state_dict` may record the read position, and copy their initial states."""
        iterables: list[Any] = [
            value for _, value in reachable_objects(dataset) if isinstance(value, Iterable)
        ]
        self.hugging_face_streams = list(filter(is_hugging_face_stream, iterables))
        self.is_outermost = state_has_position(dataset)  # whether the state is that of the dataset itself
        if self.is_outermost:
            self.stateful_streams = [dataset]
        else:
            # The class is checked first, since some dict subclasses return a value for any attribute name.
            self.stateful_streams = [
                value
                for value in iterables
                if hasattr(type(value), "state_dict")
                and state_has_position(value)
                and not isinstance(value, nn.Module)
            ]
        # Loading the state can restore the position only if it is the dataset's own state, and no Hugging
        # Face stream is inside, whose state would leave out its shuffle buffer.
        self.can_seek = self.is_outermost and not self.hugging_face_streams
        self.initial_states = self.copy_states()

    def copy_states(self) -> list[Any]:
        """Return a deep copy of the `state_dict` of each iterable dataset that has one."""
        return [copy.deepcopy(stream.state_dict()) for stream in self.stateful_streams]

    def load(self, states: list[Any] | None) -> None:
        """Restore what `copy_states` returned. Do nothing if the number of states does not match."""
        if states and len(states) == len(self.stateful_streams):
            for stream, state in zip(self.stateful_streams, states, strict=True):
                stream.load_state_dict(copy.deepcopy(state))

    def rewind(self, states: list[Any] | None) -> None:
        """Load states that were taken between two passes, so that the next pass starts at the beginning."""
        self.load(states)
        self.reset_hugging_face_streams()

    def reset_hugging_face_streams(self) -> None:
        """Clear any loaded state from the Hugging Face IterableDatasets.

        They remember the last `load_state_dict`, and would otherwise start every later pass from that
        position.
        """
        for stream in self.hugging_face_streams:
            stream.load_state_dict({})
