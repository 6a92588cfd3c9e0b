"""Upgrading a checkpoint of any earlier layout to the current layout, as it is read.

| Layout | Written by | Recognised by |
|---|---|---|
| 1 | The first release | It has neither `layout` nor `modes` |
| 2 | The second release | It has `modes`, but no `layout` |
| 3 and up | Later releases | Its key `layout` |

The key `format` is another matter: it says whether a checkpoint is one file or sharded.

To change what a checkpoint holds, increase `LAYOUT` and add one function to `UPGRADES`. Each function changes
the checkpoint in place. It sees the values as the file has them, before `checkpoints/values.py` has rebuilt
any, and of a sharded checkpoint it sees only the index. It must not rely on the keys that only a resume
needs, such as `optimizers`, since people delete those to make a file smaller for predicting.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from concern.errors import InputError
from concern.files import display_path
from experiment.migrations.recognizers import mark_unmirrored
from experiment.migrations.streams import upgrade_stream_state

LAYOUT = 4


def upgrade_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Upgrade a checkpoint in place to the current layout. Raise InputError if a newer labrig wrote it."""
    stored_layout = layout_of(checkpoint)
    if stored_layout not in range(1, LAYOUT + 1):
        raise InputError(
            f"{display_path(path)} has layout {stored_layout}, from a newer labrig; "
            "this one reads layouts up to "
            f"{LAYOUT}, so upgrade to open it"
        )
    for layout in range(stored_layout, LAYOUT):
        UPGRADES[layout](checkpoint)
    checkpoint["layout"] = LAYOUT


def layout_of(checkpoint: dict[str, Any]) -> int:
    """Return the number of a checkpoint's layout. The first two have no number, and differ in their keys."""
    if "layout" in checkpoint:
        return checkpoint["layout"]
    return 2 if "modes" in checkpoint else 1


def upgrade_layout_1(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint in place from layout 1 to 2, by adding the keys that the first release lacked.

    Most get empty values, which mean that no weight was left out, and that no buffer or mode has changed.
    """
    checkpoint.setdefault("left_out", {})
    checkpoint["modes"] = {"requires_grad": {}, "training": {}}
    for process_state in (checkpoint, *checkpoint.get("other_processes", ())):
        process_state.setdefault("buffers", {})
    if "trained_model" in checkpoint:
        checkpoint.setdefault("average", {})
    checkpoint["stream_is_bare"] = True  # `upgrade_layout_2` reads and removes this flag.
    if progress := checkpoint.get("progress"):
        progress.setdefault("begun_epoch", progress["epoch"])
    for optimizer_state in checkpoint.get("optimizers", {}).values():
        if "added" not in optimizer_state:
            record_added_groups(optimizer_state, checkpoint["modes"]["requires_grad"])


def record_added_groups(optimizer_state: dict[str, Any], requires_grad: dict[str, bool]) -> None:
    """Upgrade a layout 1 optimizer state: list under `added` the parameter groups that a hook added.

    `configured` has each group's options before any schedule, and in layout 1 lacks the added groups. The
    user's hook had unfrozen their parameters, which layout 1 did not record, so each parameter's name is also
    set to True in the dict `requires_grad`.
    """
    built_count = len(optimizer_state["configured"])
    added_options = [
        {key: value for key, value in group.items() if key != "params"}
        for group in optimizer_state["state_dict"]["param_groups"][built_count:]
    ]
    optimizer_state["added"] = added_options
    optimizer_state["configured"] += added_options
    for names in optimizer_state["parameters"][built_count:]:
        requires_grad.update(dict.fromkeys(names, True))


def upgrade_layout_2(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint in place from layout 2 to 3.

    This converts the state of the training data. A sharded checkpoint gets a `metadata_checksum` of None,
    since layout 2 stored no checksum.
    """
    is_bare = checkpoint.pop("stream_is_bare", False)
    if "stream" in checkpoint:
        checkpoint["stream"] = upgrade_stream_state(checkpoint["stream"], is_bare)
    if "shards" in checkpoint:
        checkpoint["metadata_checksum"] = None


def upgrade_layout_3(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint in place from layout 3 to 4, from which on recognisers mirror brackets."""
    mark_unmirrored(checkpoint["model"])
    mark_unmirrored(checkpoint.get("trained_model", {}))
    mark_unmirrored(checkpoint.get("resumed_model", {}).get("model", {}))


# Each function takes a checkpoint from the layout of its key to the next.
UPGRADES: dict[int, Callable[[dict[str, Any]], None]] = {
    1: upgrade_layout_1,
    2: upgrade_layout_2,
    3: upgrade_layout_3,
}
