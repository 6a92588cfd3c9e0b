"""Recording how a run was launched or resumed: the command, the machine, the user and the git checkout."""

import getpass
import platform
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from concern import __version__
from concern.file_names import UniqueNames
from concern.files import write_bytes
from concern.masking import mask_source
from data.loading.worker_processes import usable_cores

LIBRARIES = ("numpy", "opencv-python-headless")
SECRET_FILES = (
    *(".env*", "*.env", ".netrc", ".pgpass", ".pypirc", ".git-credentials", "*.pem", "*.key", "id_rsa"),
    *("id_ed25519", "credentials", "credentials.*", "secrets.*", "secrets/**", "token", "token.txt"),
)
CODE_PATCH = re.compile(r'diff --git .*\.(py|ipynb)"?\n')


def run_git(folder: Path, *arguments: str) -> bytes | None:
    """Return the output of a git command in `folder`, or None if it fails, as it does outside a checkout."""
    try:
        process = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout


def describe_start(device: torch.device, source: Path) -> dict[str, Any]:
    """Return the command, library versions, git commit, machine and user, for run.json.

    They are recorded when a run is launched, and again at each resume. The git commit is that of the checkout
    which contains the folder `source`.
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
        "host": platform.node(),
        "user": user_name(),
        "versions": versions,
        "git_commit": commit.decode().strip() if commit else None,
        "hardware": hardware,
        "threads": torch.get_num_threads(),
    }


def user_name() -> str | None:
    """Return the user's login name, or None if there is none, as in some containers."""
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):
        return None


def save_uncommitted_changes(folder: Path, source: Path) -> None:
    """Write `git diff HEAD` of the checkout that contains `source` to `uncommitted.diff` in `folder`.

    If an earlier launch of the run saved a different diff, the new one gets a numbered name. Files that
    usually hold secrets, such as `.env`, are left out, and secrets in other files are masked.
    """
    excluded = [f":(top,exclude,glob,icase)**/{pattern}" for pattern in SECRET_FILES]
    if diff := run_git(source, "diff", "--no-ext-diff", "--no-textconv", "HEAD", "--", ":(top)", *excluded):
        diff = mask_diff(diff)
        next_name = UniqueNames()  # Each call with the same name gives it the next number.
        file = folder / next_name("uncommitted", ".diff")
        while file.exists() and file.read_bytes() != diff:
            file = folder / next_name("uncommitted", ".diff")
        write_bytes(file, diff)


def mask_diff(diff: bytes) -> bytes:
    """Return the output of `git diff` with its secrets masked, and every other byte as it is."""
    patches = re.split(r"(?m)^(?=diff --git )", diff.decode(errors="surrogateescape"))
    masked_patches = [mask_source(patch, only_quoted=bool(CODE_PATCH.match(patch))) for patch in patches]
    return "".join(masked_patches).encode(errors="surrogateescape")
