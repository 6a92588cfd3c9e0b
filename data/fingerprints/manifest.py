"""The manifest: all that a run keeps about its data, beyond the digests in run.json."""

import io
import json
from dataclasses import dataclass, field, fields, replace
from typing import Any
from zipfile import BadZipFile

import numpy as np

from data.fingerprints.fingerprint import Fingerprint
from data.fingerprints.keys import as_keys
from data.fingerprints.splits import SplitRecord
from data.splitting import Sides

FORMAT = 1


@dataclass
class Manifest:
    """The record of a run's data, with which later commands detect changes and reproduce its splits.

    Args:
        loaders: The fingerprint of each loader's dataset, by the loader's name.
        splits: For each SplitDataset, which samples were held out.
        classes: For each training loader that has classes, their names in the order of their numbers.
    """

    loaders: dict[str, Fingerprint] = field(default_factory=dict)
    splits: list[SplitRecord] = field(default_factory=list)
    classes: list[list[str]] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        """Serialise the manifest as an `.npz` file. Its array `index` is JSON that refers to the others."""
        arrays: dict[str, Any] = {}

        def store(array: np.ndarray | None) -> str | None:
            """Add an array to the `.npz` file's arrays, and return its name there. None is passed through."""
            if array is None:
                return None
            arrays[name := str(len(arrays))] = array
            return name

        def describe(fingerprint: Fingerprint) -> dict[str, Any]:
            """Return a fingerprint as JSON values, with its arrays stored separately and named there."""
            return {field.name: getattr(fingerprint, field.name) for field in fields(fingerprint)} | {
                "rows": store(fingerprint.rows),
                "inputs": store(fingerprint.inputs),
                "input_kinds": sorted(fingerprint.input_kinds),
                "files": [list(fingerprint.files), store(as_keys(fingerprint.files.values()))],
            }

        index = {
            "format": FORMAT,
            "loaders": {name: describe(fingerprint) for name, fingerprint in self.loaders.items()},
            "splits": [
                [split.settings, describe(replace(split.whole, files={})), *map(store, split.sides)]
                for split in self.splits
            ],
            "classes": self.classes,
        }
        file = io.BytesIO()
        np.savez(file, index=np.frombuffer(json.dumps(index).encode(), np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Manifest":
        """Parse the bytes that `to_bytes` returned. Raise ValueError if they are not a readable manifest."""
        try:
            with np.load(io.BytesIO(content)) as file:
                arrays = dict(file)
            index = json.loads(arrays["index"].tobytes())
        except (OSError, EOFError, KeyError, TypeError, BadZipFile) as error:
            raise ValueError(str(error)) from None
        if index["format"] != FORMAT:
            raise ValueError("a later release wrote it")

        def restore(values: dict[str, Any]) -> Fingerprint:
            """Rebuild a fingerprint from its JSON values, which name its arrays in the `.npz` file."""
            paths, keys = values["files"]
            values["rows"], values["inputs"] = arrays.get(values["rows"]), arrays.get(values["inputs"])
            values["input_kinds"] = frozenset(values["input_kinds"])
            values["files"] = dict(zip(paths, arrays[keys].tolist(), strict=True))
            return Fingerprint(**values)

        return cls(
            {name: restore(values) for name, values in index["loaders"].items()},
            [
                SplitRecord(settings, restore(whole), Sides(arrays[held_out], arrays[rest]))
                for settings, whole, held_out, rest in index["splits"]
            ],
            index["classes"],
        )
