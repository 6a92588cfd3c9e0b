"""Marking the recognisers of earlier releases, which learnt brackets in right-to-left text unmirrored.

A print shows `(` as `)` in such text. Those recognisers give the character as it is spoken, and later ones as
it is printed. This does not import torch.
"""

import json
import unicodedata
from pathlib import Path
from typing import Any

from concern.imaging.direction import has_right_to_left

ALPHABET_KEY = "head.code_points"


def mark_unmirrored(weights: dict[str, Any]) -> None:
    """Negate the code points of each recogniser in a state dict, which marks it for `CTCRecognizer`.

    An alphabet without brackets, or without right-to-left letters, reads alike either way and is left alone.
    """
    for name in alphabet_names(weights):
        alphabet = "".join(map(chr, weights[name].abs().tolist()))
        if has_right_to_left(alphabet) and any(map(unicodedata.mirrored, alphabet)):
            weights[name] = -weights[name].abs()


def upgrade_exported_weights(weights: dict[str, Any], file: Path) -> None:
    """Mark the recogniser in `weights`, if labrig exported their `file` without `mirrors_brackets`."""
    if file.suffix.lower() != ".safetensors" or not alphabet_names(weights):
        return
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        facts = json.loads((opened.metadata() or {}).get("labrig_model", "{}"))
    if "alphabet" in facts and "mirrors_brackets" not in facts:
        mark_unmirrored(weights)


def alphabet_names(weights: dict[str, Any]) -> list[str]:
    """Return the keys of a state dict that hold a recogniser's alphabet. A wrapper adds a prefix to them."""
    return [name for name in weights if f".{name}".endswith(f".{ALPHABET_KEY}")]
