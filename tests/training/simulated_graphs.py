"""A CUDA graph simulated on a CPU: operations are recorded with their tensors, and run again on those."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from experiment.training.graphs.cuda import CaptureError
from experiment.training.graphs.source_lines import describe_capture_error
from tests.training.waits import as_if_captured, reporting_waits


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals = [], {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        for tensor in tensors_in(arguments, keywords):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self.originals:
                self.originals[storage.data_ptr()] = storage, storage.clone()
        result = operation(*arguments, **keywords)
        if not operation.is_view and operation.namespace != "profiler":
            self.calls.append((operation, arguments, keywords, tensors_in(result)))
        return result

    def undo(self):
        for storage, original in self.originals.values():
            storage.copy_(original)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, keywords, outputs in self.calls:
            for output, new in zip(outputs, tensors_in(operation(*arguments, **keywords)), strict=True):
                output.data.copy_(new)


class SimulatedCapturer:
    on_stream = nullcontext
    reporting_waits = staticmethod(reporting_waits)

    def __init__(self, device):
        self.device = device

    def capture(self, work, pool):
        recording = Recording()
        try:
            with torch.random.fork_rng(), as_if_captured(), recording:
                return recording.replay, work()
        except Exception as error:
            raise CaptureError(describe_capture_error(error)) from None
        finally:
            recording.undo()
