"""A stream's own state, and what a checkpoint holds of a stream."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from data.dataset_interface import has_state
from data.loading.contents import contents, is_hugging_face_stream

# A checkpoint holds a stream's state under one of these keys.
WHOLE_KEY = "labrig.stream"
SPLIT_KEY = "labrig.split_stream"
UNREAD_KEY = "labrig.unread_stream"  # No batch was read yet, so whether it is split is still open.


@dataclass
class SavedStream:
    """What a checkpoint holds of a stream that is read whole, or of one part of a split stream.

    Each state is a list, as `StreamStates.take` returns it.
    """

    state: list[Any] | None  # after the last batch that was trained on
    epoch_start: list[Any] | None = None  # the state at the start of the epoch
    ahead: list[int] | None = None  # the digests of the samples that come next, or None at an epoch's end
    ahead_size: int = 0  # the number of samples that had been read ahead
    latest: list[Any] | None = None  # the state after those samples, with any change that a hook made since
    drifts_from: int | None = None  # See `StreamOpener.drifts_from`.
    epoch_was_set: bool = True  # whether the epoch that is under way began with a call of `set_epoch`

    @staticmethod
    def from_checkpoint(stored: dict[str, Any] | None) -> "SavedStream":
        """Return the stream's saved state. It is empty if the checkpoint is of another kind of feed."""
        if stored and WHOLE_KEY in stored:
            return SavedStream(**stored[WHOLE_KEY])
        return SavedStream(None)

    def for_checkpoint(self) -> dict[str, Any]:
        return {WHOLE_KEY: vars(self)}


def state_has_position(stream: Any) -> bool:
    """Return whether a stream has a `state_dict` that may say where it is.

    That of a Hugging Face stream does not, because it leaves out the shuffle buffer.
    """
    return has_state(stream) and not is_hugging_face_stream(stream)


class StreamStates:
    """Takes and loads the `state_dict` of a stream, or else those of the streams inside it."""

    def __init__(self, dataset: Any) -> None:
        iterables: list[Any] = [part for _, part in contents(dataset) if isinstance(part, Iterable)]
        self.hugging_face_streams = list(filter(is_hugging_face_stream, iterables))
        self.is_outermost = state_has_position(dataset)  # whether the state is that of the dataset itself
        if self.is_outermost:
            self.stateful_streams = [dataset]
        else:
            # The class is asked first, because a dict whose keys are attributes may claim to have any.
            self.stateful_streams = [
                part
                for part in iterables
                if hasattr(type(part), "state_dict")
                and state_has_position(part)
                and not isinstance(part, nn.Module)
            ]
        self.can_seek = self.is_outermost and not self.hugging_face_streams
        self.as_built = self.take()

    def take(self) -> list[Any]:
        """Return a copy of the state of each stateful stream."""
        return [copy.deepcopy(stream.state_dict()) for stream in self.stateful_streams]

    def load(self, states: list[Any] | None) -> None:
        """Load what `take` returned. States that do not match the streams in number are ignored."""
        if states and len(states) == len(self.stateful_streams):
            for stream, state in zip(self.stateful_streams, states, strict=True):
                stream.load_state_dict(copy.deepcopy(state))

    def rewind(self, states: list[Any] | None) -> None:
        """Load states that were taken between two passes, so that the next pass starts at the beginning."""
        self.load(states)
        self.reset_hugging_face_streams()

    def reset_hugging_face_streams(self) -> None:
        """Give each Hugging Face stream an empty state, or every pass would start from the loaded one."""
        for stream in self.hugging_face_streams:
            stream.load_state_dict({})
