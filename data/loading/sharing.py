"""Letting a validation read a dataset that training is in the middle of."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from data.dataset_interface import has_epochs
from data.loading.contents import contents
from data.loading.feeds import DatasetFeed, Feed


@contextmanager
def in_first_epoch(validation: DatasetFeed, training: Feed | None) -> Iterator[None]:
    """Set the validation's dataset to epoch 0 for the block, with the training feed paused.

    A dataset that both feeds read is set back to training's epoch afterwards.
    """
    with ExitStack() as stack:
        for feed in training.dataset_feeds() if training else ():
            stack.enter_context(feed.paused())
            reached_by_validation = objects_with_epochs(validation)
            if reached_by_validation and reached_by_validation & objects_with_epochs(feed):
                stack.callback(set_epoch_again, feed)
        validation.set_epoch(0)
        yield


def objects_with_epochs(feed: DatasetFeed) -> set[int]:
    """Return the ids of the objects whose `set_epoch` this feed may call, directly or through a wrapper."""
    if not feed.epochs:
        return set()
    return {id(part) for _, part in contents(*feed.epochs.datasets) if has_epochs(part)}


def set_epoch_again(feed: DatasetFeed) -> None:
    """Repeat the feed's latest call of `set_epoch`, if it has made one."""
    if feed.epochs and feed.epochs.epoch is not None:
        feed.set_epoch(feed.epochs.epoch)
