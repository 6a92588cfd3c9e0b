"""One optimizer update: accumulation, mixed precision, clipping, and skipping what is not finite."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from concern.errors import RunError
from concern.meters import Stopwatch, Tally
from data.feeds import Batch
from experiment.distributed.gradients import Exchange
from experiment.distributed.group import Group
from experiment.forward import autocast, read_loss
from experiment.settings import TrainSettings

log = logging.getLogger("labrig")

NAMED_SAMPLES = 32


class Updater:
    def __init__(
        self,
        model: nn.Module,
        settings: TrainSettings,
        device: torch.device,
        precision: str,
        watch: Stopwatch,
        group: Group,
    ) -> None:
        self.model = model
        self.group = group
        self.exchanges: dict[Optimizer, Exchange] = {}
        self.settings = settings
        self.device = device
        self.precision = precision
        self.watch = watch
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.tally = Tally()
        self.skipped = 0
        self.stepping = False
        self.streaks: dict[str, int] = {}  # of skipped updates, for each optimizer
        # A forward pass with NaN in it spoils running statistics even though the update is skipped.
        norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
        self.statistics = (
            [one for norm in norms for one in norm.buffers()] if settings.non_finite_limit else []
        )
        self.backup = [one.clone() for one in self.statistics]

    def update(
        self,
        batches: Sequence[Batch],
        compute: Callable[[Any], Any],
        name: str,
        optimizer: Optimizer,
        step: int,
    ) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        if self.statistics:
            torch._foreach_copy_(self.backup, self.statistics)
        exchange = self.exchange_for(optimizer)
        results = self.accumulate(batches, compute, exchange)
        losses = sum(values["loss"] for _, values in results)
        if exchange:
            losses = exchange.finish(losses)
            self.watch.lap("exchange")
        self.scaler.unscale_(optimizer)
        clip, limit = self.settings.clip_norm, self.settings.non_finite_limit
        norm: Any = gradient_norm(parameters) if clip or limit else None
        if limit and not math.isfinite(losses + norm):
            self.skip(batches, [values for _, values in results], name, step)
        else:
            self.streaks[name] = 0
            if clip:
                nn.utils.clip_grads_with_norm_(parameters, clip, norm)
                results.append((1.0, {"grad_norm": norm}))
            self.stepping = True
            self.scaler.step(optimizer)
            self.stepping = False
            for share, values in results:
                for key, value in values.items() if share else ():
                    self.tally.add(f"{name}/{key}" if name else key, value, share)
        self.scaler.update()
        self.watch.lap("update")

    def exchange_for(self, optimizer: Optimizer) -> Exchange | None:
        if self.group.size == 1:
            return None
        trained = [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
        old = self.exchanges.pop(optimizer, None)
        if old and list(map(id, old.parameters)) != list(map(id, trained)):  # a hook froze or thawed some
            old.close()
            old = None
        if trained:
            self.exchanges[optimizer] = old or Exchange(trained, self.model)
        return self.exchanges.get(optimizer)

    def exchange_by_hand(self, optimizer: Optimizer, batches: Sequence[Batch]) -> None:
        """For a `train_step` that calls an optimizer itself: the processes must not drift apart."""
        if not self.stepping and (exchange := self.exchange_for(optimizer)):
            share = sum(len(batch.samples) for batch in batches) / sum(batch.total for batch in batches)
            for parameter in exchange.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(share)
            exchange.finish(0)

    def accumulate(
        self, batches: Sequence[Batch], compute: Callable[[Any], Any], exchange: Exchange | None
    ) -> list[tuple[float, dict[str, Any]]]:
        """Sum gradients, weighting each batch by its share of the step's samples in all processes."""
        samples, results = sum(batch.total for batch in batches), []
        for batch in batches:
            with autocast(self.device, self.precision):
                result = compute(batch.content)
            loss, values = read_loss(result)
            self.watch.lap("forward")
            share = len(batch.samples) / samples
            with exchange.during_backward() if exchange and batch is batches[-1] else nullcontext():
                self.scaler.scale(loss if share == 1 else loss * share).backward()
            results.append((share, values))
            self.watch.lap("backward")
        return results

    def skip(self, batches: Sequence[Batch], results: list[dict[str, Any]], name: str, step: int) -> None:
        if self.statistics:
            torch._foreach_copy_(self.statistics, self.backup)
        own = [
            (batch.samples, {key: float(value) for key, value in values.items()})
            for batch, values in zip(batches, results, strict=True)
        ]
        parts = [part for process in self.group.pool(own) for part in process]
        failed = [(samples, values) for samples, values in parts if not math.isfinite(values["loss"])]
        if not failed and self.scaler.get_scale() > 1:
            return  # the scaler is finding its scale
        culprits = failed or parts
        samples = [sample for part, _ in culprits for sample in part]
        terms = ", ".join(f"{key} {value:.4g}" for key, value in culprits[0][1].items())
        listed = ", ".join(map(str, samples[:NAMED_SAMPLES])) + ", …" * (len(samples) > NAMED_SAMPLES)
        cause = f"the {'loss' if failed else 'gradient'} is not finite ({terms}) on samples {listed}"
        if self.group.is_first:
            log.warning(f"step {step}: update skipped: {cause}")
        self.skipped += 1
        self.streaks[name] = self.streaks.get(name, 0) + 1
        if self.streaks[name] >= (self.settings.non_finite_limit or math.inf):
            raise RunError(
                f"{self.streaks[name]} updates in a row were not finite, the last at step {step}: {cause}. "
                "Lower the learning rate, set `train.clip_norm`, or look at those samples."
            )

    def take_means(self) -> dict[str, float]:
        """Over all processes, since the last call. Only the first gets them."""
        for state in self.group.gather(self.tally.state_dict())[1:]:
            self.tally.merge(state)
        means = self.tally.take()
        return means if self.group.is_first else {}

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict(), "tally": self.tally.state_dict(), "streaks": self.streaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.tally.load_state_dict(state["tally"])
        self.streaks = state["streaks"]


def gradient_norm(parameters: list[nn.Parameter]) -> torch.Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    dense = [one.coalesce().values() if one.is_sparse else one for one in gradients]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))) if dense else torch.zeros(())
