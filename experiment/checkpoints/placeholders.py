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
        """Do nothing, in place of each method by which pickle fills an object."""

    __init__ = append = extend = add = ignore

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder()


class StorageReference(NamedTuple):
    """What a pickle of torch.save holds in place of a tensor's bytes: their type, and their file's name."""

    type_name: str
    key: str


class PlaceholderUnpickler(pickle.Unpickler):
    """An unpickler that makes a Placeholder for every object other than Python's plain values."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a subclass of Placeholder with this name, in place of the class or function itself."""
        if name == "getattr":  # This is how pickle names a class inside another, which must stay a class.
            return lambda *arguments: type("Nested", (Placeholder,), {})
        return type(name, (Placeholder,), {})

    def persistent_load(self, reference: Any) -> StorageReference:
        """Return where torch.save has put the bytes of a tensor, without reading them."""
        return StorageReference(reference[1].__name__, reference[2])
