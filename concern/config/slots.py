"""Markers for `Annotated` that tell the checker more about a constructor's argument than its type does."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Role:
    """A marker for an argument that takes a component of the role `name`.

    Args:
        default: The class that is meant when the file names none.
        home: A module, such as `torch.optim`, whose classes may be named without it.
        listed: Whether DB's `[Name, args…]` and `{cls: Name, …}` are accepted too.
    """

    name: str
    default: str | None = None
    home: str | None = None
    listed: bool = False


@dataclass(frozen=True)
class Supplied:
    """A marker for a `Callable[..., T]`: the file describes a T, but labrig passes some arguments later.

    Args:
        names: The arguments that labrig passes, which the file may not give.
        stricter: Annotations to use in place of the class's own, by argument. `tuple[X, ...]` takes the
            length of the default.
        unless_given: The arguments that labrig passes if the file leaves them out.
        extra: Optional keys for labrig itself, with their annotations. A class's own argument of that name
            wins.
        nests: Whether a T among the arguments is described in the same way, without `extra`.
        if_missing: Whether the file may give `names` too, and then describes an ordinary component.
    """

    names: tuple[str, ...]
    stricter: tuple[tuple[str, object], ...] = ()
    unless_given: tuple[str, ...] = ()
    extra: tuple[tuple[str, object], ...] = ()
    nests: bool = False
    if_missing: bool = False


@dataclass(frozen=True)
class Objection:
    """A mistake that a class's static `objections(arguments)` yields when arguments do not fit together.

    Args:
        key: Where it is shown: an argument's name, a component among the arguments, or None for the whole.
    """

    key: object
    problem: str
    fix: str
    is_warning: bool = False


@dataclass(frozen=True)
class NoEffect:
    """A marker for an argument that is accepted only for DB's files. Setting it warns with `reason`."""

    reason: str


def find_marker(kind: type[T], metadata: Iterable[object]) -> T | None:
    """Return the first instance of `kind` among the metadata of an `Annotated`, or None if there is none."""
    return next((marker for marker in metadata if isinstance(marker, kind)), None)
