"""Augmentation for lines of text."""

from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
from pydantic import Field

from concern.config.bounds import Fraction
from concern.imaging.lines import grey_of, resized
from concern.roles import Sample
from data.files.images import pixels_of

CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


@dataclass(kw_only=True)
class WearLine:
    """Distort a line as printers, paper and scanners do. The result is grey, in three channels.

    Args:
        stretch: Its width is scaled by up to 1 + this, or by the inverse.
        slant: The most that its letters lean, in degrees.
        p: The chance of each of these: a wavy baseline, thicker or thinner strokes, faded patches, a coarser
            scan, blur and noise.
        invert: The chance of light text on a dark ground.
    """

    stretch: Fraction = 0.25
    slant: Annotated[float, Field(ge=0, le=45)] = 10
    p: Fraction = 0.3
    invert: Fraction = 0.02

    def __call__(self, sample: Sample) -> Sample:
        rng = sample["rng"]
        line = self.distorted(grey_of(pixels_of(sample, self)), rng)
        for change in (restroked, faded, coarsened, blurred, noisy):
            if rng.random() < self.p:
                line = change(line, rng)
        sample["image"] = cv2.cvtColor(255 - line if rng.random() < self.invert else line, cv2.COLOR_GRAY2BGR)
        return sample

    def distorted(self, line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        height, width = line.shape
        scale = (1 + self.stretch) ** rng.uniform(-1, 1)
        lean = np.tan(np.radians(self.slant) * rng.triangular(-1, 0, 1))
        columns = (np.arange(min(max(round(width * scale), 1), 32_000), dtype=np.float32) + 0.5) / scale - 0.5
        rows, drift = np.arange(height, dtype=np.float32)[:, None], np.zeros_like(columns)
        if rng.random() < self.p:
            knots = np.linspace(0, width, 2 + width // (2 * height))
            columns = columns + np.interp(columns, knots, rng.normal(0, 0.06 * height, len(knots)))
            drift = np.interp(columns, knots, rng.normal(0, 0.04 * height, len(knots)))
        xs = columns.astype(np.float32) + (lean * (rows - height / 2)).astype(np.float32)
        ys = rows + drift.astype(np.float32)
        return cv2.remap(line, xs, ys, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def restroked(line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    changed = cv2.erode(line, CROSS) if rng.random() < 0.5 else cv2.dilate(line, CROSS)
    share = rng.uniform(0.3, 1) * min(len(line) / 40, 1)  # a whole pixel would wipe out small print
    return cv2.addWeighted(changed, share, line, 1 - share, 0)


def faded(line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """In patches, or in the upright streaks that a thermal printer leaves."""
    height, width = line.shape
    rows, across = int(rng.choice([1, 3, 8])), rng.uniform(1, 10)
    patches = rng.normal(0.25, 0.35, (rows, 2 + int(across * width / height))).clip(0, 0.9)
    strength = cv2.resize(patches.astype(np.float32), (width, height))
    return (line + strength * (line.max() - line)).astype(np.uint8)


def coarsened(line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = line.shape
    rows = min(int(rng.integers(13, 24)), height)
    return resized(resized(line, max(width * rows // height, 1), rows), width, height)


def blurred(line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(line, (0, 0), rng.uniform(0.01, 0.035) * len(line))


def noisy(line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    grain = rng.standard_normal(line.shape, np.float32) * np.float32(rng.uniform(0.02, 0.12) * np.ptp(line))
    return (line + grain).clip(0, 255).astype(np.uint8)
