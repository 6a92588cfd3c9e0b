"""Real batches of several sizes, for tracing a model and for checking the exported file."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from concern.errors import InputError
from concern.seeding import CPU
from concern.tensors import to_device
from data.loading.loader import DataLoader

BATCH_SIZES = (2, 3, 1, 5)  # The first size is traced. It is not 1, which torch would treat as static.


def example_batches(loader: DataLoader, seed: int) -> list[tuple[Any, int]]:
    """Return `(batch, size)` for each size in BATCH_SIZES, made of the loader's first samples.

    A loader without a dataset serves a model that generates from noise, and its batch is just the size.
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
            # The loader may use batches of one because its samples differ in size and cannot be stacked.
            # Copies of a single sample can be.
            batch = loader.collate([copy_sample(batch_samples[0]) for _ in batch_samples])
        batches.append((to_device(batch, CPU), size))
    return batches


def first_samples(loader: DataLoader, seed: int, count: int) -> list[Any]:
    """Return up to `count` of the loader's first samples, not collated. Raise InputError if it has none."""
    single_sample_loader = replace(loader, batch_size=1, num_workers=0, collect_fn=list)
    with (
        closing(single_sample_loader.feed(seed, training=False)) as feed,
        closing(feed.first_epoch()) as batches,
    ):
        samples = [batch.content[0] for batch in islice(batches, count)]
    if not samples:
        raise InputError(f"the dataset {type(loader.dataset).__name__} is empty")
    return samples


def copy_sample(sample: Any) -> Any:
    """Return a shallow copy of a sample that is a dict, and any other sample unchanged.

    A collator may remove keys from its samples, and the samples of a small dataset are collated twice.
    """
    return dict(sample) if type(sample) is dict else sample
