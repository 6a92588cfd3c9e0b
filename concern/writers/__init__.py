"""Writers, which send a run's logged values to places such as TensorBoard.

A writer needs only `write_scalars(split, step, values)`. It may also have these methods:

- `open(folder, step)` gets the run folder and the step that the run starts from.
- `write_picture(split, step, file)` gets a picture, or a text file, that the run has saved.
- `fail()` is called before `close()` if the run fails. If the failure is in another rank, `fail()` is called
  from a thread, and no call follows it.
- `close()` is called at the end.
"""

from concern.writers.memory import MemoryWriter
from concern.writers.mlflow import MLflowWriter
from concern.writers.tensorboard import TensorBoardWriter
from concern.writers.wandb import WandbWriter

__all__ = ["MLflowWriter", "MemoryWriter", "TensorBoardWriter", "WandbWriter"]
