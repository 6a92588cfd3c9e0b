"""Hashing the local files that a model or a tokenizer is built from, and copying tokenizers into the run."""

# Unlike pathlib, os.path accepts a string of any length.
# ruff: noqa: PTH100, PTH110, PTH112

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from concern.config.nodes import SecretText
from concern.config.plan import Call, calls_in
from concern.errors import InputError
from concern.files import atomically, display_path
from data.fingerprints.files import DataFiles, files_below
from experiment.provenance.record import MadeFrom

log = logging.getLogger("labrig")

COPIES_FOLDER = "tokenizers"
MAX_COPY_BYTES = 128 << 20
# A false match is harmless: it costs a needless copy, which only ever replaces the files it was copied from.
TOKENIZER_NAME = re.compile(r"tokeni[sz]er|(?<!pre)(?<!post)processor|feature_?extractor|vocab", re.I)
# A bare word such as `train` may be a folder's name by chance. It counts as a path only if the name of its
# argument matches this pattern.
PATH_NAME = re.compile(r"path|dir|folder|root|model|name|weights|checkpoint|pretrained|file|^$")
OUTPUT_NAME = re.compile(r"(^|_)(cache|out|output|save|log|logs|offload)(_|$)")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx", ".ot")


@dataclass
class Argument:
    """A string or a path among a component's arguments, which may name a local file or folder.

    Args:
        holder: The dict or list that contains the value. `holder[key]` is overwritten to load a run's copy.
        written: The value that the experiment gives.
        is_tokenizer: Whether the value names a tokenizer or a processor, or is an argument of one.
        skips_weights: Whether to ignore weight files in the folder, as for a tokenizer of transformers.
    """

    holder: Any
    key: str | int
    written: str | PurePath
    is_tokenizer: bool
    skips_weights: bool

    def files(self, path: Path) -> dict[str, str]:
        """Return the files to hash or copy at `path`, as `{name relative to path: full path}`.

        If `path` is a single file, its name is "". If it does not exist, the result is empty.
        """
        if not os.path.isdir(path):
            return {"": str(path)} if os.path.exists(path) else {}
        return {
            Path(file).relative_to(path).as_posix(): file
            for file in sorted(files_below(str(path)))
            if os.path.exists(file) and not (self.skips_weights and file.endswith(WEIGHT_SUFFIXES))
        }


class LocalFiles:
    """The files and folders that the arguments of an experiment's model, tokenizers and processors name.

    Args:
        plan: The experiment's tree of constructor calls.
        builder: The part of that tree which builds the model.
        projects: First the project's folder, against which relative paths are resolved, or None for the
            working directory. Then the earlier locations of that folder, if it was moved.
    """

    def __init__(self, plan: Call, builder: Any, projects: Sequence[Path | None]) -> None:
        """Find the arguments that may be paths. No file is read yet."""
        self.projects = projects
        self.arguments = list(find_arguments(plan, builder))

    def locate(self, value: str | PurePath) -> Path:
        """Return a path argument as an absolute path. A relative one starts in the project's folder."""
        return Path(os.path.abspath(Path(self.projects[0] or "", value)))

    def name_of(self, argument: Argument) -> str:
        """Return the path under which a run records an argument: relative to the project if inside it."""
        path = self.locate(argument.written)
        folders = [self.locate(""), *filter(None, self.projects)]
        relative_paths = (path.relative_to(folder) for folder in folders if path.is_relative_to(folder))
        return next(relative_paths, path).as_posix()

    def files_in_use(self, argument: Argument) -> dict[str, str]:
        """Return the files that a path argument currently points to, which may be a run's copies.

        The result is empty for the project's folder or one above it, since those hold too many unrelated
        files.
        """
        path = self.locate(argument.holder[argument.key])
        return {} if self.locate("").is_relative_to(path) else argument.files(path)

    def record(self) -> dict[str, Any]:
        """Return the hash of each local file or folder by its path, as keyword arguments for `MadeFrom`.

        Tokenizers that are small enough to copy into the run are under `tokenizers`, and the rest under
        `files`.
        """
        parts: dict[str, dict[str, str]] = {}
        for argument in self.arguments:
            if files := self.files_in_use(argument):
                is_copied = (
                    argument.is_tokenizer and sum(map(os.path.getsize, files.values())) < MAX_COPY_BYTES
                )
                part = parts.setdefault("tokenizers" if is_copied else "files", {})
                part.setdefault(self.name_of(argument), digest_of(files))
        return parts

    def save(self, run: Path, made_from: MadeFrom) -> None:
        """Copy the files of each tokenizer that the record `made_from` lists into the run folder.

        A tokenizer is skipped if the run already has an intact copy, or if its files have changed since they
        were recorded.
        """
        for argument, name, digest in self.recorded(made_from.tokenizers, are_tokenizers=True):
            copy, files = copy_path(run, name, digest), self.files_in_use(argument)
            if digest_of(argument.files(copy)) == digest or digest_of(files) != digest:
                continue
            for inner_name, file in files.items():
                (copy / inner_name).parent.mkdir(parents=True, exist_ok=True)
                with Path(file).open("rb") as source, atomically(copy / inner_name) as target:
                    shutil.copyfileobj(source, target)

    def recorded(
        self, digests: Mapping[str, str] | None, are_tokenizers: bool = False
    ) -> Iterator[tuple[Argument, str, str]]:
        """Yield `(argument, recorded path, recorded hash)` for each path argument that `digests` lists.

        `digests` has a run's hashes by path. With `are_tokenizers`, only tokenizers' arguments are yielded.
        """
        for argument in self.arguments if digests else ():
            digest = (digests or {}).get(name := self.name_of(argument))
            if digest and (argument.is_tokenizer or not are_tokenizers):
                yield argument, name, digest

    def change_of(self, argument: Argument, digest: str) -> str | None:
        """Return "has changed" or "has gone" if an argument's files do not hash to `digest`, else None."""
        files = argument.files(self.locate(argument.written))
        return None if digest_of(files) == digest else "has changed" if files else "has gone"

    def pin(self, run: Path | None, made_from: MadeFrom) -> None:
        """Point the path of each tokenizer that has changed since `run` was trained to that run's copy.

        `made_from` has the hashes that the run recorded. If `run` is None, the experiment's own paths are
        restored.
        """
        for argument in self.arguments:
            argument.holder[argument.key] = argument.written
        for argument, name, digest in self.recorded(made_from.tokenizers, are_tokenizers=True):
            if run and self.change_of(argument, digest):
                copy = copy_path(run, name, digest).absolute()
                if digest_of(argument.files(copy)) == digest:
                    argument.holder[argument.key] = str(copy) if isinstance(argument.written, str) else copy

    def report(self, run: Path, made_from: MadeFrom, needs_copies: bool) -> None:
        """Warn of each file or folder that has changed since the run, and say which version is used.

        With `needs_copies`, raise InputError for a changed tokenizer whose copy is lost.
        """
        advice = 'to take today\'s, add --code current, or `code="current"` in Python'
        since = f"since {display_path(run)} was trained"
        messages = []
        for argument, name, digest in self.recorded(made_from.tokenizers, are_tokenizers=True):
            if not (change := self.change_of(argument, digest)):
                continue
            if argument.holder[argument.key] != argument.written:
                messages.append(f"{name} {change} {since}; the run's copy is used; {advice}")
            elif needs_copies:
                raise InputError(f"{name} {change} {since}, and the run's copy is lost or edited; {advice}")
            else:
                messages.append(f"{name} {change} {since}, so results may differ from the run's")
        for argument, name, digest in self.recorded(made_from.files):
            is_copied = argument.is_tokenizer and name in (made_from.tokenizers or {})
            if not is_copied and (change := self.change_of(argument, digest)):
                messages.append(f"{name} {change} {since}, so results may differ from the run's")
        for message in dict.fromkeys(messages):
            log.warning(message)


def copy_path(run: Path, name: str, digest: str) -> Path:
    """Return the path of a run's copy of a tokenizer's file or folder, `tokenizers/<digest>/<base name>`.

    The base name of the original is kept, since the code that loads it may depend on that name.
    """
    return run / COPIES_FOLDER / digest / PurePath(name).name


def digest_of(files: Mapping[str, str]) -> str:
    """Return one hash of the names and the contents of some files, given as `{relative name: path}`."""
    reader = DataFiles()
    paths = {name: path for name, file in files.items() if (path := reader.find(file))}
    reader.read(paths.values())
    hashes = [(name, reader.keys[path]) for name, path in paths.items()]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:16]


def tokenizer_calls(plan: Any) -> list[Call]:
    """Return the constructor calls in the config that seem to make a tokenizer, a processor or a vocabulary.

    A call is recognised by the name of its class or function, or by the name of the argument that it is
    passed as.
    """
    calls = []
    for call in calls_in(plan):
        if TOKENIZER_NAME.search(getattr(call.component, "__name__", "") and call.name):
            calls.append(call)
        calls += [
            value
            for key, value in call.arguments.items()
            if isinstance(value, Call) and TOKENIZER_NAME.search(key)
        ]
    return calls


def find_arguments(plan: Call, builder: Any) -> Iterator[Argument]:
    """Yield the arguments of the model and the tokenizers that may be paths of input files.

    `plan` is the experiment's tree of constructor calls, and `builder` is the part that builds the model. The
    arguments of datasets are skipped, since their files are covered by the data's fingerprints.
    """
    calls = dict.fromkeys(calls_in(plan))
    tokenizers = set(tokenizer_calls(plan))
    model_calls = set(calls_in(builder)) - set(calls_in([call.arguments.get("dataset") for call in calls]))
    for call in calls:
        library = str(getattr(call.component, "__module__", "")).partition(".")[0]
        for holder, key, name in texts_in([call.arguments, call.positional], ""):
            value, names_tokenizer = holder[key], bool(TOKENIZER_NAME.search(name))
            is_tokenizer = names_tokenizer or call in tokenizers
            if OUTPUT_NAME.search(name) or not (is_tokenizer or call in model_calls):
                continue
            is_bare_word = isinstance(value, str) and not re.search(r"[./]", value)
            if not is_bare_word or names_tokenizer or PATH_NAME.search(name):
                yield Argument(holder, key, value, is_tokenizer, is_tokenizer and library == "transformers")


def texts_in(holder: Any, name: str) -> Iterator[tuple[Any, Any, str]]:
    """Yield `(container, key, argument's name)` for each string or path in nested dicts and lists.

    The value is `container[key]`. The argument's name is the nearest dict key above the value, or else
    `name`. Secrets and empty strings are skipped.
    """
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        inner_name = key if isinstance(key, str) else name
        if type(value) in (dict, list):
            yield from texts_in(value, inner_name)
        elif isinstance(value, str | PurePath) and value and not isinstance(value, SecretText):
            yield holder, key, inner_name
