"""Markers for `Annotated` that give the config check extra information about a constructor parameter."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Role:
    """A marker for a parameter that takes a certain kind of component, such as an optimizer.

    Args:
        name: The kind of component, as messages and `labrig list` show it.
        default: The name of the class to use when the file names none.
        home: A module, such as `torch.optim`, whose classes may be named without the module prefix.
        listed: Whether the component may also be written as `[Name, args…]` or `{cls: Name, …}`, as in the
            files of DB (the DBNet authors' project).
    """

    name: str
    default: str | None = None
    home: str | None = None
    listed: bool = False


@dataclass(frozen=True)
class SuppliedArguments:
    """A marker for a component that cannot be built until labrig supplies some of its arguments.

    For example, the file gives an optimizer's `lr`, but its `params` exist only once the model is built. The
    parameter is annotated as `Callable[..., T]`, and receives a `functools.partial` with the file's
    arguments.

    Args:
        names: The arguments that labrig passes, which the file must not give.
        annotation_overrides: `(argument, annotation)` pairs that replace the class's annotations. `tuple[X,
            ...]` means a tuple as long as the argument's default.
        unless_given: The arguments that labrig passes only if the file leaves them out.
        extra: `(key, annotation)` pairs for optional keys that labrig itself reads, such as a scheduler's
            `interval`. If the class has a parameter of that name, the parameter wins.
        nests: Whether this marker, without `extra`, also applies to a T nested in the arguments, such as the
            schedulers inside a SequentialLR.
        if_missing: Whether labrig supplies `names` only if they are missing. If the file gives all the
            required ones, the component is built normally.
    """

    names: tuple[str, ...]
    annotation_overrides: tuple[tuple[str, object], ...] = ()
    unless_given: tuple[str, ...] = ()
    extra: tuple[tuple[str, object], ...] = ()
    nests: bool = False
    if_missing: bool = False


@dataclass(frozen=True)
class Objection:
    """A mistake in a component's arguments, which the component's static `objections(arguments)` yields.

    The config check calls that method, so the mistake is reported before anything is built.

    Args:
        key: What the message points to: an argument's name, the Call of a nested component, or None for the
            component as a whole.
    """

    key: object
    problem: str
    fix: str
    is_warning: bool = False


@dataclass(frozen=True)
class NoEffect:
    """A marker for an ignored parameter, kept so that the files of DB (the DBNet authors' project) load.

    Setting the parameter gives a warning that includes `reason`.
    """

    reason: str


def find_marker(kind: type[T], metadata: Iterable[object]) -> T | None:
    """Return the first instance of `kind` among the metadata of an `Annotated`, or None if there is none."""
    return next((marker for marker in metadata if isinstance(marker, kind)), None)
