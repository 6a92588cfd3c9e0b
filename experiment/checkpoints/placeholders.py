"""Reading a pickle without importing or calling anything that it names."""

import pickle
from typing import Any, NamedTuple


class Placeholder(dict[Any, Any]):
    """A stand-in for any object in a pickle.

    Its class has the name of the class or function that would have made the object. It keeps the `arguments`
    of that call, the `state` that would have been set, and the object's items if it was a kind of dict.
    """

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def ignore(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing. This replaces the methods that pickle calls to initialise or fill an object."""

    __init__ = append = extend = add = ignore

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder()


class StorageReference(NamedTuple):
    """A pickle's reference to a tensor's bytes: the storage class's name, and the file name under `data/`."""

    type_name: str
    key: str


class PlaceholderUnpickler(pickle.Unpickler):
    """An unpickler that makes a Placeholder for every object other than Python's plain values."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a subclass of Placeholder with this name, without importing the real class or function."""
        if name == "getattr":  # pickle refers to a nested class through getattr, so this returns a class.
            return lambda *arguments: type("Nested", (Placeholder,), {})
        return type(name, (Placeholder,), {})

    def persistent_load(self, reference: Any) -> StorageReference:
        """Return where torch.save has put the bytes of a tensor, without reading them.

        torch's `reference` is the tuple `("storage", storage class, key, device, size)`.
        """
        return StorageReference(reference[1].__name__, reference[2])
