"""Recording and checking a run's data: its fingerprints (hashes), splits and overlap with training."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import product
from pathlib import Path, PurePath
from typing import Any

from concern.config.plan import Call
from concern.errors import InputError
from concern.files import atomically, display_path
from concern.nested import leaves
from data.classes import match_classes, unite_classes
from data.dataset_interface import GeneratedDataset
from data.fingerprints.changes import describe_change
from data.fingerprints.fingerprint import Fingerprint, concatenate
from data.fingerprints.manifest import Manifest
from data.fingerprints.overlap import Overlap, count_overlap
from data.fingerprints.reading import Fingerprinter
from data.fingerprints.spans import require_separate_spans
from data.fingerprints.splits import keeping_members, record_split, require_separate_sides
from data.loading.contents import wrapped_datasets
from data.splitting import SplitDataset
from experiment.config import ExperimentConfig
from experiment.experiment import Experiment, is_training
from experiment.workflows.data_origin import describe_origin

log = logging.getLogger("labrig")

MANIFEST_FILE = "data.npz"


class RunData:
    """Hashes and checks the datasets of a built experiment. Each is read once, when it is first needed.

    Use it before the first batch is loaded, and before `config` builds anything else.

    Args:
        config: The config whose `build` returned the experiment.
        experiment: The experiment, with or without its `train` section.
    """

    def __init__(self, config: ExperimentConfig, experiment: Experiment) -> None:
        """Collect the datasets by loader name, and the constructor calls that built them. No data is read."""
        self.datasets = {name: loader.dataset for name, loader in experiment.loaders().items()}
        self.config = config
        self.built = config.construction.built
        self.calls = {id(component): call for call, component in self.built.items()}
        self.fingerprint = Fingerprinter({key: names_in(call) for key, call in self.calls.items()})
        self.training_names = [name for name in self.datasets if is_training(name)]
        self.scored_names = [name for name in self.datasets if not is_training(name)]

    @cached_property
    def manifest(self) -> Manifest:
        """The datasets' fingerprints, the splits' members and the class names, to save as data.npz."""
        splits = {
            id(part): part
            for dataset in self.datasets.values()
            for part in self.parts_of(dataset, enters_splits=True)
            if isinstance(part, SplitDataset)
        }
        numberings = [unite_classes([self.datasets[name]]) for name in self.training_names]
        return Manifest(
            {name: self.fingerprint(dataset) for name, dataset in self.datasets.items()},
            [record_split(split, self.fingerprint) for split in splits.values()],
            [list(names) for names in numberings if names],
        )

    def record(self, earlier: Manifest | None = None) -> dict[str, dict[str, Any]]:
        """Return each loader's data hash, origin and overlap with training, for run.json's `made_from.data`.

        If no training data is built, the overlap is counted against `earlier`, the scored run's manifest.
        """
        record = {name: fingerprint.record() for name, fingerprint in self.manifest.loaders.items()}
        for name, dataset in self.datasets.items():
            record[name]["origin"] = describe_origin(self.config, dataset, self.parts_of, self.fingerprint)
        for name, overlap in self.overlaps(earlier).items():
            record[name]["in_training"] = overlap.record()
        return record

    def overlaps(self, earlier: Manifest | None = None) -> dict[str, Overlap]:
        """Return how many samples of each validation or evaluation loader are also in the training data.

        The keys are the loaders' names. If no training data is built, as in `labrig eval`, its fingerprints
        are taken from `earlier`, the saved manifest of the run that is scored.
        """
        loaders = (earlier if earlier and not self.training_names else self.manifest).loaders
        parts = [fingerprint for name, fingerprint in loaders.items() if is_training(name)]
        if not parts:
            return {}
        training = parts[0] if len(parts) == 1 else concatenate(parts)
        return {name: count_overlap(training, self.read_like(training, name)) for name in self.scored_names}

    def read_like(self, other: Fingerprint, name: str) -> Fingerprint:
        """Return the fingerprint of the loader `name`, in a form that can be compared with `other`.

        Large files are hashed only in part. If `other` was made with a lower limit on the bytes read from
        each file, the loader's data is hashed again with that limit, so that equal files get equal hashes.
        """
        fingerprint = self.manifest.loaders[name]
        if other.is_partial and other.file_limit and other.file_limit < (fingerprint.file_limit or 0):
            return self.fingerprint.with_limit(other.file_limit)(self.datasets[name])
        return fingerprint

    def log_overlaps(self, earlier: Manifest | None = None) -> None:
        """Log, for each validation or evaluation loader, how many of its samples are in the training data.

        Loaders without any overlap are not logged. If no training data is built, the overlap is counted
        against `earlier`, the scored run's manifest.
        """
        for name, overlap in self.overlaps(earlier).items():
            if overlap.count or (overlap.count is None and overlap.is_exact):
                log.info(f"{name}: {overlap}")

    def changes_since(self, earlier: Manifest) -> dict[str, str]:
        """Describe the change in each loader's data since the `earlier` manifest, omitting unchanged ones."""
        changes = {}
        for name, fingerprint in self.manifest.loaders.items():
            # `labrig eval` scores the validation loaders under `evaluation` if there are no others.
            before = earlier.loaders.get(name) or earlier.loaders.get(
                name.replace("evaluation.", "validation.", 1)
            )
            if before and (change := describe_change(before, fingerprint)):
                changes[name] = change
        return changes

    def use_classes_of(self, earlier: Manifest) -> None:
        """Number the classes of all the datasets as the run with the `earlier` manifest did."""
        for name, dataset in self.datasets.items():
            match_classes(dataset, earlier.classes, name)

    def require_separate(self) -> None:
        """Raise an InputError if a split, a generator or a `span` leaks held-out samples into training."""
        training_parts = [part for name in self.training_names for part in self.parts_of(self.datasets[name])]
        for name in self.scored_names:
            for first, second in product(training_parts, self.parts_of(self.datasets[name])):
                if isinstance(first, SplitDataset) and isinstance(second, SplitDataset):
                    require_separate_sides(first, second, name, self.fingerprint)
                elif isinstance(first, GeneratedDataset) and isinstance(second, GeneratedDataset):
                    self.require_other_seed(first, second, name)
                elif first is not second:
                    require_separate_spans(self.calls.get(id(first)), self.calls.get(id(second)), name)

    def require_other_seed(self, trained: GeneratedDataset, scored: GeneratedDataset, name: str) -> None:
        """Raise an InputError if two generated datasets have the same seed, and so share samples.

        `trained` is a training dataset, and `scored` belongs to the validation or evaluation loader `name`.
        """
        if trained is scored or trained.seed != scored.seed:
            return
        overlap = count_overlap(self.fingerprint(trained), self.fingerprint(scored))
        if overlap.count:
            raise InputError(
                f"{name}: {overlap}, since both are made by {type(scored).__name__} with the seed "
                f"{scored.seed}; give one of them another, such as `seed: {scored.seed + 1}`"
            )

    def parts_of(self, dataset: Any, enters_splits: bool = False) -> Iterator[Any]:
        """Yield a dataset and, recursively, the datasets it wraps or the components it was built from.

        The dataset inside a SplitDataset is included only with `enters_splits`.
        """
        yield dataset
        if isinstance(dataset, SplitDataset) and not enters_splits:
            return
        inner_parts = wrapped_datasets(dataset)
        if not inner_parts and (call := self.calls.get(id(dataset))):
            arguments = (value for value in argument_values(call) if isinstance(value, Call))
            # A function such as `with_format` may return its own argument.
            inner_parts = [
                self.built[inner] for inner in arguments if self.built.get(inner, dataset) is not dataset
            ]
        for inner in inner_parts:
            yield from self.parts_of(inner, enters_splits)


def argument_values(call: Call) -> list[Any]:
    """Return a constructor call's argument values, flattening containers but not entering inner calls."""
    values = leaves(
        [call.arguments, call.positional], lambda value: not isinstance(value, dict | list | tuple)
    )
    return [value for _, value in values]


def names_in(call: Call) -> list[str | PurePath]:
    """Return the strings and paths in a constructor call's arguments, which may name files or folders."""
    return [value for value in argument_values(call) if isinstance(value, str | PurePath)]


def write_manifest(run: Path, manifest: Manifest) -> None:
    """Save the manifest, which has the fingerprints of a run's data, as data.npz in the run's folder."""
    with atomically(run / MANIFEST_FILE) as file:
        file.write(manifest.to_bytes())


def read_manifest(run: Path | None) -> Manifest | None:
    """Return the data fingerprints that a run saved in data.npz, or None without a run or that file."""
    if run is None or not (run / MANIFEST_FILE).is_file():
        return None
    try:
        return Manifest.from_bytes((run / MANIFEST_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {display_path(run / MANIFEST_FILE)} ({error}); remove it to go on without the "
            "record of the run's data"
        ) from None


def splitting_as_in(earlier: Manifest | None) -> AbstractContextManager[None]:
    """Return a context in which new SplitDatasets keep each sample on the side where an earlier run had it.

    `earlier` is that run's manifest of its data. If it is None, the context does nothing.
    """
    return keeping_members(earlier.splits) if earlier else nullcontext()
