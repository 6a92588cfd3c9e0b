"""What the loop uses with `cuda_graph`: a step and a weight average that replay graphs where they can."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from concern.nested import KeyPath
from experiment.optim.averaging import WeightAverage
from experiment.optim.closures import needs_closure
from experiment.optim.groups import parameters_of
from experiment.training.device_step import DeviceStep, StepOutput
from experiment.training.graphs.cuda import Capturer, MemoryPool
from experiment.training.graphs.host_state import require_countable_hooks
from experiment.training.graphs.inputs import StepInputs, batch_expression, function_key
from experiment.training.graphs.replayer import Replayer
from experiment.training.graphs.step_graphs import ComputeLoss, GraphContext, StepGraphs

MAX_GRAPHS = 16
MAX_REMEMBERED_KEYS = 10_000
MAX_UNLIKE_STEPS = 50  # After this many steps in a row that found no graph, the user is warned.


class GraphedStep:
    """Stands in for a DeviceStep, and replays graphs of it for each kind of step that comes again.

    Steps are of one kind if they have the same key: the same optimizer, loss function and shape of batches.
    """

    def __init__(self, step: DeviceStep, model: nn.Module, capturer: Capturer) -> None:
        require_countable_hooks()
        self.context = GraphContext(step, model, capturer)
        self.scaler = step.scaler
        self.pools: dict[Optimizer, MemoryPool] = defaultdict(MemoryPool)
        self.graphs: dict[Hashable, StepGraphs] = {}
        self.read_paths: set[KeyPath] = set()  # These lead to the batch's plain values that the model reads.
        self.seen_keys: set[Hashable] = set()
        self.unlike_steps = 0

    def __call__(
        self, optimizer: Optimizer, compute_loss: ComputeLoss, batches: list[Any], weights: list[float]
    ) -> StepOutput:
        """Update the optimizer's parameters by the gradient of the weighted sum of the batches' losses."""
        context = self.context
        if needs_closure(optimizer):
            context.log_once(f"{type(optimizer).__name__} computes the loss again, so its steps run eagerly")
            return context.step(optimizer, compute_loss, batches, weights)
        parameters = parameters_of(optimizer)
        inputs = StepInputs(batches, self.read_paths)
        key = (
            optimizer,
            len(parameters),
            len(optimizer.param_groups),
            function_key(compute_loss),
            inputs.key,
            # The passes take other branches for a weight of 0 or 1.
            tuple(weight if weight in (0, 1) else None for weight in weights),
            # A backward pass makes a missing gradient, but adds to one that is there.
            tuple(parameter.grad is None for parameter in context.other_parameters(optimizer, parameters)),
        )
        graphs = self.graphs.get(key) or self.add_graphs(key, optimizer, compute_loss)
        if graphs is None:
            with context.capturer.on_stream():
                passes = context.step.run_passes(
                    optimizer, parameters, compute_loss, batches, weights, sends_gradients=False
                )
            return context.update_eagerly(optimizer, parameters, passes)
        self.unlike_steps = 0
        output = graphs(parameters, compute_loss, inputs, weights)
        if graphs.newly_read_paths:  # Later steps have those values in their keys.
            self.read_paths |= graphs.newly_read_paths
            del self.graphs[key]
        return output

    def add_graphs(self, key: Hashable, optimizer: Optimizer, compute_loss: ComputeLoss) -> StepGraphs | None:
        """Return new graphs for a kind of step that has come before, if there is room, and otherwise None.

        The user is warned if steps run eagerly for lack of room, or because no two of them are alike.
        """
        if key in self.seen_keys and len(self.graphs) < MAX_GRAPHS:
            self.graphs[key] = StepGraphs(self.context, self.pools[optimizer], optimizer, compute_loss)
            return self.graphs[key]
        self.unlike_steps += 1
        if key in self.seen_keys:
            self.warn_with_advice(f"{MAX_GRAPHS} kinds of step have a graph, and others run eagerly")
        elif self.unlike_steps == MAX_UNLIKE_STEPS:
            self.warn_with_advice(f"the last {MAX_UNLIKE_STEPS} steps were all unlike, and ran eagerly")
        if len(self.seen_keys) < MAX_REMEMBERED_KEYS:
            self.seen_keys.add(key)
        return None

    def warn_with_advice(self, problem: str) -> None:
        """Warn once of steps that found no graph, and say what steps need in common to share one."""
        expressions = sorted(map(batch_expression, self.read_paths))
        values = f", the values of {', '.join(expressions)}" if expressions else ""
        self.context.log_once(
            f"{problem}. A graph needs the same shapes{values}, and a loss function with the same variables"
        )


class GraphedAverage(WeightAverage):
    """A WeightAverage whose update is replayed from a graph, or runs eagerly if it cannot be captured."""

    def __init__(self, model: nn.Module, decay: float, capturer: Capturer) -> None:
        super().__init__(model, decay)
        self.replayer: Replayer[None] = Replayer(
            capturer, MemoryPool(), {"average": self}, lambda reason: None
        )

    def update(self) -> None:
        self.replayer.run(super().update)
