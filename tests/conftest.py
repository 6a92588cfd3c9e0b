import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from experiment.inference import new_process
from tests.support import FIXTURES, SHARED, train

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Tests run side by side. Those about threads ask for more themselves.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["PYTHONHASHSEED"] = "0"  # A forked command would otherwise restart, and import everything again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Take the folders that labrig added for a test off `sys.path`. Hundreds would slow every later run."""
    folder = item.funcargs.get("tmp_path")
    try:
        return (yield)
    finally:
        if folder:
            sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(folder)]


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Prepared chat data is kept out of the user's cache."""
    os.environ["LABRIG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, outside the checkout, with points.yaml and parts.py. It is the working directory."""
    folder = tmp_path / "project"
    shutil.copytree(FIXTURES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real data and reference results are not in ../shared")
    return SHARED


@pytest.fixture
def stopped_at(project, monkeypatch):
    def run(step, *overrides, file="points.yaml"):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", str(step))
            result = train("hooks=[Interrupt]", *overrides, file=file)
        assert (result.status, result.step) == ("stopped", step)
        return result

    return run


@pytest.fixture(scope="session")
def lasting_process():
    with new_process.new_process() as process:
        yield process


@pytest.fixture
def shared_process(lasting_process, monkeypatch):
    """Exports are opened in one process for all tests, since its imports take seconds. It has no labrig."""
    borrowed = SimpleNamespace(call=lasting_process.call, close=lambda: None)
    monkeypatch.setattr(new_process, "NewProcess", lambda *libraries: borrowed)
