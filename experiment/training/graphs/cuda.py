"""The calls to CUDA that capturing needs."""

import gc
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from concern.errors import InputError
from experiment.training.graphs.places import place_of_error

log = logging.getLogger("labrig")


class CaptureError(Exception):
    """The work raised an error while it was being captured. None of its kernels ran."""


class Pool:
    """Graphs in one pool share memory, so replaying one spoils the results of the others."""

    latest: torch.cuda.CUDAGraph | None = None  # torch's pool lasts only while one of its graphs does


class Capturer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)  # the default stream cannot be captured

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """For every eager pass, since a capture fails if it meets work for another stream.

        Libraries set up a stream when they first meet it. And autograd adds to a parameter's gradient on the
        stream of the oldest pass that something still refers to, be it only garbage.
        """
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            main.wait_stream(self.stream)

    @contextmanager
    def noting_waits(self, note: Callable[[], None]) -> Iterator[None]:
        """Inside, `note` is called whenever this thread, or its backward pass, waits for the GPU."""
        show_others, thread = warnings.showwarning, threading.current_thread()

        @torch.compiler.disable
        def show(message: Any, *details: Any) -> None:
            current = threading.current_thread()
            if "called a synchronizing CUDA operation" not in str(message):
                show_others(message, *details)
            elif current is thread or current.name.startswith("Dummy"):  # as Python names autograd's threads
                note()

        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", "called a synchronizing CUDA operation")
            warnings.showwarning = show  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def capture(self, work: Callable[[], Any], pool: Pool) -> tuple[Callable[[], None], Any]:
        """Returns the function that replays the work, and the result, whose tensors each replay fills."""
        graph, failure = torch.cuda.CUDAGraph(), None
        # Other threads go on pinning batches and saving, which the default mode would take for errors.
        shared = pool.latest.pool() if pool.latest else None
        capturing = torch.cuda.graph(graph, shared, self.stream, capture_error_mode="thread_local")
        try:
            with warnings.catch_warnings(), no_collection(), torch.cuda.stream(self.stream), capturing:
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                try:
                    result = work()
                except Exception as error:
                    failure = error
        except RuntimeError as error:  # CUDA itself gave up, and torch cannot go on after that
            raise InputError(
                f"`cuda_graph`: {place_of_error(failure or error)}\n"
                "A CUDA graph cannot hold this. Change it, or set `train.cuda_graph: false`"
            ) from None
        pool.latest = graph
        if failure:
            raise CaptureError(place_of_error(failure))
        return graph.replay, result


def capturer_for(device: torch.device) -> Capturer | None:
    if device.type == "cuda":
        return Capturer(device)
    log.info(f"`cuda_graph` is ignored, as the device is {device.type}")
    return None


@contextmanager
def no_collection() -> Iterator[None]:
    """The garbage collector may free an old graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
