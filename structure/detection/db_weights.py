"""Translating the names of the tensors in DB's checkpoints to labrig's names."""

import re
from typing import Any

DB_PREFIX = re.compile(r"^model\.(module\.)?")
# DB's backbones have these layers, but never run them.
UNUSED_LAYERS = re.compile(r"backbone\.(fc|smooth|classifier|features\.1[7-9])\.")
RENAMINGS = [
    (r"^decoder\.in([2-5])\.", lambda match: f"decoder.laterals.{int(match[1]) - 2}."),
    (r"^decoder\.out([2-5])\.(0\.)?", lambda match: f"decoder.outputs.{int(match[1]) - 2}."),
    (r"^decoder\.concat_attention\.(enhanced_attention\.)?", lambda match: "decoder.fusion."),
]


def translate_db_weights(weights: dict[str, Any], model_state: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of a checkpoint from DB (the DBNet authors' project) to those of labrig's model.

    `model_state` is the model's state dict. Layers that DB saves but never runs are dropped. If any key lacks
    DB's prefix `model.`, the checkpoint is not DB's, and is returned unchanged.
    """
    if not all(map(DB_PREFIX.match, weights)):
        return weights
    # Older versions of torch did not save these counters, so the model keeps those that it has.
    translated = {name: value for name, value in model_state.items() if name.endswith("num_batches_tracked")}
    for db_name, value in weights.items():
        name = DB_PREFIX.sub("", db_name)
        if name in model_state:  # A user's backbone or decoder may have a layer of any name.
            translated[name] = value
        elif not UNUSED_LAYERS.match(name):
            for pattern, replacement in RENAMINGS:
                name = re.sub(pattern, replacement, name)
            translated[name] = value
    return translated
