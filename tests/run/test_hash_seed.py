"""The order of a set of strings, from which users number their words and classes."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import LABRIG, write

TRAIN = str(Path(__file__).parents[2] / "train.py")


def order_of_a_set(*line, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"} | variables
    done = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=60)
    return [row for row in done.stdout.splitlines() if row.startswith("order")]


def test_every_way_to_start_a_command_gives_a_set_one_order(tmp_path):
    # This is loaded with Python itself and prints at the exit, so that the test need not wait for torch.
    code = "import atexit; atexit.register(lambda: print('order', *set(map(str, range(30)))))"
    folder = str(write(tmp_path / "sitecustomize.py", code).parent)
    starts = [[LABRIG, "eval"], [sys.executable, "-m", "labrig", "train"], [sys.executable, "-u", TRAIN]]
    fixed = order_of_a_set(sys.executable, "-c", "", PYTHONPATH=folder, PYTHONHASHSEED="0")
    assert len(fixed) == 1
    assert [order_of_a_set(*start, "--help", PYTHONPATH=folder) for start in starts] == [fixed] * 3
    assert order_of_a_set(*starts[0], "--help", PYTHONPATH=folder, PYTHONHASHSEED="1") != fixed


def test_a_program_that_runs_a_command_inside_itself_is_not_restarted(tmp_path):
    host = write(
        tmp_path / "host.py",
        f"""
        import runpy, sys
        print("order of the host", flush=True)
        sys.argv = [{TRAIN!r}, "--help"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        """,
    )
    assert order_of_a_set(sys.executable, str(host)) == ["order of the host"]
