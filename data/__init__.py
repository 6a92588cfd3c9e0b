"""Training and validation data: datasets, label formats, data processes and the loader."""

COMPONENTS = {
    "settings": {"loading.loader": ["DataLoader"], "loading.several": ["MixedLoaders", "ZippedLoaders"]},
    "sampler": {"loading.length_batches": ["LengthBatches"]},
    "collator": {"loading.hugging_face": ["collate_rows"]},
    "dataset": {"combined": ["JoinedDataset"], "splitting": ["SplitDataset"]},
    "process": {
        "processes.keys": ["FilterKeys"],
        "processes.colour": ["ColorJitter", "RandomBlur"],
        "processes.geometry": ["ResizeToFill", "JitterGeometry"],
        "processes.normalize": ["NormalizeImage"],
    },
    "device_process": {"processes.batch_colour": ["BatchColorJitter"]},
}
