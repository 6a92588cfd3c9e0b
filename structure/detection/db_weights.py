"""The names in DB's checkpoints, and ours for the same tensors."""

import re
from typing import Any

PREFIX = re.compile(r"^model\.(module\.)?")
UNUSED = re.compile(r"backbone\.(fc|smooth|classifier|features\.1[7-9])\.")
RENAMED = [
    (r"^decoder\.in([2-5])\.", lambda match: f"decoder.laterals.{int(match[1]) - 2}."),
    (r"^decoder\.out([2-5])\.(0\.)?", lambda match: f"decoder.outputs.{int(match[1]) - 2}."),
    (r"^decoder\.concat_attention\.(enhanced_attention\.)?", lambda match: "decoder.fusion."),
]


def from_db(weights: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`weights` under our names, if they are under DB's."""
    if not all(map(PREFIX.match, weights)):
        return weights
    # Older versions of torch did not save these counters.
    ours = {name: value for name, value in own.items() if name.endswith("num_batches_tracked")}
    for name, value in weights.items():
        name = PREFIX.sub("", name)
        if not UNUSED.match(name):
            for pattern, replacement in RENAMED:
                name = re.sub(pattern, replacement, name)
            ours[name] = value
    return ours
