"""A DeviceStep that replays graphs: one of the passes and one of the update, for each shape of batch."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from concern.tensors import map_tensors
from experiment.optim.averaging import WeightAverage
from experiment.optim.groups import parameters_of
from experiment.optim.kernels import can_skip_on_device, needs_closure, option_replaced
from experiment.training.device_step import DeviceStep, Passes, StepOutput
from experiment.training.graphs.cuda import Capturer, Pool
from experiment.training.graphs.inputs import Inputs, Path, batch_name, function_key
from experiment.training.graphs.replayer import Replayer

log = logging.getLogger("labrig")

MOST_GRAPHS = 16
MOST_KEYS = 10_000  # that are remembered as seen once
MOST_NEW_KEYS = 50  # in a row, before the user is told

ComputeLoss = Callable[[Any], Any]


class Captured(NamedTuple):
    """The tensors that a graph of the passes reads and writes."""

    passes: Passes
    gradients: list[tuple[Tensor, Tensor | None]]  # each parameter with its own


class GraphedStep:
    """Called as the DeviceStep that it wraps."""

    def __init__(self, step: DeviceStep, model: nn.Module, capturer: Capturer) -> None:
        self.step, self.model, self.capturer = step, model, capturer
        self.scaler = step.scaler
        # A graph cannot send gradients to other processes, so they go after the passes.
        step.before_last_backward = lambda optimizer: None
        self.pools: dict[Optimizer, Pool] = defaultdict(Pool)
        self.read: set[Path] = set()
        self.seen: set[Hashable] = set()
        self.graphs: dict[Hashable, Graphs] = {}
        self.others: dict[tuple[Optimizer, int], list[Tensor]] = {}
        self.new_keys = 0
        self.told: set[str] = set()

    def __call__(
        self, optimizer: Optimizer, compute_loss: ComputeLoss, batches: list[Any], weights: list[float]
    ) -> StepOutput:
        if needs_closure(optimizer):
            self.tell(f"{type(optimizer).__name__} computes the loss again, so its steps run eagerly")
            self.step.parallelism.before_last_backward(optimizer)
            return self.step(optimizer, compute_loss, batches, weights)
        parameters, inputs = parameters_of(optimizer), Inputs(batches, self.read)
        kinds = tuple(weight if weight in (0, 1) else None for weight in weights)
        key = (
            optimizer,
            len(parameters),
            len(optimizer.param_groups),
            function_key(compute_loss),
            inputs.key,
            kinds,
            tuple(one.grad is None for one in self.other_parameters(optimizer, parameters)),
        )
        if graphs := self.graphs.get(key) or self.add_graphs(key, optimizer, compute_loss):
            self.new_keys = 0
            return graphs(parameters, compute_loss, inputs, weights)
        with self.capturer.on_stream():
            passes = self.step.run_passes(optimizer, parameters, compute_loss, batches, weights)
        return self.eager_update(optimizer, parameters, passes)

    def other_parameters(self, optimizer: Optimizer, parameters: list[Tensor]) -> list[Tensor]:
        """The passes add to the gradients of these, which the user's code may go on to use."""
        if (key := (optimizer, len(parameters))) not in self.others:
            own = set(parameters)
            self.others[key] = [one for one in self.model.parameters() if one not in own]
        return self.others[key]

    def add_graphs(self, key: Hashable, optimizer: Optimizer, compute_loss: ComputeLoss) -> "Graphs | None":
        """For a key that comes a second time."""
        if key in self.seen and len(self.graphs) < MOST_GRAPHS:
            self.graphs[key] = Graphs(self, optimizer, compute_loss)
            return self.graphs[key]
        self.new_keys += 1
        if key in self.seen:
            self.tell(f"{MOST_GRAPHS} kinds of step have a graph, and others run eagerly. {self.advice()}")
        elif self.new_keys == MOST_NEW_KEYS:
            self.tell(f"the last {MOST_NEW_KEYS} steps were all unlike, and ran eagerly. {self.advice()}")
        if len(self.seen) < MOST_KEYS:
            self.seen.add(key)
        return None

    def advice(self) -> str:
        names = sorted(map(batch_name, self.read))
        values = f", the values of {', '.join(names)}" if names else ""
        return f"A graph needs the same shapes{values}, and a loss function with the same variables"

    def eager_update(self, optimizer: Optimizer, parameters: list[Tensor], passes: Passes) -> StepOutput:
        self.step.parallelism.before_last_backward(optimizer)
        return self.step.update(optimizer, parameters, passes)

    def can_capture_update(self, optimizer: Optimizer) -> bool:
        if self.step.parallelism.group.size > 1:
            reason = "there are several processes"
        elif self.step.after_backward:
            reason = "a hook has `after_backward`"
        elif not all(map(can_skip_on_device, getattr(optimizer, "joined", [optimizer]))):
            reason = "the optimizer is not a fused SGD, Adam or AdamW"
        else:
            return True
        self.tell_of_update(reason)
        return False

    def tell_of_update(self, reason: str) -> None:
        self.tell(f"the passes are replayed, but the update runs eagerly: {reason}", logging.INFO)

    def tell(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self.told:
            self.told.add(message)
            log.log(level, f"`cuda_graph`: {message}")


class Graphs:
    """For one optimizer, loss function and shape of the batches."""

    def __init__(self, owner: GraphedStep, optimizer: Optimizer, compute_loss: ComputeLoss) -> None:
        self.owner, self.optimizer = owner, optimizer
        self.new_replayer = partial(Replayer, owner.capturer, owner.pools[optimizer])
        self.passes: Replayer[Any] = self.new_replayer(
            {"model": owner.model, "compute_loss": compute_loss},
            lambda reason: owner.tell(f"the step runs eagerly, as a graph would be wrong: {reason}"),
        )
        self.update: Replayer[StepOutput] | None = None
        self.tensors: list[Tensor] = []
        self.sums: dict[Any, Tensor] = {}  # the gradients of other parameters that the graph adds to
        self.weights: list[Any] = []
        self.rates: list[Tensor] = []

    def __call__(
        self, parameters: list[Tensor], compute_loss: ComputeLoss, inputs: Inputs, weights: list[float]
    ) -> StepOutput:
        run_passes = partial(self.owner.step.run_passes, self.optimizer, parameters, compute_loss)
        if not self.passes.is_ready() or not (
            self.passes.replay or self.capture(run_passes, inputs, weights)
        ):
            objection = partial(inputs.objection, self.owner.capturer.device)
            passes = self.passes.watch(partial(run_passes, inputs.batches, weights), objection)
            return self.owner.eager_update(self.optimizer, parameters, passes)
        for own, given in zip(self.tensors, inputs.tensors, strict=True):
            own.copy_(given)
        for parameter, own in self.sums.items():
            if parameter.grad is not own:
                own.copy_(parameter.grad)
        for own_weight, weight in zip(self.weights, weights, strict=True):
            if isinstance(own_weight, Tensor):
                own_weight.fill_(weight)
        passes, gradients = self.passes.replayed()
        for own, given in zip(self.tensors, inputs.tensors, strict=True):
            if not given.is_inference():
                given.data.copy_(own)  # the step may have written to it, and another may read that
        for parameter, gradient in gradients:
            parameter.grad = gradient
        output = self.run_update(parameters, passes)
        # The next replay overwrites these, perhaps before they are read. StepMetrics copies the values.
        return StepOutput(output.values, *map_tensors(output[1:], Tensor.clone))

    def capture(self, run_passes: Callable[..., Passes], inputs: Inputs, weights: list[float]) -> bool:
        owner, device = self.owner, self.owner.capturer.device
        self.tensors = [one.clone() for one in inputs.tensors]
        self.weights = [
            one if one in (0, 1) else torch.empty((), dtype=torch.float64, device=device) for one in weights
        ]
        used: set[Path] = set()
        batches = inputs.for_capture(self.tensors, used)
        own = parameters_of(self.optimizer)
        owner.others.clear()  # the model may have gained some
        others = {one: one.grad for one in owner.other_parameters(self.optimizer, own)}
        self.sums = {one: gradient for one, gradient in others.items() if gradient is not None}

        def work() -> Captured:
            passes = run_passes(batches, self.weights)
            reached = [*own, *(one for one in others if one.grad is not None)]
            return Captured(passes, [(parameter, parameter.grad) for parameter in reached])

        is_captured = self.passes.capture(work)
        for parameter, gradient in others.items():
            parameter.grad = gradient
        if used or (inputs.unread and not is_captured):
            owner.read |= used or inputs.unread  # from now on, these values are a part of the key
            owner.graphs = {key: one for key, one in owner.graphs.items() if one is not self}
            return False
        self.update = None
        if is_captured and owner.can_capture_update(self.optimizer):
            members = getattr(self.optimizer, "joined", [self.optimizer])
            roots = {type(one).__name__ + "'" * place: one for place, one in enumerate(members)}
            self.update = self.new_replayer(roots, owner.tell_of_update)
            self.rates = [
                torch.empty((), dtype=torch.float32, device=device) for _ in self.optimizer.param_groups
            ]
        return is_captured

    def run_update(self, parameters: list[Tensor], passes: Passes) -> StepOutput:
        groups = self.optimizer.param_groups
        update = partial(self.owner.eager_update, self.optimizer, parameters, passes)
        if not self.update:
            return update()

        def captured_update() -> StepOutput:
            adams = [group for group in groups if "capturable" in group]
            with option_replaced(adams, "capturable", [True] * len(adams)):
                return update()

        for rate, group in zip(self.rates, groups, strict=True):
            rate.fill_(group["lr"])
        with option_replaced(groups, "lr", self.rates):
            return self.update.run(update, captured_update)


class GraphedAverage(WeightAverage):
    def __init__(self, model: nn.Module, decay: float, capturer: Capturer) -> None:
        super().__init__(model, decay)
        self.replayer: Replayer[None] = Replayer(capturer, Pool(), {"average": self}, lambda reason: None)

    def update(self) -> None:
        self.replayer.run(super().update)
