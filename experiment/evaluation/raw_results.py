"""Interpreting a tuple of two that a measurer's `validate_measure` returns for a batch.

The tuple may be one raw result, such as `(predictions, targets)`. But in DB (the DBNet authors' project) it
is `(raw, interested)`, where `interested` is a value for the visualizer.
"""

import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from concern.config.configurable import Configurable
from concern.errors import UndeclaredError
from concern.forked import run_in_fork
from concern.nested import Unreadable
from concern.tensors import map_tensors
from experiment.evaluation.values import as_floats

log = logging.getLogger("labrig")


class RawResults:
    """Splits what a measurer's `validate_measure` returns into the raw result and the visualizer's value.

    A tuple of two is `(raw, interested)` only if the measurer says so, with `returns_interested` or by
    subclassing `Configurable`, the base class in DB (the DBNet authors' project). Otherwise the whole tuple
    is the raw result.
    """

    def __init__(self, measurer: Any, has_visualizer: bool) -> None:
        """Work out whether the measurer returns a second, `interested` value, meant for a visualizer."""
        self.measurer = measurer
        self.has_visualizer = has_visualizer
        declaration = getattr(measurer, "returns_interested", None)
        self.returns_interested = isinstance(measurer, Configurable) if declaration is None else declaration
        self.must_check_pair = declaration is None

    def split(self, result: Any, pred: Any) -> tuple[Any, Any]:
        """Split what `validate_measure` returned for a batch into `(raw result, value for the visualizer)`.

        The second item is the model's prediction, `pred`, unless the measurer returns a value of its own.
        """
        if type(result) is not tuple or len(result) != 2:
            return result, pred
        if self.returns_interested:
            return result
        if self.must_check_pair:
            self.require_whole_pair(result)
            self.must_check_pair = False
        return result, pred

    def require_whole_pair(self, pair: tuple[Any, Any]) -> None:
        """Check that the measurer's `gather_measure` accepts the whole pair that `validate_measure` returned.

        Raise UndeclaredError if it seems to expect only the first item. The second item is then probably
        meant for the visualizer, which the measurer must declare with `returns_interested`.
        """
        name = type(self.measurer).__name__
        pair_on_cpu = map_tensors(pair, lambda tensor: tensor.cpu())
        if run_in_fork(partial(self.expects_first_item, *pair_on_cpu)):
            raise UndeclaredError(
                f"{name}.validate_measure returns a tuple of two, but its gather_measure seems to expect "
                "only the first item. If the tuple is `(raw, interested)`, give the class the attribute "
                "`returns_interested = True`. If gather_measure should get the whole tuple, set it to False"
            )
        log.info(
            f"{name}.validate_measure returns a tuple of two, which gather_measure gets whole; "
            "`returns_interested = True` would pass its second item to the visualizer instead"
        )

    def expects_first_item(self, first: Any, second: Any) -> bool:
        """Return whether `gather_measure` seems to expect only `first` as a batch's result, not the pair.

        It must work on `first` alone, and also show one of four signs: it fails on the pair; it never reads
        `second`, and there is a visualizer that `second` could be meant for; it scores the pair differently,
        and `first` did not work merely by accident; or it treats the two items as if they were two batches.
        This calls `gather_measure` several times, which may change the measurer's state, so it must run in a
        forked subprocess.
        """
        first_scores, pair_scores = self.scores_of(first), self.scores_of((first, second))
        if first_scores is None or pair_scores is None:
            return first_scores is not None
        if self.has_visualizer and self.scores_of((first, Unreadable())) == first_scores:
            return True
        pooled_names = {name for name in pair_scores if not are_close(pair_scores, first_scores, name)}
        if pooled_names and not self.works_by_accident(first, second, first_scores):
            return True
        # With a single comparison, a ratio such as an accuracy could agree by chance.
        for pair in ((first, second), (first, first), (second, second)):
            as_one_batch, as_two_batches = self.scores_of(pair), self.scores_of(*pair)
            pooled_names = {name for name in pooled_names if are_close(as_one_batch, as_two_batches, name)}
        return bool(pooled_names)

    def works_by_accident(self, first: Any, second: Any, first_scores: dict[str, float]) -> bool:
        """Return whether `gather_measure` accepts `first` alone only by taking two samples for the pair.

        That happens to `(predictions, targets)` if it reads `raw[0]` and `raw[1]`. `first` must look like a
        value for each sample: an array of more than two, or a sequence of the same type and length as
        `second`. And its first two entries alone must give `first_scores`, the scores of all of it.
        """
        is_array = isinstance(first, Tensor | np.ndarray) and first.ndim > 0
        if not (is_array or isinstance(first, list | tuple)):
            return False
        with suppress(TypeError):  # `second` may be an array without axes.
            if (is_array and len(first) > 2) or (type(second) is type(first) and len(second) == len(first)):
                scores = self.scores_of(first[:2])
                return all(are_close(scores, first_scores, name) for name in first_scores)
        return False

    def scores_of(self, *raws: Any) -> dict[str, float] | None:
        """Return the scores that `gather_measure` gives for these raw results, or None if it fails."""
        with suppress(Exception):
            return as_floats(self.measurer.gather_measure(list(raws), log))
        return None


def are_close(scores: dict[str, float] | None, other_scores: dict[str, float] | None, name: str) -> bool:
    """Return whether two sets of scores both have the score `name`, and agree on it up to rounding error."""
    if not (scores and other_scores and name in scores and name in other_scores):
        return False
    if math.isnan(scores[name]) and math.isnan(other_scores[name]):
        return True
    return math.isclose(scores[name], other_scores[name], rel_tol=1e-5)
