"""What is fed: datasets, label formats, processes and the loader."""

COMPONENTS = {
    "settings": {"loader": ["DataLoader"]},
    "dataset": {"combined": ["JoinedDataset", "SplitDataset"]},
    "process": {
        "processes.keys": ["FilterKeys"],
        "processes.colour": ["ColorJitter", "RandomBlur"],
        "processes.geometry": ["ResizeToFill", "JitterGeometry"],
        "processes.normalize": ["NormalizeImage"],
    },
}
