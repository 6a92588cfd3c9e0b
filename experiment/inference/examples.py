"""Real batches of several sizes, to trace a model with and to check the result on."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from concern.errors import InputError
from concern.seeding import CPU
from concern.tensors import to_device
from data.loading.loader import DataLoader

BATCH_SIZES = (2, 3, 1, 5)  # The first is traced, and torch would take a size of 1 for a constant.


def example_batches(loader: DataLoader, seed: int) -> list[tuple[Any, int]]:
    """Return a batch of each of BATCH_SIZES from the loader's first samples, with its number of samples.

    The batch of a loader without a dataset is that number itself.
    """
    if loader.dataset is None:
        return [(size, size) for size in BATCH_SIZES]
    samples = cycle(first_samples(loader, seed, sum(BATCH_SIZES)))
    batches = []
    for size in BATCH_SIZES:
        batch_samples = list(islice(samples, size))
        try:
            batch = loader.collate([copy_sample(sample) for sample in batch_samples])
        except Exception:
            if loader.batch_size > 1:
                raise
            # Batches of one are how samples of different sizes get through a collator that only stacks.
            batch = loader.collate([copy_sample(batch_samples[0]) for _ in batch_samples])
        batches.append((to_device(batch, CPU), size))
    return batches


def first_samples(loader: DataLoader, seed: int, count: int) -> list[Any]:
    """Return up to `count` of the loader's first samples, not collated. Raise InputError if it has none."""
    one_by_one = replace(loader, batch_size=1, num_workers=0, collect_fn=list)
    with closing(one_by_one.feed(seed, training=False)) as feed, closing(feed.first_epoch()) as batches:
        samples = [batch.content[0] for batch in islice(batches, count)]
    if not samples:
        raise InputError(f"the dataset {type(loader.dataset).__name__} is empty")
    return samples


def copy_sample(sample: Any) -> Any:
    """Return a shallow copy of a dict, and any other sample as it is.

    A collator may take keys out of its samples, and a small dataset's samples are used twice.
    """
    return dict(sample) if type(sample) is dict else sample
