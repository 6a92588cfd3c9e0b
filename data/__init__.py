"""What is fed: datasets, label formats, processes and the loader."""

COMPONENTS = {
    "settings": {"loader": ["DataLoader"], "several": ["MixedLoaders", "ZippedLoaders"]},
    "sampler": {"length_batches": ["LengthBatches"]},
    "collator": {"hugging_face": ["collate_rows"]},
    "dataset": {"combined": ["JoinedDataset"], "splitting": ["SplitDataset"]},
    "process": {
        "processes.keys": ["FilterKeys"],
        "processes.colour": ["ColorJitter", "RandomBlur"],
        "processes.geometry": ["ResizeToFill", "JitterGeometry"],
        "processes.normalize": ["NormalizeImage"],
    },
    "device_process": {"processes.batch_colour": ["BatchColorJitter"]},
}
