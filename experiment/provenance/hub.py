"""The revisions of the Hugging Face hub's models, tokenizers and datasets: noting them, and pinning them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from concern.config.libraries import imported_member
from concern.config.plan import Call, calls_in

COMMIT = re.compile("[0-9a-f]{40}")
REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# For each library, these are the argument that names a repository in its loading functions, and its type.
REPOSITORY_ARGUMENTS = {
    "transformers": {"pretrained_model_name_or_path": "model", "pretrained_model_name": "model"},
    "diffusers": {"pretrained_model_name_or_path": "model"},
    "peft": {"pretrained_model_name_or_path": "model", "model_id": "model"},
    "datasets": {"path": "dataset"},
}


@dataclass(frozen=True)
class Repository:
    """A repository of the hub as an experiment asks for it, perhaps by a branch, a tag or a commit."""

    name: str
    kind: str = "model"
    revision: str | None = None
    cache: str | Path | None = None

    @property
    def key(self) -> str:
        """The repository's name in a run's record, such as `gpt2`, `gpt2@v2` or `datasets/squad`."""
        name = self.name if self.kind == "model" else f"datasets/{self.name}"
        return f"{name}@{self.revision}" if self.revision else name

    def cached_commit(self) -> str | None:
        """Return the commit that the last download resolved to, or None if the name is not from the hub."""
        cache = self.cache or imported_member("huggingface_hub.constants", "HF_HUB_CACHE")
        if not (cache and REPOSITORY.fullmatch(self.name)) or Path(self.name).exists():
            return None
        if self.revision and COMMIT.fullmatch(self.revision):
            return self.revision
        folder = Path(cache).expanduser() / f"{self.kind}s--{self.name.replace('/', '--')}"
        try:
            return (folder / "refs" / (self.revision or "main")).read_text().strip()
        except OSError:
            return None


class HubRevisions:
    """The repositories that an experiment's plan loads from, and the commits that they are pinned to."""

    def __init__(self, plan: Call) -> None:
        self.repositories = {call: found for call in calls_in(plan) if (found := repository_of(call))}
        self.recorded: dict[str, str] = {}

    def pin(self, recorded: Mapping[str, str] | None) -> None:
        """Make the plan's calls load the commits that a run recorded. config.yaml does not change."""
        self.recorded = dict(recorded or {})
        for call, repository in self.repositories.items():
            if revision := self.recorded.get(repository.key, repository.revision):
                call.arguments["revision"] = revision
            else:
                call.arguments.pop("revision", None)

    @property
    def pinned(self) -> dict[str, str]:
        """The recorded commit of each repository that the plan names."""
        keys = {repository.key for repository in self.repositories.values()}
        return {key: commit for key, commit in self.recorded.items() if key in keys}

    def in_use(self, built_objects: Iterable[Any]) -> dict[str, str]:
        """Return the commit of each repository that the plan, or one of the built objects, has loaded."""
        planned_names = {repository.name for repository in self.repositories.values()}
        repositories = list(self.repositories.values())
        repositories += [
            Repository(name) for name in loaded_names(built_objects) if name not in planned_names
        ]
        commits = {repository.key: repository.cached_commit() for repository in repositories} | self.pinned
        return {key: commit for key, commit in sorted(commits.items()) if commit}

    def unmet(self, built_objects: Iterable[Any]) -> list[str]:
        """Return a message for each repository that the user's own code loaded at an unrecorded commit."""
        if not self.recorded:
            return []
        return [
            f"the run used revision {self.recorded[key]} of {key}, but your code has loaded {commit}, and "
            "labrig cannot choose for it; pass that `revision` to `from_pretrained`"
            for key, commit in self.in_use(built_objects).items()
            if self.recorded.get(key, commit) != commit
        ]


def repository_of(call: Call) -> Repository | None:
    """Return the repository that a call of a Hugging Face library's loading function names, or None."""
    library = str(getattr(call.component, "__module__", "")).partition(".")[0]
    if isinstance(call.component, type):  # A class, such as a config, only stores its arguments.
        return None
    for argument, kind in REPOSITORY_ARGUMENTS.get(library, {}).items():
        if isinstance(name := call.arguments.get(argument), str):
            # The `cache_dir` of `load_dataset` holds the prepared rows, and not the downloads.
            cache = call.arguments.get("cache_dir") if kind == "model" else None
            return Repository(name, kind, call.arguments.get("revision"), cache)
    return None


def loaded_names(built_objects: Iterable[Any]) -> Iterator[str]:
    """Yield the source of each model or tokenizer of transformers among the objects and their attributes."""
    classes = (
        imported_member("transformers.modeling_utils", "PreTrainedModel"),
        imported_member("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    )
    if imported_classes := tuple(filter(None, classes)):
        for owner in built_objects:
            for value in (owner, *getattr(owner, "__dict__", {}).values()):
                if issubclass(type(value), imported_classes):
                    yield str(value.name_or_path)
