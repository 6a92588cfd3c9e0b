"""Earlier layouts of a checkpoint's `stream`, which holds the state of the training data."""

from typing import Any


def upgrade_stream_state(state: Any, is_bare: bool) -> Any:
    """Convert a checkpoint's `stream`, the state of the training data, from layout 1 or 2 to layout 3.

    Args:
        is_bare: Whether `state` is as layout 1 stored it: the dataset's own `state_dict`, or None if the
            dataset had none. The release that wrote layout 1 never called an iterable dataset's `set_epoch`.
    """
    if is_bare:
        return {"labrig.stream": {"state": None if state is None else [state], "epoch_was_set": False}}
    if state is None:
        return None
    ((kind, stored),) = state.items()
    if kind == "labrig.stream":
        stored = dict(stored)
        stored["epoch_was_set"] = not stored.pop("is_bare")
    elif kind == "labrig.split_stream":
        places = [upgrade_process(*process) for process in stored["places"]]
        shares_opening_seed = is_assumed_endless = False
        stored = {"split": (*stored["split"], shares_opening_seed, is_assumed_endless), "places": places}
    elif kind == "labrig.loaders":
        stored = {
            name: loader | {"state": upgrade_stream_state(loader["state"], is_bare=False)}
            for name, loader in stored.items()
        }
    return {kind: stored}


def upgrade_process(parts: list[Any], next_worker: int, leftovers_used: int) -> tuple[Any, ...]:
    """Upgrade one rank's saved position in an iterable dataset that is split among ranks and workers.

    `parts` has an `(epoch, sample, state)` for each part of the dataset that the rank reads. Only the states
    are converted, and the other two arguments are returned unchanged.
    """
    upgraded = [(epoch, sample, upgrade_stream_state(state, is_bare=False)) for epoch, sample, state in parts]
    return upgraded, next_worker, leftovers_used
