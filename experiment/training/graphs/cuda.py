"""The calls to CUDA that capturing a graph needs."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from concern.errors import InputError
from concern.memory import collector_paused
from experiment.training.graphs.source_lines import describe_capture_error

log = logging.getLogger("labrig")

# torch reports a GPU sync only through a warning with this text.
WAIT_WARNING = "called a synchronizing CUDA operation"


class CaptureError(Exception):
    """The work raised an error while it was being captured. None of its kernels ran."""


class MemoryPool:
    """The GPU memory that several graphs share. Replaying one may overwrite the outputs of the others."""

    def __init__(self) -> None:
        # torch's pool lasts only while one of its graphs does.
        self.latest_graph: torch.cuda.CUDAGraph | None = None


class Capturer:
    """Captures CUDA graphs on one device, and runs eager work in a way that allows a later capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # The default CUDA stream cannot be captured.

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Run the `with` block on the CUDA stream that captures use. Every eager pass must do so.

        There are two reasons. Libraries initialize their state for a CUDA stream on first use, which must
        happen before the capture. And a capture fails if any work goes to another CUDA stream. Autograd
        accumulates a parameter's gradient on the CUDA stream of the oldest forward pass whose autograd graph
        is still alive, even if only uncollected garbage keeps it alive.
        """
        main_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main_stream.wait_stream(self.stream)

    @contextmanager
    def reporting_waits(self, on_wait: Callable[[str, int], None]) -> Iterator[None]:
        """Within the block, call `on_wait` at each GPU sync in this thread or in its backward pass.

        `on_wait` gets the file and the number of the line that waits. A step with a sync cannot be captured.
        Syncs are detected through the warnings of torch's sync debug mode.
        """
        show_other_warning = warnings.showwarning
        step_thread = threading.current_thread()

        @torch.compiler.disable
        def show_warning(message: Any, category: Any, filename: str, number: int, *details: Any) -> None:
            """Call `on_wait` for a sync warning that the step caused. Show other kinds of warning."""
            thread = threading.current_thread()
            if WAIT_WARNING not in str(message):
                show_other_warning(message, category, filename, number, *details)
            # Python gives the name "Dummy-N" to threads that it did not start, such as autograd's.
            elif thread is step_thread or thread.name.startswith("Dummy"):
                on_wait(filename, number)

        earlier_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", WAIT_WARNING)
            warnings.showwarning = show_warning  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(earlier_mode)

    def capture(self, work: Callable[[], Any], pool: MemoryPool) -> tuple[Callable[[], None], Any]:
        """Capture `work` into a graph. Return the function that replays it, and what `work` returned.

        No kernel runs during a capture, so the result's tensors get their values from each replay. The graph
        allocates its memory from `pool`. Raise CaptureError if `work` raises, and InputError if CUDA refuses
        one of its calls.
        """
        graph = torch.cuda.CUDAGraph()
        failure = None
        shared_memory = pool.latest_graph.pool() if pool.latest_graph else None
        # Other threads keep pinning batches and saving, which the default error mode would treat as errors.
        capturing = torch.cuda.graph(graph, shared_memory, self.stream, capture_error_mode="thread_local")
        try:
            with (
                warnings.catch_warnings(),
                collector_paused(),  # A collection might free an old graph, which CUDA forbids in a capture.
                torch.cuda.stream(self.stream),
                capturing,
            ):
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                try:
                    result = work()
                except Exception as error:
                    failure = error
        except RuntimeError as error:  # CUDA aborted the capture, and torch cannot recover from that.
            raise InputError(
                f"`cuda_graph`: {describe_capture_error(failure or error)}\n"
                "A CUDA graph cannot hold this. Change it, or set `train.cuda_graph: false`"
            ) from None
        pool.latest_graph = graph
        if failure:
            raise CaptureError(describe_capture_error(failure))
        return graph.replay, result


def capturer_for(device: torch.device) -> Capturer | None:
    """Return a Capturer for a CUDA device. Otherwise log that `cuda_graph` is ignored, and return None."""
    if device.type == "cuda":
        return Capturer(device)
    log.info(f"`cuda_graph` is ignored, as the device is {device.type}")
    return None
