"""What a run was made with."""

import platform
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from concern import __version__
from concern.files import UniqueNames
from data.workers import usable_cores

LIBRARIES = ("numpy", "opencv-python-headless")


def git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout


def describe_start(device: torch.device, source: Path) -> dict[str, Any]:
    versions = {"labrig": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for library in LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    hardware = {
        "system": f"{platform.system()} {platform.release()}",
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": usable_cores(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
    }
    commit = git(source, "rev-parse", "HEAD")
    return {
        "command": sys.argv,
        "working_directory": str(Path.cwd()),
        "versions": versions,
        "git_commit": commit.decode().strip() if commit else None,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
    }


def save_code(folder: Path, files: list[Path], source: Path) -> None:
    """Copy the user's files and uncommitted changes. A file that changed since a former start is numbered."""
    folder.mkdir(exist_ok=True)
    contents = [(file.stem, file.suffix, file.read_bytes()) for file in files]
    if diff := git(source, "diff", "--no-ext-diff", "--no-textconv", "HEAD"):
        contents.append(("uncommitted", ".diff", diff))
    for stem, suffix, content in contents:
        names = UniqueNames()
        while (copy := folder / names(stem, suffix)).exists() and copy.read_bytes() != content:
            pass
        copy.write_bytes(content)
    for package in (file.parent for file in files if file.name == "__init__.py"):
        for module in package.rglob("*.py"):
            if not module.is_relative_to(folder.parent.parent.parent):
                copy = folder / module.relative_to(package.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(module, copy)
