"""What is fed: datasets, label formats, processes and the loader."""

COMPONENTS = {
    "settings": {"loader": ["DataLoader"]},
    "process": {
        "processes.keys": ["FilterKeys"],
        "processes.colour": ["ColorJitter", "RandomBlur"],
        "processes.normalize": ["NormalizeImage"],
    },
}
