"""Train many generated models and settings, stop and resume each, and compare it with a plain PyTorch loop.

python -m benchmarks.combinations [COUNT [FIRST_SEED]]
"""

import shutil
import sys
import warnings

import torch

from benchmarks.harness import scratch_project
from tests.model.plain_loop import Mix, check


def main(count: int = 2000, first_seed: int = 0) -> None:
    """Check `count` combinations, each made from one seed. Print those that fail, and then exit with 1."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    failures = 0
    for seed in range(first_seed, first_seed + count):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(f"{Mix.draw(seed)}\n  {type(error).__name__}: {str(error)[-600:]}", flush=True)
        shutil.rmtree("workspace", ignore_errors=True)
    print(f"{count - failures} of {count} combinations have the bits of the plain loop")
    sys.exit(failures > 0)


if __name__ == "__main__":
    with scratch_project():
        main(*map(int, sys.argv[1:]))
