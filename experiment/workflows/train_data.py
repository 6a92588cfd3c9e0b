"""The data of one start of a training run: checking it, and finding what has changed since the checkpoint."""

from dataclasses import dataclass
from typing import Any

from data.fingerprints.manifest import Manifest
from experiment.distributed.group import Group
from experiment.provenance.record import MadeFrom, records_of
from experiment.workflows.run_data import RunData
from experiment.workflows.train_start import Start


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
        return data.record(), describe_changes(data, earlier, start) if start.is_resume else {}

    record, changes = group.run_on_main(inspect_on_main)
    return StartData(record, changes, data.manifest if group.is_main else None)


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
