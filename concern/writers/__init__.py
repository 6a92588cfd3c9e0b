"""Places that a run's values go.

A writer needs only `write_scalars`. It may also have `open(folder, step)`, told the step that the run
starts from, `write_picture(split, step, file)`, `close()` and `fail()`. That is called when the run fails,
before `close()`; if the failure is another process's, it is called from a thread, and nothing follows it.
"""

from concern.writers.memory import MemoryWriter
from concern.writers.mlflow import MLflowWriter
from concern.writers.tensorboard import TensorBoardWriter
from concern.writers.wandb import WandbWriter

__all__ = ["MLflowWriter", "MemoryWriter", "TensorBoardWriter", "WandbWriter"]
