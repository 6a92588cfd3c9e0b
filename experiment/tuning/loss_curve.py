"""The loss at each learning rate of a range test, and the rate that it suggests."""

import math
from dataclasses import dataclass

import numpy as np

WINDOW = 15  # A smoothed loss is the mean of this many steps.
START_STEPS = 2 * WINDOW  # The rates of these first steps are too small to change the loss.
MIN_DROP_IN_STANDARD_ERRORS = 5  # A smaller drop of the smoothed loss is treated as noise.
PLOT_WIDTH, PLOT_HEIGHT = 72, 14


@dataclass
class LossCurve:
    """The result of a learning-rate range test: each step's rate, and its loss before that step's update."""

    rates: np.ndarray
    losses: np.ndarray

    @property
    def smoothed_losses(self) -> np.ndarray:
        """The moving average of the losses. Near either end it is the mean of fewer steps."""
        kernel = np.ones(min(WINDOW, len(self.losses)))
        sums = np.convolve(self.losses, kernel, "same")
        counts = np.convolve(np.ones(len(self.losses)), kernel, "same")
        return sums / counts

    @property
    def initial_loss(self) -> float:
        """The mean loss of the first steps, whose learning rates are too small to change the loss."""
        return float(self.losses[:START_STEPS].mean())

    def suggest_rate(self) -> float | None:
        """Return a learning rate to train with, or None if the loss dropped by no more than its noise.

        The suggestion is a tenth of the rate with the lowest smoothed loss. On a long plateau, however, noise
        decides which rate that is. So the suggestion is capped at the geometric mean of two rates: the one
        with the lowest loss, and the one at which the loss was halfway down to its lowest value.
        """
        smoothed_losses = self.smoothed_losses
        lowest_step = int(smoothed_losses.argmin())
        drop = self.initial_loss - smoothed_losses[lowest_step]
        if drop <= MIN_DROP_IN_STANDARD_ERRORS * self.losses[:START_STEPS].std() / math.sqrt(WINDOW):
            return None
        steps_above_half = np.flatnonzero(smoothed_losses[:lowest_step] > self.initial_loss - drop / 2)
        halfway_step = steps_above_half[-1] if len(steps_above_half) else 0
        best_rate = self.rates[lowest_step]
        rate = min(best_rate / 10, math.sqrt(self.rates[halfway_step] * best_rate))
        return float(f"{rate:.2g}")

    def as_text(self, marked_rate: float | None) -> str:
        """Return an ASCII plot of smoothed loss against rate, with a vertical line at `marked_rate`."""
        exponents, losses = np.log10(self.rates), self.smoothed_losses
        column_exponents = np.linspace(exponents[0], exponents[-1], PLOT_WIDTH)
        low = losses.min()
        # The y axis ends a little above the initial loss, so that a diverging loss does not flatten the rest.
        high = min(losses.max(), self.initial_loss + max(self.initial_loss - low, 1e-12) / 3)
        column_losses = np.interp(column_exponents, exponents, losses)
        heights = (column_losses - low) / max(high - low, 1e-12) * (PLOT_HEIGHT - 1)
        canvas = np.full((PLOT_HEIGHT, PLOT_WIDTH), " ")
        if marked_rate:
            canvas[:, np.abs(column_exponents - math.log10(marked_rate)).argmin()] = ":"
        for column, height in enumerate(heights.round()):
            if height < PLOT_HEIGHT:
                canvas[PLOT_HEIGHT - 1 - int(height), column] = "*"
        labels = {0: f"{high:.4g}", PLOT_HEIGHT // 2: "loss", PLOT_HEIGHT - 1: f"{low:.4g}"}
        lines = [f"{labels.get(row, ''):>10} |{''.join(cells)}".rstrip() for row, cells in enumerate(canvas)]
        scale = ""
        for exponent in range(math.ceil(exponents[0]), math.floor(exponents[-1]) + 1):
            scale = scale.ljust(np.abs(column_exponents - exponent).argmin()) + f"1e{exponent}"
        return "\n".join([*lines, f"{'':>10} +{'-' * PLOT_WIDTH}", f"{'rate':>10}  {scale}"])
