"""Putting a model's buffers back after an update that is skipped."""

from collections.abc import Container, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from concern.code_origin import is_user_class
from concern.errors import RunError
from experiment.checkpoints.frozen import checksum
from experiment.model.parameters import users_name

Place = tuple[nn.Module, str]  # It is a module, and the name of one of its buffers.

LARGE_BYTES = 1 << 20  # A buffer of this size is copied in each update only if the first update changes it.


class BufferSet:
    """Some of a model's buffers, arranged so that those of one dtype and device are copied in one operation.

    The arrangement serves every update for as long as the modules only write into these buffers.
    """

    def __init__(self, tensors: dict[Place, Tensor]) -> None:
        self.tensors = tensors
        self.shapes = {place: tensor.shape for place, tensor in tensors.items() if is_writable(tensor)}
        self.writable = [tensors[place] for place in self.shapes]
        groups: dict[tuple[Any, ...], dict[Place, Tensor]] = {}
        for place, tensor in zip(self.shapes, self.writable, strict=True):
            groups.setdefault((tensor.dtype, tensor.device), {})[place] = tensor.detach().reshape(-1)
        self.groups = list(groups.values())
        self.has_only_views = all(map(Tensor.is_contiguous, self.writable))  # Otherwise `reshape` copies.
        self.identity = self.identity_of(tensors)

    def identity_of(self, tensors: dict[Place, Tensor]) -> list[Any]:
        """Return a list that changes when one of the buffers is replaced, or gets other memory."""
        memory = *map(Tensor.data_ptr, self.writable), *map(attrgetter("shape"), self.writable)
        return [*tensors, *map(id, tensors.values()), *map(type, tensors.values()), *memory]

    def is_view_of(self, tensors: dict[Place, Tensor]) -> bool:
        """Return whether the flat tensors in `groups` are still views of exactly these buffers."""
        return self.has_only_views and self.identity_of(tensors) == self.identity

    def copy(self) -> list[Tensor]:
        """Return the buffers' values, as one flat tensor for each of `groups`."""
        return [torch.cat(list(group.values())) for group in self.groups]

    def write_if(self, condition: Tensor | bool, copies: list[Tensor]) -> None:
        """Write what `copy` returned into the buffers if `condition`, which is True or a tensor, holds."""
        for group, values in zip(self.groups, copies, strict=True):
            views = list(group.values())
            chosen = values.where(condition, torch.cat(views)) if isinstance(condition, Tensor) else values
            torch.split_with_sizes_copy(chosen, list(map(Tensor.numel, views)), out=views)

    def restore_each_if(self, condition: Tensor | bool, copies: list[Tensor]) -> None:
        """If `condition` is true, restore the buffers one by one, even those that have been replaced."""
        for group, values in zip(self.groups, copies, strict=True):
            for place, value in zip(
                group, values.split(list(map(Tensor.numel, group.values()))), strict=True
            ):
                restore_buffer_if(condition, place, self.tensors[place], value.view(self.shapes[place]))


class SavedBuffers(NamedTuple):
    """A model's buffers as they were before an update's forward passes."""

    statistics: list[Tensor]  # These are the values of the running statistics of torch's norm layers.
    others: BufferSet
    other_values: list[Tensor]


class BufferBackup:
    """A copy of the model's buffers from before an update, which is restored if the update is skipped.

    A forward pass that produces NaN corrupts running statistics, queues and codebooks, even if the optimizer
    then takes no step. The first update shows which modules and buffers later ones need not look at.

    Attributes:
        owners: The modules whose buffers are looked up in each update, since they may add or replace some.
        statistics: The buffers of torch's norm layers, which are only ever written into.
        large: The checksums of the large buffers, as they were built.
        constants: The checksums of those large buffers that are not copied, such as attention masks.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.owners = list(model.modules())
        self.statistics = self.others = BufferSet({})
        self.large = {
            place: checksum(tensor)
            for place, tensor in buffers_of(self.owners).items()
            if is_writable(tensor) and tensor.nbytes >= LARGE_BYTES
        }
        # Integers cannot become NaN, and there may be no room for even one copy of quantized weights.
        self.constants = {
            place: value for place, value in self.large.items() if not getattr(*place).is_floating_point()
        }
        self.is_first_update = True

    def current_buffers(self) -> dict[Place, Tensor]:
        """Return the buffers of `owners` as they are now, except the constants."""
        return buffers_of(self.owners, self.constants)

    def save(self) -> SavedBuffers | None:
        """Return a copy of the buffers that an update may change, or None if there can be none."""
        if not (self.owners or self.statistics.groups):
            return None
        current = self.current_buffers()
        if (current or self.others.tensors) and not self.others.is_view_of(current):
            self.others = BufferSet(current)
        return SavedBuffers(self.statistics.copy(), self.others, self.others.copy())

    def restore_if(self, condition: Tensor | bool, saved: SavedBuffers | None) -> None:
        """If `condition` is true, restore the buffers from `saved`, which `save` returned.

        The condition may be a boolean tensor. After the first update it is applied on the device, which
        avoids a GPU sync, unless a buffer has been added, removed or reshaped.
        """
        if saved is None:
            return
        if self.is_first_update:
            changed = {place for place, value in self.large.items() if checksum_at(place) != value}
            if condition:  # Choosing on the device would take two more copies of the large buffers.
                self.restore_others_if(True, saved)
            self.narrow(changed)
        elif condition is not False:
            self.statistics.write_if(condition, saved.statistics)
            self.restore_others_if(condition, saved)

    def restore_others_if(self, condition: Tensor | bool, saved: SavedBuffers) -> None:
        """If `condition` is true, restore the buffers of `owners`, and remove any that the update added."""
        current = self.current_buffers()
        if saved.others.is_view_of(current):
            saved.others.write_if(condition, saved.other_values)
            return
        for module, name in current.keys() - saved.others.tensors.keys():
            if condition and not is_sound_cache(module, name):
                setattr(module, name, None)
        with torch.no_grad():
            saved.others.restore_each_if(condition, saved.other_values)

    def narrow(self, changed: set[Place]) -> None:
        """Decide, after the first update, which buffers later updates copy and which modules they search.

        `changed` has the large buffers that the first update changed. Other large ones count as constants.
        """
        self.is_first_update = False
        self.constants = {place: value for place, value in self.large.items() if place not in changed}
        modules = list(self.model.modules())
        norms = set(filter(is_torch_norm, modules))
        self.statistics = BufferSet(buffers_of(module for module in modules if module in norms))
        self.owners = [
            module
            for module in modules
            if module not in norms and (buffers_of([module]) or is_user_class(type(module)))
        ]
        self.others = BufferSet(self.current_buffers())

    def require_finite_constants(self) -> None:
        """After a skipped update, raise RunError if NaN has got into a large buffer that had no copy."""
        for (module, name), built_checksum in self.constants.items():
            if (
                checksum_at((module, name)) in (built_checksum, None)
                or getattr(module, name).isfinite().all()
            ):
                continue
            path = next(path for path, candidate in self.model.named_modules() if candidate is module)
            full_name = users_name(self.model, f"{path}.{name}".lstrip("."))
            raise RunError(
                f"a skipped update has left NaN or infinity in the buffer `{full_name}`, which has no copy, "
                "since it is large and the first update did not change it. Resume from an earlier checkpoint"
            )


def buffers_of(modules: Iterable[nn.Module], left_out: Container[Place] = ()) -> dict[Place, Tensor]:
    """Return the buffers that the modules themselves hold, except those at the places in `left_out`."""
    return {
        (module, name): tensor
        for module in modules
        for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False)
        if (module, name) not in left_out
    }


def checksum_at(place: Place) -> list[int] | None:
    """Return the checksum of the buffer at `place`, or None if it has been removed."""
    tensor = getattr(*place, None)
    return None if tensor is None else checksum(tensor)


def is_torch_norm(module: nn.Module) -> bool:
    """Return whether this is one of torch's own norm layers, with running statistics that are initialised."""
    is_norm = type(module).__module__.startswith("torch.nn.") and hasattr(module, "track_running_stats")
    return is_norm and all(map(is_writable, module.buffers()))


def is_writable(tensor: Tensor) -> bool:
    """Return whether a buffer is a plain dense tensor with its own memory for each of its values."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return False
    return not tensor.is_inference() and (tensor.is_contiguous() or 0 not in tensor.stride())


def is_sound_cache(module: nn.Module, name: str) -> bool:
    """Return whether a buffer is left out of the state dict and holds no NaN, like a table of positions.

    Such a buffer is kept if it is new or has grown, since its module may have noted its size in an attribute.
    """
    tensor = getattr(module, name)
    return name not in module.state_dict() and not (is_writable(tensor) and tensor.isnan().any())


def restore_buffer_if(condition: Tensor | bool, place: Place, original: Tensor, value: Tensor) -> None:
    """If `condition` is true, give the buffer at `place`, which was `original`, its saved `value`."""
    module, name = place
    current = getattr(module, name, None)
    if current is None or (current.shape, current.dtype) != (value.shape, value.dtype):
        if condition and (current is None or not is_sound_cache(module, name)):
            setattr(module, name, value.clone())
        return
    chosen = value.clone() if condition is True else value.where(torch.as_tensor(condition), current)
    if current is original:
        current.copy_(chosen)
    else:
        setattr(module, name, chosen)
