import multiprocessing
import os
import shutil
import subprocess
import sys

import pytest

from concern.errors import InputError
from experiment.run.folder import RunFolder
from experiment.run.lock import is_free

ENTER_AS_RELEASED = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"


def another_process_gets_in(folder):
    line = [sys.executable, "-c", ENTER_AS_RELEASED, folder / ".lock"]
    return subprocess.run(line, capture_output=True).returncode == 0


def test_the_lock_outlasts_a_copy_of_the_folder_and_keeps_out_its_own_process_too(tmp_path):
    run = RunFolder.create(tmp_path, None)
    copy = shutil.copytree(run.path, tmp_path / "copy")
    with pytest.raises(InputError, match="in use"):
        RunFolder(run.path)
    assert is_free(copy) and not is_free(run.path) and not another_process_gets_in(run.path)
    run.release()
    assert is_free(run.path) and another_process_gets_in(run.path)


def test_a_forked_worker_neither_frees_the_lock_nor_keeps_it(tmp_path):
    run, context = RunFolder(tmp_path), multiprocessing.get_context("fork")
    both_here = context.Barrier(2, timeout=60)
    worker = context.Process(target=lambda: (both_here.wait(), both_here.wait(), os._exit(0)))
    worker.start()
    both_here.wait()
    while_held = is_free(tmp_path)
    run.release()
    afterwards = is_free(tmp_path)
    both_here.wait()
    worker.join()
    assert (while_held, afterwards) == (False, True)
