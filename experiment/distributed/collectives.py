"""Noticing that a model communicates with the other processes, before it waits for them."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

COLLECTIVES_MODULE = "torch.distributed.distributed_c10d"
SHARDING_PACKAGES = ("torch.distributed.fsdp.", "experiment.distributed.")


class Communicates(BaseException):
    """The model has called a collective, whose name is the message.

    This is a BaseException, so that an `except Exception` in the model's code does not catch it.
    """


class WithoutCollectives(TorchFunctionMode):
    """A context in which a collective raises Communicates, unless it gathers a sharded model's weights."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, unless it is a collective that the model's own code has called."""
        if getattr(func, "__module__", None) == COLLECTIVES_MODULE:
            frame: Any = inspect.currentframe()
            caller = "torch."
            while caller.startswith("torch.") and not caller.startswith(SHARDING_PACKAGES):
                frame = frame.f_back
                caller = frame.f_globals.get("__name__", "")
            if not caller.startswith(SHARDING_PACKAGES):
                raise Communicates(func.__name__)
        return func(*args, **(kwargs or {}))
