"""The training step and the weight average for `cuda_graph`, which replay graphs where they can."""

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
from experiment.training.graphs.inputs import StepInputs, batch_expression, function_key
from experiment.training.graphs.replayer import Replayer
from experiment.training.graphs.step_graphs import ComputeLoss, GraphContext, StepGraphs
from experiment.training.hook_count import require_countable_hooks

MAX_GRAPHS = 16
MAX_REMEMBERED_KEYS = 10_000
MAX_UNLIKE_STEPS = 50  # After this many steps in a row that found no graph, the user is warned.


class GraphedStep:
    """A replacement for a DeviceStep, which captures and replays CUDA graphs for each recurring kind of step.

    Steps are of one kind if they have the same key: the same optimizer, loss function and tensor shapes.
    """

    def __init__(self, step: DeviceStep, model: nn.Module, capturer: Capturer) -> None:
        """Wrap an eager training `step`, to capture and replay it as CUDA graphs."""
        require_countable_hooks()
        self.context = GraphContext(step, model, capturer)
        self.scaler = step.scaler
        self.pools: dict[Optimizer, MemoryPool] = defaultdict(MemoryPool)
        self.graphs: dict[Hashable, StepGraphs] = {}
        self.read_paths: set[KeyPath] = set()  # the paths of the non-tensor batch values that the model reads
        self.seen_keys: set[Hashable] = set()
        self.steps_without_graph = 0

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
            # A backward pass allocates a gradient that is None, but accumulates into an existing one.
            tuple(parameter.grad is None for parameter in context.other_parameters(optimizer, parameters)),
        )
        graphs = self.graphs.get(key) or self.add_graphs(key, optimizer, compute_loss)
        if graphs is None:
            with context.capturer.on_stream():
                passes = context.step.run_passes(
                    optimizer, parameters, compute_loss, batches, weights, sends_gradients=False
                )
            return context.update_eagerly(optimizer, parameters, passes)
        self.steps_without_graph = 0
        output = graphs(parameters, compute_loss, inputs, weights)
        if graphs.newly_read_paths:  # From now on, the keys must include these values.
            self.read_paths |= graphs.newly_read_paths
            del self.graphs[key]
        return output

    def add_graphs(self, key: Hashable, optimizer: Optimizer, compute_loss: ComputeLoss) -> StepGraphs | None:
        """Create and return the StepGraphs for a step's cache key, or return None to run the step eagerly.

        Graphs are created only the second time that a key is seen, and for at most MAX_GRAPHS keys. The user
        is warned when that limit is reached, or when many steps in a row all have new keys.
        """
        if key in self.seen_keys and len(self.graphs) < MAX_GRAPHS:
            self.graphs[key] = StepGraphs(self.context, self.pools[optimizer], optimizer, compute_loss)
            return self.graphs[key]
        self.steps_without_graph += 1
        if key in self.seen_keys:
            self.warn_with_advice(f"{MAX_GRAPHS} kinds of step have a graph, and others run eagerly")
        elif self.steps_without_graph == MAX_UNLIKE_STEPS:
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
        """Prepare a moving average of the model's weights, whose update is replayed from a CUDA graph."""
        super().__init__(model, decay)
        self.replayer: Replayer[None] = Replayer(
            capturer, MemoryPool(), {"average": self}, lambda reason: None
        )

    def update(self) -> None:
        self.replayer.run(super().update)
