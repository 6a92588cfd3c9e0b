"""The name under which `workflows/train_loop.py` imports OptimizerError."""

from experiment.optim.errors import OptimizerError as OptimizerError
