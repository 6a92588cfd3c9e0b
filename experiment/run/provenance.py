"""Recording what a run was made with: the command, the machine, the libraries and the user's code."""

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
from data.loading.worker_processes import usable_cores

LABRIG_PACKAGES = ("labrig", "experiment", "structure", "data", "concern")
LIBRARIES = ("numpy", "opencv-python-headless")


def run_git(folder: Path, *arguments: str) -> bytes | None:
    """Return the output of a git command in `folder`, or None if it fails, as it does outside a checkout."""
    try:
        process = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout


def describe_start(device: torch.device, source: Path) -> dict[str, Any]:
    """Return the command, library versions, git commit and hardware that run.json records at each start.

    The git commit is that of the checkout which contains the folder `source`.
    """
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
    commit = run_git(source, "rev-parse", "HEAD")
    return {
        "command": list(map(str, sys.argv)),
        "working_directory": str(Path.cwd()),
        "versions": versions,
        "git_commit": commit.decode().strip() if commit else None,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
    }


def save_code(folder: Path, files: list[Path], source: Path) -> None:
    """Copy the user's files, and the changes that git has not committed in `source`, into `folder`.

    A file that has changed since an earlier start of the run gets a numbered copy next to the earlier one.
    """
    folder.mkdir(exist_ok=True)
    contents = [(path, file.read_bytes()) for file, path in with_imported_neighbours(files).items()]
    if diff := run_git(source, "diff", "--no-ext-diff", "--no-textconv", "HEAD"):
        contents.append((Path("uncommitted.diff"), diff))
    for path, content in contents:
        parent = folder / path.parent
        parent.mkdir(parents=True, exist_ok=True)
        next_name = UniqueNames()  # Each call with the same name gives it the next number.
        copy = parent / next_name(path.stem, path.suffix)
        while copy.exists() and copy.read_bytes() != content:
            copy = parent / next_name(path.stem, path.suffix)
        copy.write_bytes(content)


def edited_since(folder: Path, files: list[Path]) -> list[Path]:
    """Return the user's Python files that were edited since `save_code` copied them into `folder`.

    Modules imported from the same folders as `files` are checked too. If `folder` has no copies to compare
    with, the list is empty.
    """
    copies = {copy.read_bytes() for copy in folder.rglob("*.py")}
    if not copies:
        return []
    return [file for file in with_imported_neighbours(files) if file.read_bytes() not in copies]


def with_imported_neighbours(files: list[Path]) -> dict[Path, Path]:
    """Return the user's Python files, and the modules that were imported from the same folders.

    Each file is mapped to its path relative to the folder from which it is imported.
    """
    roots = dict.fromkeys(import_root(file)[0] for file in files)
    relative_paths = {file: file.relative_to(import_root(file)[0]) for file in files}
    for name, module in list(sys.modules.items()):
        origin = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(origin, str) or name.split(".")[0] in LABRIG_PACKAGES:
            continue
        for root in roots:
            if not origin.startswith(str(root)):  # This avoids making paths for thousands of modules.
                continue
            stem = root.joinpath(*name.split("."))
            if origin in (f"{stem}.py", str(stem / "__init__.py")):
                relative_paths[Path(origin)] = Path(origin).relative_to(root)
    return {file: path for file, path in relative_paths.items() if file.is_file()}
