"""One optimizer update: accumulation, mixed precision, clipping, and skipping what is not finite."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from concern.errors import RunError
from concern.meters import Stopwatch, Tally
from data.feeds import Batch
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
    ) -> None:
        self.settings = settings
        self.device = device
        self.precision = precision
        self.watch = watch
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.tally = Tally()
        self.skipped = 0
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
        results = self.accumulate(batches, compute)
        self.scaler.unscale_(optimizer)
        clip, limit = self.settings.clip_norm, self.settings.non_finite_limit
        norm: Any = gradient_norm(parameters) if clip or limit else None
        if limit and not math.isfinite(sum((values["loss"] for _, values in results), norm)):
            self.skip(batches, [values for _, values in results], name, step)
        else:
            self.streaks[name] = 0
            if clip:
                nn.utils.clip_grads_with_norm_(parameters, clip, norm)
                results.append((1.0, {"grad_norm": norm}))
            self.scaler.step(optimizer)
            for share, values in results:
                for key, value in values.items():
                    self.tally.add(f"{name}/{key}" if name else key, value, share)
        self.scaler.update()
        self.watch.lap("update")

    def accumulate(
        self, batches: Sequence[Batch], compute: Callable[[Any], Any]
    ) -> list[tuple[float, dict[str, Any]]]:
        """Sum gradients, weighting each batch by its share of the step's samples."""
        samples, results = sum(len(batch.samples) for batch in batches), []
        for batch in batches:
            with autocast(self.device, self.precision):
                result = compute(batch.content)
            loss, values = read_loss(result)
            self.watch.lap("forward")
            share = len(batch.samples) / samples
            self.scaler.scale(loss if share == 1 else loss * share).backward()
            results.append((share, values))
            self.watch.lap("backward")
        return results

    def skip(self, batches: Sequence[Batch], results: list[dict[str, Any]], name: str, step: int) -> None:
        if self.statistics:
            torch._foreach_copy_(self.statistics, self.backup)
        failed = [index for index, values in enumerate(results) if not math.isfinite(values["loss"])]
        if not failed and self.scaler.get_scale() > 1:
            return  # the scaler is finding its scale
        culprits = failed or range(len(batches))
        samples = [sample for index in culprits for sample in batches[index].samples]
        terms = ", ".join(f"{key} {float(value):.4g}" for key, value in results[culprits[0]].items())
        listed = ", ".join(map(str, samples[:NAMED_SAMPLES])) + ", …" * (len(samples) > NAMED_SAMPLES)
        cause = f"the {'loss' if failed else 'gradient'} is not finite ({terms}) on samples {listed}"
        log.warning(f"step {step}: update skipped: {cause}")
        self.skipped += 1
        self.streaks[name] = self.streaks.get(name, 0) + 1
        if self.streaks[name] >= (self.settings.non_finite_limit or math.inf):
            raise RunError(
                f"{self.streaks[name]} updates in a row were not finite, the last at step {step}: {cause}. "
                "Lower the learning rate, set `train.clip_norm`, or look at those samples."
            )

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
