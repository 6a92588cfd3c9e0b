"""Making batches from a dataset: the loader, its samplers, its workers and its streams."""
