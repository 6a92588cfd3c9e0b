"""Labelling compared runs with short hashes of their code and data, wherever those differ among the runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from experiment.provenance.differences import THEN, DataVersion
from experiment.reporting.digests import digests_of
from experiment.reporting.runs import Run

LABEL_LENGTH = 7
Labels = dict[Run, str]  # This is one column's short hash for each run that recorded one.


class Versions:
    """The differences in code, data, libraries and initial weights among the runs of a comparison table.

    Attributes:
        columns: For each column that differs, such as `code` or `data train`, a short hash for each run. Runs
            are averaged together only if they have the same hashes.
        contents: For each loader whose data itself was changed, a short hash for each run. Unlike in
            `columns`, the hash is the same for runs whose data differs only because of the dataset's
            settings.
        notes: A sentence for each difference.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        """Compare what the runs recorded, and make a column or a note for each difference."""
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
        """Return a run's short hashes by column heading, skipping the columns in which it has none."""
        return {heading: labels[run] for heading, labels in self.columns.items() if run in labels}

    def add_digests(self, heading: str, note: str, runs: Sequence[Run]) -> None:
        """Add a column of hashes and a note, if the runs differ in their code, hub commits or the like.

        `heading` is both the column's heading and the field of `Run.basis` to compare. `note` is the
        beginning of the note's sentence, which the names of the differing items complete.
        """
        if not (names := differing_values([getattr(run.basis, heading) for run in runs])):
            return
        self.notes.append(f"{note} {', '.join(names)}.")
        self.columns[heading] = {
            run: shorten(THEN.join(digests)) for run in runs if (digests := digests_of(run.basis, heading))
        }

    def add_data(self, name: str, versions: Mapping[Run, DataVersion]) -> None:
        """Add a column of hashes for the loader `name`, if the runs' data differs beyond the seed or fold."""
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
    """Group the versions of one loader's data, and return two dicts that label each with a short hash.

    `versions` has the earliest first. In the first dict, versions share a hash if dataset settings, the seed
    or the fold explain their differences, so that the underlying data may be the same. In the second dict,
    they share a hash only if their samples are equal, or differ because of the seed or the fold alone.
    """
    families: list[list[DataVersion]] = []  # The versions in a family may have the same underlying data.
    contents: dict[DataVersion, str] = {}
    labels: dict[DataVersion, str] = {}
    for version in versions:
        candidates = [family for family in families if not any(map(version.conflicts_with, family))]
        if not candidates:
            families.append([])
            candidates = families[-1:]
        # Prefer a family that has the very same samples. Otherwise join the newest compatible family.
        matches = [family for family in candidates if version.digest in [member.digest for member in family]]
        family = (matches or candidates)[-1]
        relatives = [member for member in family if member.digest == version.digest]
        relatives += [member for member in family if member.settings == version.settings]
        labels[version] = labels[relatives[0]] if relatives else shorten(version.digest)
        family.append(version)
        contents[version] = shorten(family[0].digest)
    return contents, labels


def differing_values(mappings: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Return the distinct values of each name that has more than one value across the dicts.

    A value of the form `old→new`, which marks a change during a run, counts as two values.
    """
    values: dict[str, list[str]] = defaultdict(list)
    for mapping in mappings:
        for name, chain in mapping.items():
            values[name] += [value for value in chain.split(THEN) if value not in values[name]]
    return {name: distinct_values for name, distinct_values in values.items() if len(distinct_values) > 1}


def shorten(chain: str) -> str:
    """Abbreviate a hash, or each hash in `old→new`, to the length that a table shows."""
    return THEN.join(digest[:LABEL_LENGTH] for digest in chain.split(THEN))
