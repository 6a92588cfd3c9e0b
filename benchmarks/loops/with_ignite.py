import torch
from ignite.engine import Events, create_supervised_trainer
from torch.nn.functional import cross_entropy

from benchmarks.loops import task


def train(steps: int) -> None:
    model, logged = task.Perceptron(), []
    engine = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), task.RATE), cross_entropy)
    often = Events.ITERATION_COMPLETED(every=task.LOG_INTERVAL)
    engine.add_event_handler(often, lambda: logged.append(engine.state.output))
    engine.run(task.loader(), max_epochs=task.epochs(steps))
