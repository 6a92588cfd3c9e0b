"""Telling whether the scores of two runs were made from the same code and data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from experiment.provenance.record import MadeFrom, changed_values
from experiment.run.folder import run_of
from experiment.run.info import read_info

THEN = "→"  # This joins the digests of a run that was resumed after a change.


@dataclass(frozen=True)
class DataVersion:
    """The data of one loader, with the facts that explain why it may differ from another run's.

    Args:
        digest: The hash of the samples.
        settings: The hash of the dataset's arguments, less its paths, its fold and the run's seed.
        seed: The run's seed if the dataset depends on it, or else None.
        folds: The folds that its SplitDatasets hold out, as text.
        unsplit: The hash of the samples before those splits.
        files: The hash of the contents of the files that it reads, if it depends on the seed.
        seed_settings: The dotted keys of the dataset's settings that were written as `${seed}`.
    """

    digest: str
    settings: str | None = None
    seed: str | None = None
    folds: str | None = None
    unsplit: str | None = None
    files: str | None = None
    seed_settings: tuple[str, ...] = ()

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "DataVersion | None":
        """Return the version that an entry of `made_from.data` describes, or None if the data is unknown."""
        if not record.get("digest"):
            return None
        origin = record["origin"] if isinstance(record.get("origin"), dict) else {}
        facts: dict[str, Any] = {
            key: str(origin[key])
            for key in ("settings", "seed", "folds", "unsplit", "files")
            if key in origin
        }
        if isinstance(paths := origin.get("seed_settings"), list):
            facts["seed_settings"] = tuple(map(str, paths))
        return cls(str(record["digest"]), **facts)

    def conflicts_with(self, other: "DataVersion") -> bool:
        """Return whether the two differ in a way that no setting, seed or fold accounts for."""
        if self.digest == other.digest:
            return False
        if THEN in self.digest + other.digest:
            return True
        if self.settings != other.settings:
            return False
        if self.seed != other.seed:
            return self.files != other.files
        if self.folds != other.folds:
            return self.unsplit != other.unsplit
        return True


@dataclass(frozen=True)
class Basis:
    """What some scores were made from. A name that only one of two bases has does not make them differ.

    Args:
        code: The digest of each of the user's Python files, by name.
        hub: The commit of each hub repository, by name.
        parent: The digest of the checkpoint that the run started from, under the name `weights`.
        libraries: The version of each library, by name.
        data: The data of each loader, by a name such as `validation.dev`.
        files: The digest of each local file or folder of the model and its tokenizers, by its path.
    """

    code: dict[str, str]
    hub: dict[str, str]
    parent: dict[str, str]
    libraries: dict[str, str]
    data: dict[str, DataVersion]
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_start(cls, record: MadeFrom) -> "Basis":
        """Return the basis of one start of a run."""
        parent_digest = (record.parent or {}).get("sha256")
        versions = {name: DataVersion.read(entry) for name, entry in (record.data or {}).items()}
        return cls(
            record.code.files if record.code else {},
            record.hub_commits(),
            {"weights": str(parent_digest)} if parent_digest else {},
            record.libraries or {},
            {name: version for name, version in versions.items() if version},
            record.local_files(),
        )

    @classmethod
    def of_scores(cls, run: Path, info: Mapping[str, Any], validated_steps: Sequence[int]) -> "Basis":
        """Return what a run's scores were made from, given the content of its run.json.

        Every start that trained the weights counts for the code and the training data. For the validation
        data, only the starts that validated at `validated_steps` count, and for the evaluation data the last.
        """
        starts = [(step, cls.of_start(record)) for step, record in starts_of(run, info)]
        validators = []
        for step in sorted(validated_steps):
            validators += [basis for first_step, basis in starts if first_step < step][-1:]
            if step >= info.get("step", 0):  # The last validation may be by a start that took no step.
                validators += [basis for first_step, basis in starts if first_step == step]
        last_step = max(validated_steps, default=starts[-1][0])
        if not validated_steps or info.get("status") == "finished":
            last_step = starts[-1][0] + 1
        trainers = [basis for first_step, basis in starts if first_step < last_step] or [starts[0][1]]
        bases_by_section = {"train": trainers, "validation": validators or [starts[-1][1]]}
        data = {}
        for name in dict.fromkeys(name for _, basis in starts for name in basis.data):
            bases = bases_by_section.get(name.partition(".")[0], [starts[-1][1]])
            if versions := [basis.data[name] for basis in bases if name in basis.data]:
                data[name] = replace(versions[-1], digest=chain([version.digest for version in versions]))
        return cls(
            chain_by_name([basis.code for basis in trainers]),
            chain_by_name([basis.hub for basis in trainers]),
            chain_by_name([basis.parent for basis in trainers]),
            chain_by_name([basis.libraries for basis in trainers]),
            data,
            chain_by_name([basis.files for basis in trainers]),
        )

    def changes_since(self, earlier: "Basis") -> Iterator[str]:
        """Yield a name for each thing, apart from the libraries, that differs from the earlier basis."""
        yield from changed_values(earlier.code, self.code)
        yield from changed_values(earlier.files, self.files)
        for name in changed_values(earlier.hub, self.hub):
            yield f"{name} on the hub"
        if changed_values(earlier.parent, self.parent):
            yield "the initial weights"
        for name, version in self.data.items():
            if name in earlier.data and version.conflicts_with(earlier.data[name]):
                yield f"the data of {name}"


def starts_of(
    run: Path, info: Mapping[str, Any], later_runs: Sequence[Path] = ()
) -> list[tuple[int, MadeFrom]]:
    """Return (first step, record) for each start whose work the run has kept, the earliest first.

    A start is left out if a later one went back to its first step or before. If the run was resumed from a
    checkpoint of another run, the starts of that run come first. `later_runs` are the runs that led here.
    """
    resumes = info.get("resumed", [])
    starts = [(-1, MadeFrom.read(info).with_code_of(run))]
    if resumes and resumes[0].get("started") == info.get("started"):
        source = run_of(Path(str(resumes[0].get("from"))))
        if source and source.resolve() not in (followed_runs := [*later_runs, run.resolve()]):
            starts = starts_of(source, read_info(source), followed_runs)
    for resume in resumes:
        starts = [start for start in starts if start[0] < resume["step"]]
        starts.append((resume["step"], MadeFrom.read(resume).with_code_of(run)))
    return starts


def chain(digests: Sequence[str]) -> str:
    """Return the distinct digests in their order, as `old→new`."""
    return THEN.join(dict.fromkeys(digests))


def chain_by_name(mappings: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Merge mappings of digests. A name that has several digests gets them all, as `old→new`."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return {name: chain([mapping[name] for mapping in mappings if name in mapping]) for name in names}
