"""labrig as users install it, away from this checkout."""

import shutil
import sys
import sysconfig
from pathlib import Path

from tests.support import ROOT, command, write


def test_the_wheel_works_in_a_folder_with_its_own_data_and_experiment(tmp_path, monkeypatch):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "workspace", "results", "datasets"),
    )
    command(
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        source,
        program=[sys.executable],
    )
    shutil.rmtree(source)

    environment = tmp_path / "environment"
    command("-m", "venv", "--without-pip", environment, program=[sys.executable])
    python, installed = environment / "bin/python", [str(environment / "bin/labrig")]
    (wheel,) = tmp_path.glob("*.whl")
    command(
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-compile",
        wheel,
        program=[sys.executable],
    )
    # This lends it torch and the rest. Python does not follow the lender's own path files, which lead here.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("mine/data/__init__.py", "mine/experiment.py"):
        write(name, "raise SystemExit('the wrong module')")
    monkeypatch.chdir("mine")
    command("train", "quickstart", "--debug", program=installed)
    assert "<svg" in Path("workspace/quickstart_debug/version_0/report.html").read_text()
    command("new", "first", program=installed)
    command("train", "first/experiment.yaml", "--debug", program=installed)
    assert (
        str(packages / "experiments/gan.py")
        in command("check", "gan", "--print-config-only", program=installed).stdout
    )
