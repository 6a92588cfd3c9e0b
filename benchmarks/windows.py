"""Time the batches of the recipe `language` through the whole feed, against loading sample by sample.

python -m benchmarks.windows [CHECKOUT]

With the folder of another checkout of labrig, such as a release, that checkout's feed is the baseline.
"""

import sys
from functools import partial
from pathlib import Path

from benchmarks.against import run_python
from benchmarks.harness import ROOT, in_rounds, on_one_core, report, scratch_project

ROUNDS = 7
# This prints the seconds of a batch in the quickest of several stretches. A subclass loads sample by sample.
TIME_A_BATCH = """
import os, sys, timeit
import labrig

class TimeBatches:
    def before_train(self, trainer):
        loader = trainer.settings.data_loader
        if sys.argv[1] == "samples":
            loader.dataset.__class__ = type("Subclass", (type(loader.dataset),), {})
        batches = loader.feed(0, training=True).first_epoch()
        print(min(timeit.repeat(lambda: next(batches), number=50, repeat=24)) / 50, flush=True)
        os._exit(0)

overrides = ["text.file=text.txt", f"name=run_{os.getpid()}"]
labrig.load(["language", {"hooks": [TimeBatches()]}], overrides).train()
"""


def seconds_of_batch(checkout: Path, way: str = "usual") -> float:
    """Return the seconds that a training batch of the recipe takes with the labrig of this checkout."""
    return float(run_python(checkout, "-c", TIME_A_BATCH, way))


if __name__ == "__main__":
    if sys.argv[1:]:
        baseline = partial(seconds_of_batch, Path(sys.argv[1]).absolute())
    else:
        baseline = partial(seconds_of_batch, ROOT, "samples")
    on_one_core()
    with scratch_project():
        Path("text.txt").write_text("To be, or not to be, that is the question.\n" * 26_000)
        times = in_rounds({"this": partial(seconds_of_batch, ROOT), "baseline": baseline}, ROUNDS)
    report("a batch of `language`", list(zip(times["this"], times["baseline"], strict=True)), "0.33")
