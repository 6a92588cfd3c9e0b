"""The benchmark's training, with Ignite."""

import torch
from ignite.engine import Events, create_supervised_trainer
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


def train(steps: int) -> None:
    """Train a new perceptron for this many steps with Ignite."""
    model = task.Perceptron()
    logged_losses = []
    engine = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), task.RATE), cross_entropy)
    logging_step = Events.ITERATION_COMPLETED(every=task.LOG_INTERVAL)
    engine.add_event_handler(logging_step, lambda: logged_losses.append(engine.state.output))
    engine.run(task.loader(), max_epochs=task.epochs(steps))
