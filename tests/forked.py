"""Starting the `labrig` command in a process that has done its imports, to save seconds each time."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path

SERVER = multiprocessing.get_context("forkserver")
LIBRARIES = "torch torch._dynamo torch.distributed.fsdp torch.distributed.checkpoint "
LIBRARIES += "pydantic.main yaml anyconfig PIL.Image cv2 shapely tensorboardX "
LIBRARIES += "labrig.cli labrig.arguments labrig.api labrig.commands.train experiment.workflows.train"
SERVER.set_forkserver_preload(LIBRARIES.split())
FIRST_PATH = list(sys.path)  # before any test's project joins it


def start_script(words, environment, outputs):
    with chdir(Path(__file__).parent.parent):  # The server imports from its working directory first.
        forkserver.ensure_running()
    process = SERVER.Process(target=become, args=(words, environment, outputs, FIRST_PATH))
    process.start()
    return process


def run_script(words, environment, timeout):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = start_script(words, environment, outputs)
        process.join(timeout)
        process.kill()
        process.join()
        return subprocess.CompletedProcess(words, process.exitcode, *(one.read_text() for one in outputs))


def become(words, environment, outputs, path):
    for descriptor, file in enumerate(outputs, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    gc.freeze()  # a collection would copy all the pages that it shares with the server
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    sys.argv, sys.orig_argv, sys.path = words, [sys.executable, *words], path
    runpy.run_path(words[0], run_name="__main__")
