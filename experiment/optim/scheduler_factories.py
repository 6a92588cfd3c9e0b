"""Building a torch-style LR scheduler from its factory.

A factory is a `functools.partial` of the scheduler's class or function, with the arguments from the
experiment file. Calling it with `optimizer` gives the scheduler. Its arguments may hold further factories, as
those of a SequentialLR do.
"""

import inspect
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, SequentialLR

from experiment.optim.errors import OptimizerError

log = logging.getLogger("labrig")

Factory = partial[Any]
Interval = Literal["step", "epoch"]

# These arguments get the run's length if the file leaves them out. The first three count steps.
STEP_COUNT_ARGUMENTS = ("num_training_steps", "total_steps", "max_steps")
RUN_LENGTH_ARGUMENTS = (*STEP_COUNT_ARGUMENTS, "T_max", "total_iters")
# These give a scheduler's length in another way, which the run's length must not override.
OTHER_LENGTH_ARGUMENTS = ("epochs", "steps_per_epoch", "num_stable_steps")


def create_scheduler(factory: Factory, optimizer: Optimizer) -> Any:
    """Call a scheduler's factory (a partial) with `optimizer`, and return the scheduler.

    Schedulers nested in its arguments, like those of a SequentialLR, are built first.
    """
    keywords = dict(factory.keywords)
    for key, value in factory.keywords.items():
        if is_factory(value):
            keywords[key] = create_scheduler(value, optimizer)
        elif is_factory_list(value):
            keywords[key] = [create_scheduler(inner_factory, optimizer) for inner_factory in value]
    return factory.func(*factory.args, optimizer=optimizer, **keywords)


def with_length(factory: Factory, length: int | None) -> Factory:
    """Return a scheduler's factory with any missing length argument, such as `T_max`, set to `length`.

    Nested schedulers are filled in too. `length` is the number of steps or epochs for which the scheduler
    will run, or None if that is unknown. Raise OptimizerError if it is unknown and the scheduler requires it.
    """
    keywords = dict(factory.keywords)
    for key, value in factory.keywords.items():
        if is_factory(value):
            keywords[key] = with_length(value, length)
        elif is_factory_list(value):
            lengths = phase_lengths(factory, length)
            keywords[key] = [
                with_length(inner_factory, lengths.get(index, length))
                for index, inner_factory in enumerate(value)
            ]
    has_other_length = any(keywords.get(key) is not None for key in OTHER_LENGTH_ARGUMENTS)
    for key, parameter in signature_of(factory).items():
        if key not in RUN_LENGTH_ARGUMENTS or keywords.get(key) is not None:
            continue
        is_required = parameter.default is parameter.empty
        if is_required and not length:
            raise OptimizerError(f"the run's length is unknown; give {factory.func.__name__} its `{key}`")
        if length and (is_required or (parameter.default is None and not has_other_length)):
            keywords[key] = length
            log.info(f"{factory.func.__name__} takes its `{key}` of {length} from the run's length")
    return partial(factory.func, *factory.args, **keywords)


def phase_lengths(factory: Factory, length: int | None) -> dict[int, int | None]:
    """Return how long each scheduler of a SequentialLR runs, by its index: from one milestone to the next.

    The last scheduler runs until the run's `length`, and gets None if that is unknown. If the factory does
    not make a SequentialLR, the result is empty.
    """
    if not makes_instance_of(factory, SequentialLR):
        return {}
    bounds: list[Any] = [0, *factory.keywords.get("milestones", ()), length]
    return {
        index: max(end - start, 1) if end else None for index, (start, end) in enumerate(pairwise(bounds))
    }


def with_mode(factory: Factory, mode: str) -> Factory:
    """Return a plateau scheduler's factory with `mode` set, if it takes a mode and has none yet.

    Torch's default is `min`, which would be wrong for an accuracy.
    """
    parameters = signature_of(factory)
    if "scheduler_specific_kwargs" in parameters:  # transformers.get_scheduler takes the mode in there.
        inner_keywords = {"mode": mode} | (factory.keywords.get("scheduler_specific_kwargs") or {})
        return partial(factory, scheduler_specific_kwargs=inner_keywords)
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "mode" in parameters or takes_any_keyword:
        return partial(factory, mode=factory.keywords.get("mode", mode))
    return factory


def lacks_mode(factory: Factory) -> bool:
    """Return whether a plateau scheduler's factory takes a `mode`, and the experiment file gives it none."""
    return with_mode(factory, "min").keywords != with_mode(factory, "max").keywords


def default_interval(factory: Factory) -> Interval:
    """Return how often to step a scheduler whose `interval` is not set: "step" or "epoch".

    It is "step" for OneCycleLR, CyclicLR, transformers' schedulers, and any scheduler with an argument such
    as `total_steps`. This default is documented, and a caller that uses it must log it.
    """
    for inner_factory in factories_in(factory):
        if (
            makes_instance_of(inner_factory, OneCycleLR, CyclicLR)
            or inner_factory.func.__module__.startswith("transformers.")
            or signature_of(inner_factory).keys() & STEP_COUNT_ARGUMENTS
        ):
            return "step"
    return "epoch"


def factories_in(value: Any) -> Iterator[Factory]:
    """Yield every scheduler factory (a partial) in `value`, including those nested in arguments or lists."""
    if is_factory(value):
        yield value
        value = list(value.keywords.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from factories_in(item)


def is_factory(value: Any) -> bool:
    """Return whether the value is a partial that makes a scheduler once it gets `optimizer`.

    Not every partial does: the function of a LambdaLR may be one too.
    """
    if not isinstance(value, partial):
        return False
    return hasattr(value.func, "get_last_lr") or "optimizer" in signature_of(value)


def is_factory_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(is_factory, value))


def makes_instance_of(factory: Factory, *classes: type) -> bool:
    """Return whether the factory is a partial of one of these classes or of a subclass, not of a function."""
    return inspect.isclass(factory.func) and issubclass(factory.func, classes)


def signature_of(factory: Factory) -> Mapping[str, inspect.Parameter]:
    """Return the parameters that the factory's class or function declares, by name."""
    return inspect.signature(factory.func).parameters
