"""Naming the versions of the code and the data among compared runs, wherever those differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from experiment.provenance.differences import THEN, DataVersion
from experiment.reporting.digests import digests_of
from experiment.reporting.runs import Run

LABEL_LENGTH = 7
Labels = dict[Run, str]  # A run that did not record the thing has no label.


class Versions:
    """What differs among some runs, apart from their settings.

    Attributes:
        columns: For each thing that differs, such as `code` or `data train`, a short hash for each run. Runs
            share a mean only if they have the same hashes.
        contents: For each loader whose data was changed, a short hash for each run. Unlike in `columns`, the
            hash is the same for runs whose data differs only by the dataset's settings.
        notes: A sentence for each difference.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.columns: dict[str, Labels] = {}
        self.contents: dict[str, Labels] = {}
        self.notes: list[str] = []
        runs = sorted(runs, key=lambda run: (str(run.info.get("started")), run.folder))
        self.add_digests("code", "The code differs in", runs)
        self.add_digests("hub", "The hub's revision differs for", runs)
        self.add_digests("files", "The contents differ for", runs)
        self.add_digests("parent", "The runs started from different", runs)
        for name in dict.fromkeys(name for run in runs for name in run.basis.data):
            self.add_data(name, {run: run.basis.data[name] for run in runs if name in run.basis.data})
        for name, versions in differing_values([run.basis.libraries for run in runs]).items():
            self.notes.append(f"The runs used different versions of {name}: {', '.join(versions)}.")
        if any(THEN in label for labels in self.columns.values() for label in labels.values()):
            self.notes.append(f"old{THEN}new marks a run that was resumed or scored after a change.")

    def labels_of(self, run: Run) -> dict[str, str]:
        """Return a run's hash in each column in which it has one."""
        return {heading: labels[run] for heading, labels in self.columns.items() if run in labels}

    def add_digests(self, heading: str, note: str, runs: Sequence[Run]) -> None:
        """Add a column if the runs have different digests under one name. `note` precedes those names."""
        if not (names := differing_values([getattr(run.basis, heading) for run in runs])):
            return
        self.notes.append(f"{note} {', '.join(names)}.")
        self.columns[heading] = {
            run: shorten(THEN.join(digests)) for run in runs if (digests := digests_of(run.basis, heading))
        }

    def add_data(self, name: str, versions: Mapping[Run, DataVersion]) -> None:
        """Add a column for the loader `name` if its data differs by more than the seed or the fold."""
        contents, labels = label_data(list(dict.fromkeys(versions.values())))
        if len(set(labels.values())) == 1 and THEN not in next(iter(labels.values())):
            return
        self.columns[f"data {name}"] = {run: labels[version] for run, version in versions.items()}
        if len(set(contents.values())) > 1:
            self.contents[name] = {run: contents[version] for run, version in versions.items()}
            self.notes.append(f"The data of {name} differs.")
        elif len(set(labels.values())) > 1:
            self.notes.append(f"The data of {name} differs with the dataset's settings.")


def label_data(versions: Sequence[DataVersion]) -> tuple[dict[DataVersion, str], dict[DataVersion, str]]:
    """Return two short hashes for each version of a loader's data, given with the earliest first.

    The first hash is shared by versions that do not conflict. The second is shared only by those of them that
    differ in nothing but the seed or the fold.
    """
    families: list[list[DataVersion]] = []
    contents: dict[DataVersion, str] = {}
    labels: dict[DataVersion, str] = {}
    for version in versions:
        candidates = [family for family in families if not any(map(version.conflicts_with, family))]
        if not candidates:
            families.append([])
            candidates = families[-1:]
        # Unless the samples say where it belongs, a run goes with the latest runs before it.
        matches = [family for family in candidates if version.digest in [member.digest for member in family]]
        family = (matches or candidates)[-1]
        relatives = [member for member in family if member.digest == version.digest]
        relatives += [member for member in family if member.settings == version.settings]
        labels[version] = labels[relatives[0]] if relatives else shorten(version.digest)
        family.append(version)
        contents[version] = shorten(family[0].digest)
    return contents, labels


def differing_values(mappings: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Return the distinct values of each name that has several, among the mappings or within an `old→new`."""
    values: dict[str, list[str]] = defaultdict(list)
    for mapping in mappings:
        for name, chain in mapping.items():
            values[name] += [value for value in chain.split(THEN) if value not in values[name]]
    return {name: distinct_values for name, distinct_values in values.items() if len(distinct_values) > 1}


def shorten(chain: str) -> str:
    """Return a digest, or each digest of `old→new`, cut to the length that a table shows."""
    return THEN.join(digest[:LABEL_LENGTH] for digest in chain.split(THEN))
