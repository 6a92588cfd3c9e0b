"""Earlier layouts of a checkpoint's `stream`, which holds the state of the training data."""

from typing import Any


def upgrade_stream_state(state: Any, is_bare: bool) -> Any:
    """Return the `stream` of a checkpoint without a layout number, in the first numbered layout.

    Args:
        is_bare: Whether the value is the dataset's own `state_dict`, or None for want of one. The release
            that stored it so never called a stream's `set_epoch`.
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
        stored = {"split": stored["split"], "places": places}
    elif kind == "labrig.loaders":
        stored = {
            name: loader | {"state": upgrade_stream_state(loader["state"], is_bare=False)}
            for name, loader in stored.items()
        }
    return {kind: stored}


def upgrade_process(parts: list[Any], next_worker: int, leftovers_used: int) -> tuple[Any, ...]:
    """Return one process's entry of a split stream, with the state of each of its parts upgraded."""
    upgraded = [(epoch, sample, upgrade_stream_state(state, is_bare=False)) for epoch, sample, state in parts]
    return upgraded, next_worker, leftovers_used
