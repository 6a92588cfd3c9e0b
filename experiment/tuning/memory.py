"""Recognising out-of-memory errors, and making a process on the CPU raise one instead of being killed."""

import errno
import re
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import torch

KERNEL_COUNTERS = Path("/proc/vmstat")
RECENT_SECONDS = 10  # An OOM kill is blamed for errors that follow it within one to two of these periods.
FULL_GPU_BYTES = 64 * 2**20  # With less than this free, cuDNN and cuBLAS may fail to get their workspaces.
CUDA_OUT_OF_MEMORY = 2  # This is CUDA's `cudaErrorMemoryAllocation`.


class MemoryMonitor:
    """A hook that determines whether an error in training was caused by running out of memory.

    torch reports several such failures as a plain RuntimeError. Words such as "out of memory" prove nothing,
    since a user's error may contain them too. So the monitor checks the count of Linux's OOM kills and the
    GPU's free memory, and compares the error with one that it provokes from torch's allocator.
    """

    def __init__(self) -> None:
        """Record how many processes Linux has killed for lack of memory so far, to notice new kills."""
        self.earlier_kills = self.latest_kills = count_oom_kills()
        self.counted_at = monotonic()

    def after_step(self, trainer: Any) -> None:
        """Recount Linux's OOM kills periodically, so that an old kill is not blamed for a later error."""
        if monotonic() - self.counted_at > RECENT_SECONDS:
            self.earlier_kills, self.latest_kills = self.latest_kills, count_oom_kills()
            self.counted_at = monotonic()

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Return whether this error, which training has just raised, came from a lack of memory."""
        if is_memory_error(error):
            return True
        if not isinstance(error, RuntimeError):
            return False
        # torch raises a RuntimeError in the main process when the kernel has killed a DataLoader worker.
        has_kernel_killed = count_oom_kills() > self.earlier_kills
        return has_kernel_killed or is_cpu_allocator_error(error) or is_gpu_full()


def is_memory_error(error: BaseException) -> bool:
    """Return whether an error's type or its error code says that an allocation failed."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, getattr(torch, "AcceleratorError", ())):  # Older versions of torch lack this class.
        return getattr(error, "error_code", None) == CUDA_OUT_OF_MEMORY
    opencv = sys.modules.get("cv2")
    return opencv is not None and isinstance(error, opencv.error) and error.code == opencv.Error.StsNoMem


def is_cpu_allocator_error(error: RuntimeError) -> bool:
    """Return whether an error is the one that torch raises when it cannot allocate a tensor on the CPU.

    That error has no distinct type or code. So this function provokes it by requesting an impossibly large
    tensor, and compares the two messages, ignoring numbers. A substring match is enough, since an error from
    a DataLoader worker is wrapped in a longer message.
    """
    try:
        torch.empty(2**62, dtype=torch.uint8, device="cpu")
    except RuntimeError as allocator_error:
        first_line = str(allocator_error).partition("\n")[0]
        return re.sub(r"\d+", "", first_line) in re.sub(r"\d+", "", str(error))
    return False


def is_gpu_full() -> bool:
    """Return whether this process uses a CUDA device that has almost no free memory left."""
    if not torch.cuda.is_initialized():
        return False
    try:
        free_bytes, _ = torch.cuda.mem_get_info()
    except RuntimeError:  # After some failures, such as a bad index in a kernel, every CUDA call fails.
        return False
    return free_bytes < FULL_GPU_BYTES


def count_oom_kills() -> int:
    """Return how many processes Linux has killed for lack of memory since it booted; elsewhere 0."""
    with suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", KERNEL_COUNTERS.read_text(), re.MULTILINE):
            return int(match[1])
    return 0


def limit_to_free_memory() -> None:
    """On Linux, make this process get an error if it allocates more than the memory that is free now.

    The batch-size finder needs this on a CPU. Without a limit, Linux overcommits memory, and later swaps or
    kills some process.
    """
    if sys.platform != "linux":
        return
    import resource

    # If a container's limit is reached first, the OOM killer should pick this process and no other.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    limit = read_proc_size("/proc/self/status", "VmData") + read_proc_size("/proc/meminfo", "MemAvailable")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))


def read_proc_size(file: str, name: str) -> int:
    """Return, in bytes, the size that a file in /proc lists on a line such as `MemAvailable: 1024 kB`."""
    (kilobytes,) = re.findall(rf"^{name}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return int(kilobytes) * 1024
