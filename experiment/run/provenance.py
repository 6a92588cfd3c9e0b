"""What a run was made with."""

import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from concern import __version__
from concern.config.modules import import_root
from concern.files import UniqueNames
from data.loading.workers import usable_cores

OWN_PACKAGES = ("labrig", "experiment", "structure", "data", "concern")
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
        "command": list(map(str, sys.argv)),
        "working_directory": str(Path.cwd()),
        "versions": versions,
        "git_commit": commit.decode().strip() if commit else None,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
    }


def save_code(folder: Path, files: list[Path], source: Path) -> None:
    """Copy the user's files and uncommitted changes. A file that changed since a former start is numbered."""
    folder.mkdir(exist_ok=True)
    contents = [(name, file.read_bytes()) for file, name in with_neighbours(files).items()]
    if diff := git(source, "diff", "--no-ext-diff", "--no-textconv", "HEAD"):
        contents.append((Path("uncommitted.diff"), diff))
    for name, content in contents:
        names, place = UniqueNames(), folder / name.parent
        place.mkdir(parents=True, exist_ok=True)
        copy = place / names(name.stem, name.suffix)
        while copy.exists() and copy.read_bytes() != content:
            copy = place / names(name.stem, name.suffix)  # each call gives the next number
        copy.write_bytes(content)


def edited_since(folder: Path, files: list[Path]) -> list[Path]:
    """Those of which `save_code` left no equal copy there."""
    copies = {copy.read_bytes() for copy in folder.rglob("*.py")}
    return [file for file in with_neighbours(files) if copies and file.read_bytes() not in copies]


def with_neighbours(files: list[Path]) -> dict[Path, Path]:
    """The files, and the modules imported from beside them, each with its path from there."""
    roots = dict.fromkeys(import_root(file)[0] for file in files)
    found = {file: file.relative_to(import_root(file)[0]) for file in files}
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(origin, str) or name.split(".")[0] in OWN_PACKAGES:
            continue
        for root in roots:
            if not origin.startswith(str(root)):  # spares making paths for thousands of modules
                continue
            stem = root.joinpath(*name.split("."))
            if origin in (f"{stem}.py", str(stem / "__init__.py")):
                found[Path(origin)] = Path(origin).relative_to(root)
    return {file: name for file, name in found.items() if file.is_file()}
