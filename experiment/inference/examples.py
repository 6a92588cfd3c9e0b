"""Real batches of several sizes, for tracing a model and for checking the exported file."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from concern.errors import InputError
from concern.seeding import CPU
from concern.tensors import to_device
from data.dataset_interface import is_stream
from data.loading.loader import DataLoader

BATCH_SIZES = (2, 3, 1, 5)  # The first size is traced. It is not 1, which torch would treat as static.
MAX_STREAMED_SAMPLES = 10_000  # A stream may be endless.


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


def batch_of_each_sample(loader: DataLoader, seed: int) -> Iterator[Any]:
    """Yield, for each of the loader's samples, a batch of the size that is traced, made of its copies."""
    limit = MAX_STREAMED_SAMPLES if is_stream(type(loader.dataset)) else None
    for sample in read_samples(loader, seed, limit):
        yield to_device(loader.collate([copy_sample(sample) for _ in range(BATCH_SIZES[0])]), CPU)


def read_samples(loader: DataLoader, seed: int, count: int | None) -> Iterator[Any]:
    """Yield up to `count` of the loader's first samples, not collated, or all of them if it is None."""
    single_sample_loader = replace(loader, batch_size=1, num_workers=0, collect_fn=list)
    with (
        closing(single_sample_loader.feed(seed, training=False)) as feed,
        closing(feed.first_epoch()) as batches,
    ):
        for batch in islice(batches, count):
            yield batch.content[0]


def first_samples(loader: DataLoader, seed: int, count: int) -> list[Any]:
    """Return up to `count` of the loader's first samples, not collated. Raise InputError if it has none."""
    samples = list(read_samples(loader, seed, count))
    if not samples:
        raise InputError(f"the dataset {type(loader.dataset).__name__} is empty")
    return samples


def copy_sample(sample: Any) -> Any:
    """Return a shallow copy of a sample that is a dict, and any other sample unchanged.

    A collator may remove keys from its samples, and the samples of a small dataset are collated twice.
    """
    return dict(sample) if type(sample) is dict else sample
