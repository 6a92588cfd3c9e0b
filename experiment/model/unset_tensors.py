"""Finding the parameters and buffers that transformers' `from_pretrained` leaves without a value.

That method runs a constructor on the meta device, so the constructor's values are lost. Each tensor that the
files lack then gets uninitialised memory, which only the model's `_init_weights` fills.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from concern.code_origin import is_library_instance, is_user_class
from concern.errors import InputError

MARK = 0xA5  # Every byte of a tensor has this value until something is written to it.


class UnsetTensors(TorchFunctionMode):
    """A context that marks the memory which meta tensors get, to see later whether it was ever written."""

    def __init__(self) -> None:
        super().__init__()
        self.marked: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, and fill its result with MARK if it gives memory to a meta tensor."""
        result = function(*args, **kwargs or {})
        if function is torch.empty_like and args and args[0].is_meta and not result.is_meta:
            self.marked.append(result)
            bytes_of(result).fill_(MARK)
        return result

    def refuse_in(self, components: Iterable[Any]) -> None:
        """Raise InputError if a pretrained model of the user's own class has a tensor without a value."""
        unset = [data for data in map(bytes_of, self.marked) if len(data) and data[0] == MARK]
        addresses = {data.zero_().data_ptr() for data in unset if (data == MARK).all()}
        self.marked.clear()
        if not addresses:
            return
        modules = (module for part in components if isinstance(part, nn.Module) for module in part.modules())
        for model in modules:
            if not (is_pretrained_model(model) and is_user_class(type(model))):
                continue
            if names := [f"`{name}`" for name, value in own_tensors(model) if value.data_ptr() in addresses]:
                raise InputError(
                    f"`from_pretrained` left {', '.join(names)} of {type(model).__name__} without a value, "
                    "since it discards what a constructor sets; set such values in the method `_init_weights`"
                )


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a view of all the bytes of a tensor's storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def is_pretrained_model(module: nn.Module) -> bool:
    return is_library_instance(module, "transformers", "PreTrainedModel")


def own_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield a module's parameters and buffers by name, without those of the pretrained models inside it."""
    yield from module.named_parameters(prefix, recurse=False)
    yield from module.named_buffers(prefix, recurse=False)
    for name, child in module.named_children():
        if not is_pretrained_model(child):
            yield from own_tensors(child, f"{prefix}.{name}".lstrip("."))
