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
    """The data of a run.

    Args:
        loaders: The fingerprint of each loader's dataset, by the loader's name.
        splits: The members of each SplitDataset.
        classes: For each training loader that has classes, their names in the order of their numbers.
    """

    loaders: dict[str, Fingerprint] = field(default_factory=dict)
    splits: list[SplitRecord] = field(default_factory=list)
    classes: list[list[str]] = field(default_factory=list)

    def to_bytes(self) -> bytes:
        """Return the manifest as a NumPy `.npz` file, whose array `index` is JSON that names the others."""
        arrays: dict[str, Any] = {}

        def store(array: np.ndarray | None) -> str | None:
            """Add an array to the file, and return its name."""
            if array is None:
                return None
            arrays[name := str(len(arrays))] = array
            return name

        def describe(fingerprint: Fingerprint) -> dict[str, Any]:
            """Return a fingerprint as JSON values."""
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
        """Return the manifest that `to_bytes` stored. Raise ValueError if the content is something else."""
        try:
            with np.load(io.BytesIO(content)) as file:
                arrays = dict(file)
            index = json.loads(arrays["index"].tobytes())
        except (OSError, EOFError, KeyError, TypeError, BadZipFile) as error:
            raise ValueError(str(error)) from None
        if index["format"] != FORMAT:
            raise ValueError("a later release wrote it")

        def restore(values: dict[str, Any]) -> Fingerprint:
            """Return the fingerprint that these JSON values describe."""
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
