"""The local files that a model or a tokenizer is built from: their digests, and a run's copies."""

# Unlike pathlib, os.path accepts a text of any length.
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
# A wrong match costs only a copy, which stands in for nothing but the same files.
TOKENIZER_NAME = re.compile(r"tokeni[sz]er|(?<!pre)(?<!post)processor|feature_?extractor|vocab", re.I)
# A bare word such as `train` may be a folder's name by chance, so its argument must be named like a path.
PATH_NAME = re.compile(r"path|dir|folder|root|model|name|weights|checkpoint|pretrained|file|^$")
OUTPUT_NAME = re.compile(r"(^|_)(cache|out|output|save|log|logs|offload)(_|$)")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf", ".onnx", ".ot")


@dataclass
class Argument:
    """A text or a path in a call's arguments, which may name a local file or folder.

    Args:
        holder: The dict or list in which it has the key `key`. It holds the path of a copy, if one is used.
        written: The value that the experiment gives.
        skips_weights: Whether a folder's weights do not count, as for a tokenizer of transformers.
    """

    holder: Any
    key: str | int
    written: str | PurePath
    is_tokenizer: bool
    skips_weights: bool

    def files(self, path: Path) -> dict[str, str]:
        """Return the files that count if the argument leads to `path`, by their names within it."""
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
        projects: The folder in which relative paths start, if it is not the working directory, and then the
            earlier places of that folder.
    """

    def __init__(self, plan: Call, builder: Any, projects: Sequence[Path | None]) -> None:
        self.projects = projects
        self.arguments = list(find_arguments(plan, builder))

    def locate(self, value: str | PurePath) -> Path:
        """Return the absolute path that an argument's value leads to."""
        return Path(os.path.abspath(Path(self.projects[0] or "", value)))

    def name_of(self, argument: Argument) -> str:
        """Return an argument's name in the record, which is its path, from the project's folder if inside."""
        path = self.locate(argument.written)
        folders = [self.locate(""), *filter(None, self.projects)]
        inside = (path.relative_to(folder) for folder in folders if path.is_relative_to(folder))
        return next(inside, path).as_posix()

    def files_in_use(self, argument: Argument) -> dict[str, str]:
        """Return the files that an argument now leads to. The project's own folder has too much else."""
        path = self.locate(argument.holder[argument.key])
        return {} if self.locate("").is_relative_to(path) else argument.files(path)

    def record(self) -> dict[str, Any]:
        """Return the parts `tokenizers`, which a run keeps copies of, and `files` of a `MadeFrom`."""
        parts: dict[str, dict[str, str]] = {}
        for argument in self.arguments:
            if files := self.files_in_use(argument):
                is_kept = argument.is_tokenizer and sum(map(os.path.getsize, files.values())) < MAX_COPY_BYTES
                part = parts.setdefault("tokenizers" if is_kept else "files", {})
                part.setdefault(self.name_of(argument), digest_of(files))
        return parts

    def save(self, run: Path, made_from: MadeFrom) -> None:
        """Copy into the run the tokenizers that `made_from` lists, unless they are there."""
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
        """Yield `(argument, name, digest)` for each argument that a part of a record has."""
        for argument in self.arguments if digests else ():
            digest = (digests or {}).get(name := self.name_of(argument))
            if digest and (argument.is_tokenizer or not are_tokenizers):
                yield argument, name, digest

    def change_of(self, argument: Argument, digest: str) -> str | None:
        """Return words for how today's files of an argument differ from the recorded ones, or None."""
        files = argument.files(self.locate(argument.written))
        return None if digest_of(files) == digest else "has changed" if files else "has gone"

    def pin(self, run: Path | None, made_from: MadeFrom) -> None:
        """Make the plan load the run's copy of each tokenizer that has changed. With no `run`, undo that."""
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
            is_kept = argument.is_tokenizer and name in (made_from.tokenizers or {})
            if not is_kept and (change := self.change_of(argument, digest)):
                messages.append(f"{name} {change} {since}, so results may differ from the run's")
        for message in dict.fromkeys(messages):
            log.warning(message)


def copy_path(run: Path, name: str, digest: str) -> Path:
    """Return where a run keeps a tokenizer's file or folder. Its last name stays, as loaders may read it."""
    return run / COPIES_FOLDER / digest / PurePath(name).name


def digest_of(files: Mapping[str, str]) -> str:
    """Return a hash of the names and the contents of the files that `Argument.files` gave."""
    reader = DataFiles()
    paths = {name: path for name, file in files.items() if (path := reader.find(file))}
    reader.read(paths.values())
    keys = [(name, reader.keys[path]) for name, path in paths.items()]
    return hashlib.sha256(repr(keys).encode()).hexdigest()[:16]


def tokenizer_calls(plan: Any) -> list[Call]:
    """Return the calls that make a tokenizer, a processor or a vocabulary, by their names or their use."""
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
    """Yield the arguments of the model and the tokenizers that may be paths. Datasets have fingerprints."""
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
    """Yield `(holder, key, argument's name)` for each text or path in nested dicts and lists."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        inner_name = key if isinstance(key, str) else name
        if type(value) in (dict, list):
            yield from texts_in(value, inner_name)
        elif isinstance(value, str | PurePath) and value and not isinstance(value, SecretText):
            yield holder, key, inner_name
