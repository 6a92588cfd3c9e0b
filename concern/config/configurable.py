"""DB's way to declare a component, for the classes that its users already have."""

import copy
from typing import Any, ClassVar


class State:
    """A field of a Configurable.

    Args:
        autoload: `load_all` sets it.
        default: Its value when the file gives none.
    """

    def __init__(self, autoload: bool = True, default: Any = None) -> None:
        self.autoload = autoload
        self.default = default


class Configurable:
    """A component whose arguments are its `State` attributes. It also receives `cmd`, a dict of the flags."""

    states: ClassVar[dict[str, State]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherited = [getattr(base, "states", {}) for base in reversed(cls.__bases__)]
        own = {name: value for name, value in vars(cls).items() if isinstance(value, State)}
        cls.states = {name: state for states in [*inherited, own] for name, state in states.items()}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.load_all(**kwargs)

    def load_all(self, **kwargs: Any) -> None:
        for name, state in self.states.items():
            if state.autoload:
                self.load(name, **kwargs)

    def load(self, state_name: str, /, **kwargs: Any) -> None:
        value = kwargs[state_name] if state_name in kwargs else copy.copy(self.states[state_name].default)
        setattr(self, state_name, value)

    def dump(self) -> dict[str, Any]:
        """The class's name and the values of its states, with those of any Configurable among them."""
        values = {name: getattr(self, name) for name in self.states}
        loaded = {name: dumped(value) for name, value in values.items() if not isinstance(value, State)}
        return {"class": f"{type(self).__module__}.{type(self).__name__}", **loaded}


def dumped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: dumped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dumped(item) for item in value]
    return value.dump() if isinstance(value, Configurable) else value
