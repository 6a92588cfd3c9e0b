import io
import logging
from contextlib import closing

import torch

from data.loading.feeds import Resumed
from data.loading.sampler import Position, Share
from experiment.checkpoints.values import from_storable, to_storable


class FirstOfTwo:
    """The process group of rank 0 of 2, whose other rank always agrees."""

    share = Share(0, 2)

    def all_gather(self, value):
        return [value, value]


def through_file(state):
    file = io.BytesIO()
    torch.save(to_storable(state, "the state"), file)
    return from_storable(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def read(loader, steps, saved=None, seed=0, after_step=lambda step: None):
    """The batches up to that step, and what a checkpoint after each would hold."""
    first, position, state = saved or (0, Position(), None)
    contents, checkpoints = [], []
    with closing(loader.feed(seed, True, resumed=saved and Resumed(state, position))) as feed:
        if saved:
            feed.load_state_dict(state)
        for step, batch in zip(range(first + 1, steps + 1), feed.all_epochs(position), strict=False):
            contents.append(batch.content)
            after_step(step)
            batch = feed.read_ahead(batch) if batch.may_end_epoch else batch
            checkpoints.append((step, batch.after, through_file(feed.state_at(feed.snapshot()))))
    return contents, checkpoints


def assert_resumes(make, steps, caplog, at=None):
    """Returns the batches of each epoch that was completed."""
    straight, checkpoints = read(make(), steps)
    for step in at or range(1, steps):
        resumed, later = read(make(), steps, checkpoints[step - 1])
        assert resumed == straight[step:], f"resumed at step {step}"
        if step % 4 == 2 and len(later) > 1:
            assert read(make(), steps, later[0])[0] == straight[step + 1 :]
    assert not warnings(caplog)
    ends = [step for step, position, _ in checkpoints if not position.sample]
    return [straight[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def split_of(loader, training=True):
    """How the loader's stream is split once a batch has been read, or None if it is read whole."""
    with closing(loader.feed(0, training)) as feed:
        next(feed.all_epochs(Position()) if training else feed.first_epoch())
        return getattr(feed.dataset_feeds()[0], "split", None)


def flat(batches):
    return [sample for batch in batches for sample in batch]


def warnings(caplog):
    return [one.message for one in caplog.records if one.levelno == logging.WARNING and one.name == "labrig"]
