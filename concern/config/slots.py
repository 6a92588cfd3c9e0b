"""Markers for `Annotated` that tell the checker more about a constructor's argument than its type does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    """The argument takes a component of this role."""

    name: str
    default: str | None = None  # the class meant when the file names none
    home: str | None = None  # a module whose classes may be named without it, such as torch.optim
    listed: bool = False  # also accept DB's `[Name, args…]` and `{cls: Name, …}`


@dataclass(frozen=True)
class Supplied:
    """On a `Callable[..., T]`: the file describes a T, except for `names`, which labrig passes later."""

    names: tuple[str, ...]
    # Annotations to use in place of the class's own. `tuple[X, ...]` takes the length of the default.
    stricter: tuple[tuple[str, object], ...] = ()
    unless_given: tuple[str, ...] = ()  # arguments that labrig passes if the file leaves them out
    # Optional keys for labrig itself, with their annotations. A class's own argument of that name wins.
    extra: tuple[tuple[str, object], ...] = ()
    nests: bool = False  # a T among the arguments is described in the same way, less `extra`
    if_missing: bool = False  # the file may give them too, and then describes an ordinary component


@dataclass(frozen=True)
class Objection:
    """What a class's static `objections(arguments)` yields when arguments do not fit together."""

    key: object  # an argument's name, a component among the arguments, or None for the whole
    problem: str
    fix: str
    is_warning: bool = False


@dataclass(frozen=True)
class NoEffect:
    """The argument is accepted for the sake of DB's files; setting it gets a warning with this reason."""

    reason: str
