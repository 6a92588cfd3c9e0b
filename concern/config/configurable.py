"""The component base class of DB (the DBNet authors' project), so that classes written for DB work."""

import copy
from typing import Any, ClassVar


class State:
    """A field of a Configurable.

    Args:
        autoload: Whether `load_all` sets the field.
        default: The field's value when the file gives none.
    """

    def __init__(self, autoload: bool = True, default: Any = None) -> None:
        """Declare an argument of a Configurable. With `autoload`, `load_all` sets it from the file."""
        self.autoload = autoload
        self.default = default


class Configurable:
    """A DB-style component, which declares its arguments as `State` class attributes.

    Its constructor also receives `cmd`, a dict of the command-line flags.
    """

    states: ClassVar[dict[str, State]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """Collect the subclass's `State` attributes, with those that it inherits, in `states`."""
        super().__init_subclass__(**options)
        inherited_states = [base.states for base in reversed(cls.__bases__) if issubclass(base, Configurable)]
        declared_states = {name: value for name, value in vars(cls).items() if isinstance(value, State)}
        cls.states = {
            name: state for states in [*inherited_states, declared_states] for name, state in states.items()
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Set the `State` attributes from `kwargs` or their defaults. Positional arguments are ignored."""
        self.load_all(**kwargs)

    def load_all(self, **kwargs: Any) -> None:
        """Set each `State` attribute that has `autoload` to its value in `kwargs`, or else to its default."""
        for name, state in self.states.items():
            if state.autoload:
                self.load(name, **kwargs)

    def load(self, state_name: str, /, **kwargs: Any) -> None:
        """Set one `State` attribute to its value in `kwargs`, or else to a copy of its default."""
        value = kwargs[state_name] if state_name in kwargs else copy.copy(self.states[state_name].default)
        setattr(self, state_name, value)

    def dump(self) -> dict[str, Any]:
        """Return a dict of the class's name and its loaded states. A nested Configurable is dumped too."""
        values = {name: getattr(self, name) for name in self.states}
        loaded_values = {
            name: dump_value(value) for name, value in values.items() if not isinstance(value, State)
        }
        return {"class": f"{type(self).__module__}.{type(self).__name__}", **loaded_values}


def dump_value(value: Any) -> Any:
    """Return `value` with each Configurable inside it replaced by its `dump()`. Tuples become lists."""
    if isinstance(value, dict):
        return {key: dump_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump_value(item) for item in value]
    return value.dump() if isinstance(value, Configurable) else value
