"""Real batches of several sizes, to trace a model with and to check the result on."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from concern.errors import InputError
from concern.seeding import CPU
from concern.tensors import to_device
from data.loading.loader import DataLoader

SIZES = (2, 3, 1, 5)  # the first is traced: torch takes a size of 1 for a constant


def example_batches(loader: DataLoader, seed: int) -> list[tuple[Any, int]]:
    """Each with its number of samples, whatever the loader's own batch size."""
    if loader.dataset is None:
        return [(size, size) for size in SIZES]
    one_by_one = replace(loader, batch_size=1, num_workers=0, collect_fn=list)
    with closing(one_by_one.feed(seed, training=False)) as feed, closing(feed.first_epoch()) as batches:
        samples = [batch.content[0] for batch in islice(batches, sum(SIZES))]
    if not samples:
        raise InputError(f"the dataset {type(loader.dataset).__name__} is empty")
    collate, remaining, found = loader.collate, cycle(samples), []
    for size in SIZES:
        chosen = list(islice(remaining, size))
        try:
            batch = collate([copied(one) for one in chosen])
        except Exception:
            if loader.batch_size > 1:
                raise
            # Batches of one are how samples of different sizes get through a collator that only stacks.
            batch = collate([copied(chosen[0]) for _ in chosen])
        found.append((to_device(batch, CPU), size))
    return found


def copied(sample: Any) -> Any:
    """A collator may take keys out of its samples, and a small dataset's are used twice."""
    return dict(sample) if type(sample) is dict else sample
