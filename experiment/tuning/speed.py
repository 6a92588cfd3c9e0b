"""Finding the settings that make an experiment train faster, for `labrig find speed`.

Each candidate is compared with the best settings so far. The two runs take short turns, so that whatever else
slows the machine slows both. What was chosen is then timed once more against the user's settings, in new
processes, since the timings that chose a setting tend to flatter it.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from concern.stdio import print_message
from concern.tables import format_duration
from experiment.tuning.step_timing import Turn, WarmUp
from experiment.tuning.timed_run import RunFailed, TimedRun

MARGIN = 1.05  # A candidate wins a round if it is this many times as fast.
# A candidate pays once it has won WINS rounds, and 3 more for each that it has lost. If noise alone let it
# win even 4 rounds in 10, it would get that far less than once in 150 times.
WINS, WINS_FOR_A_DEFEAT, MAX_DEFEATS = 6, 3, 2
HOPELESS = 3  # A candidate whose warm-up and first turn are this many times as slow gets no second turn.
MIN_DATA_SHARE = 0.05  # With less of a step spent on its batches, workers cannot gain the margin.
FIRST_WORKERS = 8  # Each worker takes memory, so more than this are tried only after fewer have paid.
LOSS_TOLERANCE = 0.1  # A candidate's first losses may differ by this fraction, plus twice their spread.
START_NOISE_SECONDS = 1.0  # Two runs' starts differ by this much for no reason.
UNKNOWN_RUN_SECONDS = 3600.0  # A run on a stream without a length is taken to last this long.
MIN_SECONDS_TO_COMPILE = 120.0
# A candidate may take twice as long to start as its baseline, and this much more.
EXTRA_SECONDS, EXTRA_COMPILING_SECONDS = 15.0, 120.0

Settings = dict[str, Any]  # These are overrides' values, by their paths.


class Gain(NamedTuple):
    """A candidate that paid, and what it did to the best settings before it."""

    settings: Settings
    speedup: float
    changes_bits: bool


@dataclass
class SpeedAdvice:
    """The result of the search for speed. Without `gains`, the user's settings are as good as any."""

    gains: list[Gain] = field(default_factory=list)
    speedup: float = 1.0  # This is for a step with all the overrides, from the last comparison alone.
    step_seconds: tuple[float, float] = (0.0, 0.0)  # These are without the overrides, and with them.
    is_repeatable: bool = True  # This says whether two runs with the user's settings had the same bits.

    @property
    def settings(self) -> Settings:
        """The settings of all the gains together."""
        return {path: value for gain in self.gains for path, value in gain.settings.items()}


class Comparison(NamedTuple):
    """The turns that a candidate and its baseline took, round by round, and whether the candidate won."""

    baseline: list[Turn]
    candidate: list[Turn]
    is_faster: bool

    @property
    def speedup(self) -> float:
        """The median over the rounds of how many times as fast the candidate was."""
        rounds = zip(self.baseline, self.candidate, strict=True)
        return statistics.median(before.step_seconds / after.step_seconds for before, after in rounds)


class Rejected(Exception):
    """A candidate is not proposed. The message is the end of a sentence whose subject is the candidate."""


def as_overrides(settings: Settings) -> list[str]:
    """Return settings as the `path=value` words of a command line."""
    return [f"{path}={value}" for path, value in settings.items()]


def median_seconds(turns: list[Turn]) -> float:
    return statistics.median(turn.step_seconds for turn in turns)


def are_finite(turns: list[Turn]) -> bool:
    return all(turn.is_finite for turn in turns)


def require_like_losses(baseline: WarmUp, candidate: WarmUp) -> None:
    """Raise Rejected if the candidate's first losses are not finite, or are far from the baseline's.

    The losses may differ by their spread as well as by a fraction, since workers can reorder a stream.
    """
    if baseline.is_finite and not candidate.is_finite:
        raise Rejected("gives a loss or a gradient that is not finite")
    pairs_by_name: dict[str, list[tuple[float, float]]] = {}
    for before, after in zip(baseline.losses, candidate.losses, strict=True):
        for name in before.keys() & after.keys():
            if math.isfinite(before[name]):
                pairs_by_name.setdefault(name, []).append((before[name], after[name]))
    for name, pairs in pairs_by_name.items():
        expected, observed = zip(*pairs, strict=True)
        expected_mean, observed_mean = statistics.fmean(expected), statistics.fmean(observed)
        allowance = LOSS_TOLERANCE * abs(expected_mean) + 2 * statistics.pstdev(expected)
        if not abs(observed_mean - expected_mean) <= allowance:
            raise Rejected(f"changes the first steps' {name} from {expected_mean:.4g} to {observed_mean:.4g}")


class SpeedFinder:
    """Tries the settings that may speed an experiment up, one after another, and keeps those that pay.

    Args:
        new_run: Returns a run of the experiment with these overrides, which has not been started.
        cores: The most workers that a loader may have.
    """

    def __init__(self, new_run: Callable[[list[str]], TimedRun], cores: int) -> None:
        self.new_run = new_run
        self.cores = cores
        self.stack = ExitStack()
        self.advice = SpeedAdvice()
        self.best = self.open_run({})
        self.turns: list[Turn] = []  # These are the latest turns of the best run.
        self.runs_fit_together = True

    def open_run(self, settings: Settings) -> TimedRun:
        """Return a run with these settings, not yet started, which is closed when the search ends."""
        run = self.new_run(as_overrides(settings))
        self.stack.callback(run.close)
        return run

    def find(self) -> SpeedAdvice:
        """Try each candidate, print what became of it, and return the advice.

        Raise an InputError or a RunError if the experiment fails with the user's own settings.
        """
        with self.stack:
            try:
                print_message("timing the experiment as it is")
                self.best.start()
                first_digest = self.best.warm_up.digest
                self.turns = [self.best.take_turn() for _ in range(3)]
                print_message(f"  {self.describe_step()}")
                self.try_all()
                if self.advice.gains:
                    self.confirm(first_digest)
            except RunFailed as failure:
                raise failure.error from None
        return self.advice

    def try_all(self) -> None:
        """Try each candidate. If one that was kept fails later, drop it and try no more."""
        try:
            self.try_workers()
            for settings in self.candidates():
                if self.try_settings(settings):
                    self.try_workers()  # A quicker step may have to wait for its batches.
        except RunFailed as failure:
            if not self.advice.gains:
                raise
            overrides = " ".join(as_overrides(self.advice.gains.pop().settings))
            print_message(f"dropping {overrides}, as its run {failure.reason}")

    @property
    def data_share(self) -> float:
        """The fraction of a step that the best run spends on its batches."""
        return statistics.median(turn.data_share for turn in self.turns)

    @property
    def run_seconds(self) -> float:
        """The time that the steps of the real run would take with the best settings so far."""
        steps = self.best.facts.steps
        return UNKNOWN_RUN_SECONDS if steps is None else steps * median_seconds(self.turns)

    def describe_step(self) -> str:
        """Return a line about the best run's step, and the length of the real run."""
        step = format_duration(median_seconds(self.turns))
        length = format_duration(self.run_seconds)
        if self.best.facts.steps is None:
            whole = f"the run has no known length, and is taken to last {length}"
        else:
            whole = f"the run's {self.best.facts.steps:,} steps take {length}"
        return f"a step takes {step}, {self.data_share:.0%} of it for data; {whole}"

    def candidates(self) -> Iterator[Settings]:
        """Yield the settings to try, other than workers, leaving out those that are on or cannot apply.

        Graphs come first, since a step that waits for the host gains nothing from quicker kernels.
        """
        facts = self.best.facts
        if facts.device == "cuda" and not facts.cuda_graph:
            yield {"train.cuda_graph": "true"}
        if facts.precision == "fp32":
            yield {"precision": facts.half_precision}
        if facts.has_convolutions and not facts.channels_last:
            yield {"channels_last": "true"}
        if facts.is_compiled:
            return
        if (seconds := self.run_seconds * (1 - self.data_share)) < MIN_SECONDS_TO_COMPILE:
            print_message(f"not trying train.compile, as the model works for only {format_duration(seconds)}")
            return
        yield {"train.compile.blocks" if facts.has_many_blocks else "train.compile": "true"}

    def try_workers(self) -> None:
        """While the steps wait for data, try more workers. If those do not help, try without workers."""
        while self.best.facts.workers and self.data_share >= MIN_DATA_SHARE:
            workers = self.best.facts.workers
            most = max(workers.values())
            # With this many workers, the batches would take less time than the rest of the step.
            enough = math.ceil(max(most, 1) / max(1 - self.data_share, 0.01))
            count = min(max(2 * most, min(enough, FIRST_WORKERS)), self.cores)
            settings = {path: count for path, present in workers.items() if present < count}
            if settings and self.try_settings(settings):
                continue
            # Cheap batches take longer to pass between processes than to load.
            if most and not workers.keys() & self.advice.settings.keys():
                self.try_settings({path: 0 for path, present in workers.items() if present})
            return

    def try_settings(self, settings: Settings) -> bool:
        """Compare the best run with one that has these settings too. Keep that one if it pays, and say so."""
        print_message(f"trying {' '.join(as_overrides(settings))}")
        candidate = self.open_run(self.advice.settings | settings)
        try:
            comparison = self.judge(candidate, settings)
        except Rejected as rejection:
            candidate.close()
            print_message(f"  it {rejection}")
            return False
        changes_bits = candidate.warm_up.digest != self.best.warm_up.digest
        self.advice.gains.append(Gain(settings, comparison.speedup, changes_bits))
        self.best.close()
        self.best, self.turns = candidate, comparison.candidate
        print_message(f"  it is {comparison.speedup:.2f}× as fast; {self.describe_step()}")
        return True

    def patience_for(self, settings: Settings) -> float:
        """Return the seconds after which a run that adds these settings to the best is taken to stall."""
        compiles = self.best.facts.is_compiled or any(path.startswith("train.compile") for path in settings)
        return 2 * self.best.start_seconds + (EXTRA_COMPILING_SECONDS if compiles else EXTRA_SECONDS)

    def judge(self, candidate: TimedRun, settings: Settings) -> Comparison:
        """Return the comparison in which a run that adds these settings beat the best, or raise Rejected."""
        candidate.patience = self.patience_for(settings)
        try:
            comparison = self.compare_in_memory(candidate)
        except RunFailed as failure:
            if failure.run is not candidate:
                raise
            raise Rejected(failure.reason) from None
        self.turns = comparison.baseline
        if are_finite(comparison.baseline) and not are_finite(comparison.candidate):
            raise Rejected("gives a loss or a gradient that is not finite")
        if not comparison.is_faster:
            raise Rejected(f"is not clearly faster ({comparison.speedup:.2f}×)")
        step_seconds = median_seconds(comparison.baseline)
        saved_seconds = self.run_seconds * (1 - 1 / comparison.speedup)
        start_seconds = candidate.warm_up.seconds - self.best.warm_up.seconds
        # The warm-up's steps were already faster, which hides that much of the cost of starting.
        start_seconds += len(candidate.warm_up.losses) * step_seconds * (1 - 1 / comparison.speedup)
        if start_seconds > saved_seconds + START_NOISE_SECONDS:
            raise Rejected(
                f"is {comparison.speedup:.2f}× as fast, but takes {format_duration(start_seconds)} longer to "
                f"start, and would save only {format_duration(saved_seconds)}"
            )
        return comparison

    def compare_in_memory(self, candidate: TimedRun) -> Comparison:
        """Compare a candidate with the best run. If memory runs out, repeat that with one run at a time."""
        try:
            return self.compare(candidate)
        except RunFailed as failure:
            if not (failure.lacks_memory and self.runs_fit_together):
                raise
        print_message("  two runs may not fit in memory, so each turn starts its run anew")
        self.runs_fit_together = False
        candidate.close()
        try:
            return self.compare(candidate)
        except RunFailed as failure:
            self.runs_fit_together = failure.run is candidate  # The candidate fails even on its own.
            raise

    def compare(self, candidate: TimedRun) -> Comparison:
        """Start a candidate, and let it and the best run take turns until it has clearly won or lost."""
        if not self.runs_fit_together:
            self.best.close()
        candidate.start()
        require_like_losses(self.best.warm_up, candidate.warm_up)
        turns: dict[TimedRun, list[Turn]] = {self.best: [], candidate: []}
        order = [candidate, self.best]
        wins = defeats = 0
        while defeats <= MAX_DEFEATS and wins < WINS + WINS_FOR_A_DEFEAT * defeats:
            for run, paused_run in (order, order[::-1]):
                if not self.runs_fit_together:
                    paused_run.close()
                turns[run].append(run.take_turn())
            order.reverse()  # A machine that slows down steadily then favours neither.
            before, after = turns[self.best][-1].step_seconds, turns[candidate][-1].step_seconds
            if before > MARGIN * after:
                wins += 1
            elif not wins and min(after, candidate.warm_up.step_seconds) > HOPELESS * before:
                return Comparison(turns[self.best], turns[candidate], is_faster=False)
            else:
                defeats += 1
        return Comparison(turns[self.best], turns[candidate], is_faster=defeats <= MAX_DEFEATS)

    def confirm(self, first_digest: str) -> None:
        """Time the chosen settings against the user's in new runs, and drop them unless they pay again."""
        print_message("timing the overrides together, anew")
        self.stack.close()
        self.best = self.open_run({})
        self.best.start()
        self.advice.is_repeatable = self.best.warm_up.digest == first_digest
        try:
            comparison = self.judge(self.open_run(self.advice.settings), self.advice.settings)
        except Rejected as rejection:
            print_message(f"  that {rejection}")
            self.advice = SpeedAdvice()
            return
        self.advice.speedup = comparison.speedup
        seconds = median_seconds(comparison.baseline)
        self.advice.step_seconds = seconds, seconds / comparison.speedup
