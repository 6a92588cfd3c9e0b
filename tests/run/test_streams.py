"""Standard streams that are closed, or that nobody reads."""

import os

import pytest

from tests.forked import run_script
from tests.support import RUN, add_parts, rows, write

NOISY = """
    class Noisy:
        def after_step(self, trainer):
            print("from Python")
            os.write(1, b"from a library")
            os.write(2, b"from a library")
"""
# What Python does at its start when a descriptor is closed.
CLOSE = "os.closerange(0, 3); sys.stdin = sys.stdout = sys.stderr = None"
BREAK = "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2); sys.stderr = open(2, 'w', 1)"
COMMAND = """
sys.argv[1:] = ['train', 'points.yaml', '--num-workers=1', {!r}]
from labrig.cli import main
main()
"""
SCRIPT = "import labrig; labrig.load('points.yaml', [{!r}]).train()"


@pytest.mark.parametrize(
    ("streams", "program", "hooks"),
    [(CLOSE, COMMAND, "[Noisy]"), (CLOSE, SCRIPT, "[Noisy]"), (BREAK, COMMAND, "[]")],
    ids=["command", "script", "broken pipe"],
)
def test_the_run_trains_and_no_message_lands_in_its_files(project, streams, program, hooks):
    add_parts(NOISY)
    script = write("start.py", f"import os, sys\n{streams}\n{program.format(f'hooks={hooks}')}")
    assert run_script([str(script)], dict(os.environ), 120).returncode == 0
    assert rows(RUN)[-1]["step"] == 60
    assert not [file for file in RUN.glob("*") if file.is_file() and b"a library" in file.read_bytes()]
