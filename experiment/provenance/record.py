"""The record `made_from`, which says what code, data, libraries and initial weights a run used.

run.json has one for each start of the run, that is, for its first launch and for each resume. A checkpoint
has the record of the start that saved it.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experiment.migrations.runs import infer_code_record
from experiment.provenance.code_secrets import has_digest, read_if_unchanged
from experiment.run.info import read_info

RECORD_KEY = "made_from"


def combine_digests(digests: Mapping[str, str]) -> str:
    """Return one SHA-256 that stands for several named digests, such as those of a project's files."""
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


@dataclass(frozen=True)
class Code:
    """The hashes of the user's Python files. A file's name is its import path, such as `nets/resnet.py`.

    Args:
        digest: A hash of `files`, which does not depend on the project's location.
        files: The `code_digest` of each file, by name.
        paths: The absolute path of each file, by name. A notebook's classes have none.
    """

    digest: str
    files: dict[str, str]
    paths: dict[str, str] = field(default_factory=dict)

    def has_file(self, name: str, digest: str) -> bool:
        """Return whether the file `name` has this `digest` too, which may be of another kind."""
        content = read_if_unchanged(Path(self.paths[name]), digest) if name in self.paths else None
        return content is not None and has_digest(content, self.files[name])


@dataclass(frozen=True, kw_only=True)
class MadeFrom:
    """The code, libraries, data and initial weights that one launch (or resume) of a run used.

    A field that is None was not recorded, and is skipped when two records are compared.

    Args:
        libraries: The version of each distribution that the experiment uses, by name.
        hub: The commit of each repository of the Hugging Face hub, by the name that `hub.py` gives it.
        tokenizers: The digest of each local file or folder of a tokenizer that the run keeps, by its path.
        files: The digest of each other local file or folder that the model is built from, by its path.
        data: A description of each loader's data with its `digest`, by a name such as `validation.dev`.
        parent: A description of the checkpoint whose weights the run started from.
    """

    code: Code | None = None
    libraries: dict[str, str] | None = None
    hub: dict[str, str] | None = None
    tokenizers: dict[str, str] | None = None
    files: dict[str, str] | None = None
    data: dict[str, dict[str, Any]] | None = None
    parent: dict[str, Any] | None = None

    @classmethod
    def read(cls, holder: Mapping[str, Any]) -> "MadeFrom":
        """Parse the `made_from` key of `holder`: a checkpoint, a run.json, or an entry of its `resumed` list.

        Fields that are damaged or unknown are skipped.
        """
        stored = holder.get(RECORD_KEY)
        parts = {}
        for name, value in stored.items() if isinstance(stored, dict) else ():
            with suppress(ValidationError, AttributeError):  # A later release may have more fields.
                parts[name] = getattr(validator().validate_python({name: value}), name)
        return cls(**parts)

    def as_entry(self) -> dict[str, Any]:
        """Return `{"made_from": …}` in plain values, to merge into a run.json or a checkpoint."""
        parts = {name: part for name, part in asdict(self).items() if part is not None}
        return {RECORD_KEY: parts | {"parent": self.parent}}

    def with_code_of(self, run: Path | None) -> "MadeFrom":
        """Return this record, filling in a missing `code` by hashing the files that the folder `run` saved.

        Runs of earlier releases saved their code, but did not record its hashes.
        """
        return self if self.code or run is None else replace(self, code=Code(**infer_code_record(run, [])))

    def edited_files(self, earlier: "MadeFrom") -> list[str]:
        """Return the names of the Python files that both records have, with different contents.

        A file that only one record has does not count. Either the file that imports it was edited too, or a
        setting names it, and settings are compared separately.
        """
        if not (earlier.code and self.code):
            return []
        digests = earlier.code.files
        names = changed_values(digests, self.code.files)
        return [name for name in names if not self.code.has_file(name, digests[name])]

    def changed_data(self, earlier: "MadeFrom") -> list[str]:
        """Return the names of the loaders whose data hash is in both records, and differs between them."""
        return list(changed_values(earlier.data_digests(), self.data_digests()))

    def data_digests(self) -> dict[str, str]:
        """Return the hash of each loader's data by the loader's name, skipping data that has no hash."""
        return {name: entry["digest"] for name, entry in (self.data or {}).items() if entry.get("digest")}

    def changes_since(self, earlier: "MadeFrom") -> list[str]:
        """Return a line such as `torch: 2.6 → 2.7` for each file, library or hub commit that has changed."""
        lines = [f"{name} was edited" for name in self.edited_files(earlier)]
        for name, (old, new) in changed_values(earlier.libraries, self.libraries).items():
            lines.append(f"{name}: {old} → {new}")
        for name, (old, new) in changed_values(earlier.hub_commits(), self.hub_commits()).items():
            lines.append(f"{name} on the hub: {old} → {new}")
        lines += [f"{name} has changed" for name in changed_values(earlier.local_files(), self.local_files())]
        return lines

    def local_files(self) -> dict[str, str]:
        """Return the digest of each local file or folder of the model and its tokenizers, by its path."""
        return (self.tokenizers or {}) | (self.files or {})

    def hub_commits(self) -> dict[str, str]:
        """Return the commit of each hub repository by its name, without any `@branch` or `@tag` suffix."""
        return {name.partition("@")[0]: commit for name, commit in (self.hub or {}).items()}


@cache
def validator() -> TypeAdapter[MadeFrom]:
    """Return the pydantic validator for MadeFrom. It is built lazily, since a new run reads no record."""
    return TypeAdapter(MadeFrom)


def changed_values(
    old: Mapping[str, str] | None, new: Mapping[str, str] | None
) -> dict[str, tuple[str, str]]:
    """Return `(old value, new value)` for each key that both mappings have, with different values."""
    if not (old and new):
        return {}
    return {key: (old[key], value) for key, value in new.items() if old.get(key, value) != value}


def records_of(run: Path) -> list[MadeFrom]:
    """Return a run's `made_from` records: that of its first launch, and then one for each resume."""
    info = read_info(run)
    return [MadeFrom.read(start) for start in (info, *info.get("resumed", []))]
