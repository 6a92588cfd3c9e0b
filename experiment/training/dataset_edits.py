"""Saving what hooks set on the training data between epochs, since a resume does not call them again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from concern.attributes import PathAndValue, has_instance_dict, held_objects, walk_objects
from concern.errors import InputError
from data.dataset_interface import has_state
from data.loading.contents import MAX_OBJECTS, is_hugging_face_stream
from data.loading.loader import DataLoader
from experiment.checkpoints.values import to_storable


class DatasetEdits:
    """The attributes that `before_epoch` and `after_epoch` have set, in datasets, transforms or samplers.

    An object with a `state_dict` says itself what a checkpoint holds of it, and is left out.

    Args:
        loaders: The training loaders, by name.
        hooks_can_restore: Whether the hooks have `before_train`, which may set those attributes again.
    """

    def __init__(self, loaders: dict[str, DataLoader], hooks_can_restore: bool) -> None:
        self.roots = [
            (f"{name} {type(root).__name__}".strip(), root)
            for name, loader in loaders.items()
            for root in (loader.dataset, loader.collect_fn, loader.sampler, loader.batch_sampler)
        ]
        self.hooks_can_restore = hooks_can_restore
        self.edited: set[tuple[str, str]] = set()  # Each item is an object's path and an attribute's name.
        self.lost: set[tuple[str, str]] = set()  # These are the transforms that a resume could not restore.

    def objects(self) -> dict[str, Any]:
        """Return the objects whose attributes are followed, by path."""

        def children(path: str, parent: Any) -> Iterator[PathAndValue]:
            return iter(()) if is_saved_otherwise(parent) else held_objects(path, parent)

        return {
            path: value
            for path, value in walk_objects(self.roots, children, max_objects=MAX_OBJECTS)
            if has_instance_dict(value) and not is_saved_otherwise(value)
        }

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Note the attributes that the block sets."""
        before = [(path, value, dict(vars(value))) for path, value in self.objects().items()]
        yield
        for path, value, attributes in before:
            edited = {(path, name) for name, item in vars(value).items() if attributes.get(name) is not item}
            self.edited |= edited
            self.lost -= edited

    def require_none_lost(self) -> None:
        """Raise an InputError if a resumed run would go on without a transform that a hook had set."""
        if not self.hooks_can_restore:
            raise InputError(
                f"a hook had set `{'.'.join(min(self.lost))}` between two epochs, and a checkpoint cannot "
                "hold a function; give the hook a `before_train` that sets it for `trainer.epoch`, and "
                "resume again"
            )
        self.edited |= self.lost
        self.lost.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the edited attributes' values, and which of them are functions that cannot be stored."""
        objects, values, lost = self.objects(), {}, set(self.lost)
        for path, name in sorted(self.edited):
            if name in getattr(objects.get(path), "__dict__", {}):
                value = vars(objects[path])[name]
                try:
                    to_storable(value, name)
                    values[path, name] = value
                except InputError:
                    # Any other value, such as an open file, is a cache that loading fills again.
                    if any(callable(inner) for _, inner in walk_objects([(name, value)], max_depth=1)):
                        lost.add((path, name))
        return {"values": values, "lost": sorted(lost)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        objects = self.objects()
        self.edited, self.lost = set(state["values"]), set(state["lost"])
        for (path, name), value in state["values"].items():
            if path in objects:
                vars(objects[path])[name] = value


def is_saved_otherwise(value: Any) -> bool:
    """Return whether checkpoints already hold an object's state, through its `state_dict`.

    A module without parameters is a transform, whose `state_dict` is not saved.
    """
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return is_hugging_face_stream(value) or (hasattr(type(value), "state_dict") and has_state(value))
