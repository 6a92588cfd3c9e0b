"""Running out of memory: telling it from other errors, and making it an error on a CPU too."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import torch

# Most of these come as a plain RuntimeError.
SIGNS = (
    "out of memory",  # CUDA and MPS
    "can't allocate memory",  # torch on a CPU
    "cannot allocate memory",
    "_alloc_failed",  # cuDNN and cuBLAS
    "insufficient memory",  # OpenCV
    "of shared memory, but",  # labrig's workers
    "killed by signal: killed",  # a worker
)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in text for sign in SIGNS)


def limit_to_free_memory() -> None:
    """Linux grants more than it has, and then swaps or kills some process. This one should get an error."""
    if sys.platform != "linux":
        return
    import resource

    with suppress(OSError):  # if a container's limit is reached first, this is the process to kill
        Path("/proc/self/oom_score_adj").write_text("1000")
    limit = bytes_listed("/proc/self/status", "VmData") + bytes_listed("/proc/meminfo", "MemAvailable")
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def bytes_listed(file: str, name: str) -> int:
    (kilobytes,) = re.findall(rf"^{name}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return int(kilobytes) * 1024
