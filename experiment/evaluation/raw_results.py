"""Telling a measurer's `(predictions, targets)`, or any other pair, from DB's `(raw, interested)`."""

import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any

from concern.config.configurable import Configurable
from concern.errors import UndeclaredError
from concern.nested import Unreadable
from concern.tensors import map_tensors
from experiment.evaluation.forked import run_in_fork
from experiment.evaluation.values import as_floats

log = logging.getLogger("labrig")


class RawResults:
    """Splits what a measurer's `validate_measure` returns into the raw result and the visualizer's value.

    A tuple of two is `(raw, interested)` only if the measurer says so, with `returns_interested` or by being
    a subclass of DB's `Configurable`. Otherwise it is the raw result.
    """

    def __init__(self, measurer: Any, has_visualizer: bool) -> None:
        self.measurer = measurer
        self.has_visualizer = has_visualizer
        declaration = getattr(measurer, "returns_interested", None)
        self.returns_interested = isinstance(measurer, Configurable) if declaration is None else declaration
        self.must_check_pair = declaration is None

    def split(self, result: Any, pred: Any) -> tuple[Any, Any]:
        """Return a batch's raw result, and the visualizer's `interested`, which is `pred` by default."""
        if type(result) is not tuple or len(result) != 2:
            return result, pred
        if self.returns_interested:
            return result
        if self.must_check_pair:
            self.require_whole_pair(result)
            self.must_check_pair = False
        return result, pred

    def require_whole_pair(self, pair: tuple[Any, Any]) -> None:
        """Raise UndeclaredError if `gather_measure` is seen to expect only the first item of the pair."""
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
        """Return whether `gather_measure` works on the first item alone, and has no use for a pair.

        It has none if it fails on the pair, or pools both items as if they were two batches. Nor has it if it
        never reads the second item, which a visualizer could be waiting for. This calls it several times, so
        it must run in a fork.
        """
        of_first, of_pair = self.scores_of(first), self.scores_of((first, second))
        if of_first is None or of_pair is None:
            return of_first is not None
        if self.has_visualizer and self.scores_of((first, Unreadable())) == of_first:
            return True
        pooled_names = {name for name in of_pair if not are_close(of_pair, of_first, name)}
        # With a single comparison, a share such as an accuracy could agree by chance.
        for pair in ((first, second), (first, first), (second, second)):
            as_one_batch, as_two_batches = self.scores_of(pair), self.scores_of(*pair)
            pooled_names = {name for name in pooled_names if are_close(as_one_batch, as_two_batches, name)}
        return bool(pooled_names)

    def scores_of(self, *raws: Any) -> dict[str, float] | None:
        """Return the scores that `gather_measure` gives for these raw results, or None if it fails."""
        with suppress(Exception):
            return as_floats(self.measurer.gather_measure(list(raws), log))
        return None


def are_close(scores: dict[str, float] | None, other_scores: dict[str, float] | None, name: str) -> bool:
    """Return whether two sets of scores both have a score of this name, and agree on it but for rounding."""
    if not (scores and other_scores and name in scores and name in other_scores):
        return False
    return math.isclose(scores[name], other_scores[name], rel_tol=1e-5)
