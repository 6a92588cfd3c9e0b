"""The code that every other package shares: the experiment language, errors, meters, seeding and images."""

from concern.meters import AverageMeter

__all__ = ["AverageMeter"]
__version__ = "0.1.0"

COMPONENTS = {
    "settings": {"logger": ["Logger"]},
    "writer": {
        "writers.memory": ["MemoryWriter"],
        "writers.mlflow": ["MLflowWriter"],
        "writers.wandb": ["WandbWriter"],
    },
}
