"""The two CUDA graphs of a step: one for the forward and backward passes, and one for the update."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.nested import KeyPath
from concern.tensors import map_tensors
from experiment.optim.groups import parameters_of
from experiment.optim.joint import JointOptimizer
from experiment.optim.kernels import can_skip_on_device, option_replaced
from experiment.optim.master_weights import is_half
from experiment.training.device_step import DeviceStep, Passes, StepOutput
from experiment.training.graphs.cuda import Capturer, MemoryPool
from experiment.training.graphs.inputs import StepInputs
from experiment.training.graphs.replayer import Replayer

log = logging.getLogger("labrig")

ComputeLoss = Callable[[Any], Any]


class CapturedPasses(NamedTuple):
    """The output tensors that each replay of the forward and backward passes overwrites."""

    passes: Passes
    gradients: list[tuple[Tensor, Tensor | None]]  # Each parameter is listed with its gradient.


class GraphContext:
    """What all the graphs of a run share: the eager step, the model, the capturer and the log's messages."""

    def __init__(self, step: DeviceStep, model: nn.Module, capturer: Capturer) -> None:
        self.step = step
        self.model = model
        self.capturer = capturer
        self.other_parameters_cache: dict[tuple[Optimizer, int], list[Tensor]] = {}
        self.logged_messages: set[str] = set()

    def other_parameters(
        self, optimizer: Optimizer, parameters: list[Tensor], refresh: bool = False
    ) -> list[Tensor]:
        """Return the model's parameters that are not among the optimizer's `parameters`.

        The backward pass accumulates into their gradients too, and the user's code may use those gradients,
        so a CUDA graph must keep them right. The lists are cached until a call with `refresh`, since listing
        a model's parameters is too slow for every step.
        """
        if refresh:
            self.other_parameters_cache.clear()
        key = optimizer, len(parameters)
        if key not in self.other_parameters_cache:
            optimized = set(parameters)
            others: list[Tensor] = [
                parameter for parameter in self.model.parameters() if parameter not in optimized
            ]
            self.other_parameters_cache[key] = others
        return self.other_parameters_cache[key]

    def update_eagerly(self, optimizer: Optimizer, parameters: list[Tensor], passes: Passes) -> StepOutput:
        """Sum the gradients over the processes and step the optimizer, without replaying a CUDA graph.

        With `cuda_graph`, the backward pass does not start the all-reduce as it otherwise would.
        """
        self.step.parallelism.before_last_backward(optimizer)
        return self.step.update(optimizer, parameters, passes)

    def log_once(self, message: str, level: int = logging.WARNING) -> None:
        """Log a message about `cuda_graph`, unless the same one has been logged already."""
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            log.log(level, f"`cuda_graph`: {message}")

    def report_eager_step(self, reason: str) -> None:
        self.log_once(f"the step runs eagerly, as a graph would be wrong: {reason}")

    def report_eager_update(self, reason: str) -> None:
        self.log_once(f"the passes are replayed, but the update runs eagerly: {reason}", logging.INFO)


class StepGraphs:
    """The CUDA graphs for one optimizer, loss function and set of input shapes.

    One graph holds the forward and backward passes. The other holds the optimizer update, if that can be
    captured.
    """

    def __init__(
        self, context: GraphContext, pool: MemoryPool, optimizer: Optimizer, compute_loss: ComputeLoss
    ) -> None:
        """Prepare the CUDA graphs for one optimizer, loss function and set of input shapes."""
        self.context = context
        self.pool = pool
        self.optimizer = optimizer
        roots = {"model": context.model, "compute_loss": compute_loss}
        self.passes: Replayer[Any] = Replayer(context.capturer, pool, roots, context.report_eager_step)
        self.update: Replayer[StepOutput] | None = None  # It is None while the update runs eagerly.
        # The graphs read these tensors, which are filled before each replay.
        self.batch_tensors: list[Tensor] = []
        self.batch_weights: list[Any] = []  # A weight of 0 or 1 stays a number, and any other is a tensor.
        self.other_gradients: dict[Any, Tensor] = {}  # These belong to parameters outside the optimizer.
        self.learning_rates: list[Tensor] = []
        # If a capture finds that the model reads further values of the batch, these are their paths. The
        # graphs are then useless, since their key does not cover those values.
        self.newly_read_paths: set[KeyPath] = set()

    def __call__(
        self, parameters: list[Tensor], compute_loss: ComputeLoss, inputs: StepInputs, weights: list[float]
    ) -> StepOutput:
        """Take one training step, by replaying CUDA graphs if they exist or can be captured now.

        Otherwise run the step eagerly, and check whether it could be captured the next time.
        """
        run_passes = partial(
            self.context.step.run_passes, self.optimizer, parameters, compute_loss, sends_gradients=False
        )
        self.passes.drop_if_stale()
        if self.passes.is_checked and not self.passes.is_captured:
            self.capture_passes(run_passes, inputs, weights)
        if self.newly_read_paths or not self.passes.is_captured:
            find_obstacle = partial(inputs.find_obstacle, self.context.capturer.device)
            passes = self.passes.run_checked(partial(run_passes, inputs.batches, weights), find_obstacle)
            return self.context.update_eagerly(self.optimizer, parameters, passes)
        output = self.run_update(parameters, self.replay_passes(inputs, weights))
        # The next replay overwrites these tensors, perhaps before they are read. StepMetrics copies `values`.
        return StepOutput(output.values, *map_tensors(output[1:], Tensor.clone))

    def replay_passes(self, inputs: StepInputs, weights: list[float]) -> Passes:
        """Copy this step's inputs into the CUDA graph, and replay the forward and backward passes.

        Afterwards each parameter's `.grad` is set, as it would be after eager passes.
        """
        for graph_tensor, step_tensor in zip(self.batch_tensors, inputs.tensors, strict=True):
            graph_tensor.copy_(step_tensor)
        for parameter, graph_gradient in self.other_gradients.items():
            if parameter.grad is not graph_gradient:
                graph_gradient.copy_(parameter.grad)
        for graph_weight, weight in zip(self.batch_weights, weights, strict=True):
            if isinstance(graph_weight, Tensor):
                graph_weight.fill_(weight)
        passes, gradients = self.passes.replay()
        # The step may have written to its batch, which a later update in the same step may read.
        for graph_tensor, step_tensor in zip(self.batch_tensors, inputs.tensors, strict=True):
            if not step_tensor.is_inference():
                step_tensor.data.copy_(graph_tensor)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return passes

    def capture_passes(
        self, run_passes: Callable[..., Passes], inputs: StepInputs, weights: list[float]
    ) -> None:
        """Try to capture the forward and backward passes into a CUDA graph, on copies of the step's inputs.

        On success, prepare the graph of the optimizer update too. If the model turns out to read non-tensor
        values of the batch that the cache key does not cover, store their paths in `newly_read_paths`.
        """
        device = self.context.capturer.device
        self.batch_tensors = [tensor.clone() for tensor in inputs.tensors]
        self.batch_weights = [
            weight if weight in (0, 1) else torch.empty((), dtype=torch.float64, device=device)
            for weight in weights
        ]
        read_paths: set[KeyPath] = set()
        batches = inputs.batches_for_capture(self.batch_tensors, read_paths)
        parameters = parameters_of(self.optimizer)
        # The model may have gained parameters since they were last listed.
        other_parameters = self.context.other_parameters(self.optimizer, parameters, refresh=True)
        earlier_gradients = {parameter: parameter.grad for parameter in other_parameters}
        self.other_gradients = {
            parameter: gradient for parameter, gradient in earlier_gradients.items() if gradient is not None
        }

        def work() -> CapturedPasses:
            """Run the passes for the capture, and return their results with the gradients that they write."""
            passes = run_passes(batches, self.batch_weights)
            reached = [parameter for parameter in other_parameters if parameter.grad is not None]
            return CapturedPasses(passes, [(parameter, parameter.grad) for parameter in parameters + reached])

        self.passes.capture(work)
        for parameter, gradient in earlier_gradients.items():
            parameter.grad = gradient
        if read_paths:
            self.newly_read_paths = read_paths
        elif self.passes.is_captured:
            self.prepare_update()
        else:  # A placeholder cannot report every use, so any of them may have made the capture fail.
            self.newly_read_paths = inputs.unread_paths

    def prepare_update(self) -> None:
        """Set up a new CUDA graph for the optimizer update, or log why the update must stay eager.

        This follows each capture of the forward and backward passes, whose outputs the update's graph reads.
        """
        self.update = None
        if obstacle := self.obstacle_to_update_graph():
            self.context.report_eager_update(obstacle)
            return
        capturer = self.context.capturer
        # Apostrophes distinguish optimizers of one class in messages: Adam, Adam' and so on.
        roots = {
            type(member).__name__ + "'" * index: member for index, member in enumerate(self.optimizers())
        }
        self.update = Replayer(capturer, self.pool, roots, self.context.report_eager_update)
        self.learning_rates = [
            torch.empty((), dtype=torch.float32, device=capturer.device) for _ in self.optimizer.param_groups
        ]

    def optimizers(self) -> list[Optimizer]:
        """Return the torch optimizers that take the update: one, or several that share it."""
        return self.optimizer.joined if isinstance(self.optimizer, JointOptimizer) else [self.optimizer]

    def obstacle_to_update_graph(self) -> str | None:
        """Return why the update cannot be captured, or None if it can."""
        step = self.context.step
        if step.parallelism.group.size > 1:
            return "there are several processes"
        if step.after_backward:
            return "a hook has `after_backward`"
        if not all(map(can_skip_on_device, self.optimizers())):
            return "the optimizer is not a fused SGD, Adam or AdamW"
        if any(map(is_half, parameters_of(self.optimizer))):
            return "weights in half precision are updated through float32 copies"
        return None

    def run_update(self, parameters: list[Tensor], passes: Passes) -> StepOutput:
        """Step the optimizer after the passes have been replayed, through a CUDA graph if possible."""
        update = partial(self.context.update_eagerly, self.optimizer, parameters, passes)
        if self.update is None:
            return update()
        groups = self.optimizer.param_groups

        def update_to_capture() -> StepOutput:
            """Run the update with Adam's `capturable` option on, as torch requires during a capture."""
            adam_groups = [group for group in groups if "capturable" in group]
            with option_replaced(adam_groups, "capturable", [True] * len(adam_groups)):
                return update()

        # A graph would bake in a learning rate that is a float, but reads a tensor again in each replay.
        for learning_rate, group in zip(self.learning_rates, groups, strict=True):
            learning_rate.fill_(group["lr"])
        with option_replaced(groups, "lr", self.learning_rates):
            return self.update.run(update, update_to_capture)
