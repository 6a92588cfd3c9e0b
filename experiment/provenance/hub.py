"""Recording which commits of Hugging Face hub repositories a run loads, and loading the same ones later."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from concern.config.libraries import imported_member
from concern.config.plan import Call, calls_in

COMMIT = re.compile("[0-9a-f]{40}")
REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# For each library, this maps the arguments that name a repository in its loading functions to the kind of
# repository.
REPOSITORY_ARGUMENTS = {
    "transformers": {"pretrained_model_name_or_path": "model", "pretrained_model_name": "model"},
    "diffusers": {"pretrained_model_name_or_path": "model"},
    "peft": {"pretrained_model_name_or_path": "model", "model_id": "model"},
    "datasets": {"path": "dataset"},
}


@dataclass(frozen=True)
class Repository:
    """A Hugging Face hub repository that an experiment loads. `revision` is a branch, a tag or a commit."""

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
        """Return the commit that the revision points to in the local hub cache, or None if that is unknown.

        The result is also None if the name is a local path and not a hub repository.
        """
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
    """The Hugging Face hub repositories that an experiment loads, and the commits that they are pinned to."""

    def __init__(self, plan: Call) -> None:
        """Find the repositories that are named in `plan`, the experiment's tree of constructor calls."""
        self.repositories = {
            call: repository for call in calls_in(plan) if (repository := repository_of(call))
        }
        self.recorded: dict[str, str] = {}

    def pin(self, recorded: Mapping[str, str] | None) -> None:
        """Set the `revision` argument of each loading call to the commit that an earlier run recorded.

        `recorded` has the commits by repository. A repository without one gets back the revision that the
        experiment gives. config.yaml does not change.
        """
        self.recorded = dict(recorded or {})
        for call, repository in self.repositories.items():
            if revision := self.recorded.get(repository.key, repository.revision):
                call.arguments["revision"] = revision
            else:
                call.arguments.pop("revision", None)

    @property
    def pinned(self) -> dict[str, str]:
        """The pinned commit of each repository that the experiment's config names."""
        keys = {repository.key for repository in self.repositories.values()}
        return {key: commit for key, commit in self.recorded.items() if key in keys}

    def in_use(self, built_objects: Iterable[Any]) -> dict[str, str]:
        """Return the commit of each hub repository that the experiment has loaded, for the run's record.

        Besides those named in the config, `built_objects` are searched for models and tokenizers that the
        user's own code loaded.
        """
        planned_names = {repository.name for repository in self.repositories.values()}
        repositories = list(self.repositories.values())
        repositories += [
            Repository(name) for name in loaded_names(built_objects) if name not in planned_names
        ]
        commits = {repository.key: repository.cached_commit() for repository in repositories} | self.pinned
        return {key: commit for key, commit in sorted(commits.items()) if commit}

    def unmet(self, built_objects: Iterable[Any]) -> list[str]:
        """Return a warning for each repository that was loaded at another commit than the run recorded.

        This happens if the user's own code calls `from_pretrained`, since labrig cannot pin that call.
        """
        if not self.recorded:
            return []
        return [
            f"the run used revision {self.recorded[key]} of {key}, but your code has loaded {commit}, and "
            "labrig cannot choose for it; pass that `revision` to `from_pretrained`"
            for key, commit in self.in_use(built_objects).items()
            if self.recorded.get(key, commit) != commit
        ]


def repository_of(call: Call) -> Repository | None:
    """Return the hub repository that a call in the config loads, as `from_pretrained` does, or else None."""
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
    """Yield `name_or_path` of each transformers model or tokenizer among the objects or their attributes."""
    classes = (
        imported_member("transformers.modeling_utils", "PreTrainedModel"),
        imported_member("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    )
    if imported_classes := tuple(filter(None, classes)):
        for owner in built_objects:
            for value in (owner, *getattr(owner, "__dict__", {}).values()):
                if issubclass(type(value), imported_classes):
                    yield str(value.name_or_path)
