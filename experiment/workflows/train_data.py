"""The data of one start of a training run: checking it, and finding what has changed since the checkpoint."""

import logging
from dataclasses import dataclass
from typing import Any

from concern.files import display_path
from data.fingerprints.fingerprint import concatenate
from data.fingerprints.manifest import Manifest
from data.fingerprints.overlap import count_overlap
from experiment.distributed.group import Group
from experiment.experiment import is_training
from experiment.provenance.record import MadeFrom, records_of
from experiment.run.folder import is_run, run_of
from experiment.workflows.run_data import RunData, read_manifest
from experiment.workflows.train_start import Start

log = logging.getLogger("labrig")


@dataclass(frozen=True)
class StartData:
    """What one start of a run knows of its data.

    Args:
        record: The part `data` of `made_from`.
        changes: What has changed since the resumed checkpoint, in words, by the names of the changed loaders.
        manifest: The manifest to keep in the run. Only the main process has it.
    """

    record: dict[str, dict[str, Any]]
    changes: dict[str, str]
    manifest: Manifest | None


def inspect_data(data: RunData, earlier: Manifest | None, start: Start, group: Group) -> StartData:
    """Take the fingerprints of the data on the main process, and log its overlap with the training data.

    A new run is refused if one of labrig's splits or generators causes an overlap. `earlier` is the manifest
    of the run that is resumed, if there is one.
    """
    if earlier:
        data.use_classes_of(earlier)

    def inspect_on_main() -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        """Return the record of the data, and its changes."""
        if not start.is_resume:
            data.require_separate()
        data.log_overlaps()
        log_overlaps_with_parent(data, start)
        return data.record(), describe_changes(data, earlier, start) if start.is_resume else {}

    record, changes = group.run_on_main(inspect_on_main)
    return StartData(record, changes, data.manifest if group.is_main else None)


def log_overlaps_with_parent(data: RunData, start: Start) -> None:
    """Log how many samples of each scored loader the run that gives the initial weights was trained on."""
    weights = None if start.is_resume else start.path or data.config.settings.train.checkpoint.weights
    parent = weights and (weights if is_run(weights) else run_of(weights))
    if not (parent and (manifest := read_manifest(parent))):
        return
    parts = [fingerprint for name, fingerprint in manifest.loaders.items() if is_training(name)]
    training, counted = parts[0] if len(parts) == 1 else concatenate(parts), data.overlaps()
    for name in data.scored_names:
        overlap = count_overlap(training, data.read_like(training, name))
        if overlap.count and overlap != counted.get(name):
            log.warning(f"{name}, compared with the parent run {display_path(parent)}: {overlap}")


def describe_changes(data: RunData, earlier: Manifest | None, start: Start) -> dict[str, str]:
    """Return how each changed loader differs from the data that the resumed checkpoint was made with.

    The checkpoint's digests decide. The manifest is that of the run's last start, which may have come after
    the checkpoint, so it supplies the words only where it has the checkpoint's digest.
    """
    recorded: dict[str, dict[str, Any]] = {}
    # A start with --no-validate has no record of the validation data, so an earlier start supplies it.
    for record in [*(records_of(run) if (run := start.source_run) else ()), MadeFrom.read(start.checkpoint)]:
        recorded |= record.data or {}
    words = data.changes_since(earlier) if earlier else {}
    changes = {}
    for name in MadeFrom(data=data.record()).changed_data(MadeFrom(data=recorded)):
        before = earlier.loaders.get(name) if earlier else None
        is_described = before is not None and before.digest == recorded[name]["digest"]
        changes[name] = words[name] if is_described else "its contents changed"
    return changes
