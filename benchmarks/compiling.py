"""Time a short run of a 30-layer Llama with LoRA that is compiled whole, over one compiled block by block.

Each run starts with an empty cache. The arguments are overrides. On a CPU, the model is narrow.
"""

import os
import sys
import tempfile
from functools import partial

from benchmarks.gpu_loops import HAS_GPU
from benchmarks.harness import LABRIG, ROOT, report, scratch_project, seconds
from benchmarks.lora import EXPERIMENT, TINY

NARROW = [*TINY, "llama.num_hidden_layers=30", "precision=fp32"]


def seconds_of_run(overrides: list[str], blocks: bool) -> float:
    """Return the seconds that the command takes to train three steps, nearly all of which is compiling."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, PYTHONPATH=str(ROOT))
        return seconds(LABRIG, "train", EXPERIMENT, f"train.compile={{blocks: {blocks}}}", *overrides)


if __name__ == "__main__":
    run = partial(seconds_of_run, ([] if HAS_GPU else NARROW) + sys.argv[1:])
    with scratch_project():
        report("compiled whole, over block by block", [(run(blocks=False), run(blocks=True))])
