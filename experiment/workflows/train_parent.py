"""Starting a run from the model of another, its parent, and recording which that was."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from torch import nn

from concern.errors import InputError
from concern.files import display_path
from concern.seeding import CPU
from experiment.checkpoints.file import newest_first
from experiment.checkpoints.frozen import differing_weights
from experiment.checkpoints.loading import load_for_fine_tuning, model_part
from experiment.checkpoints.values import from_storable
from experiment.config import ExperimentConfig
from experiment.distributed.group import Group
from experiment.inference.loading import find_model, load_trained_model
from experiment.model.peft_layers import adapter_keys, merged_weights, with_neutral_adapters
from experiment.model.prefixes import without_prefix
from experiment.model.weights import known_shape
from experiment.model.wrappers import with_model_names
from experiment.provenance.parent_settings import differences_from_parent
from experiment.provenance.record import RECORD_KEY, MadeFrom
from experiment.run.differences import changed_settings
from experiment.run.folder import INDEX, is_run, model_folder, run_of
from experiment.run.info import read_info
from experiment.workflows.parallel import read_checkpoint_in_all

log = logging.getLogger("labrig")

ADAPTER_SCALES = {"lora_alpha", "alpha_pattern", "use_rslora"}  # These scale an adapter's saved weights.


def load_parent(model: nn.Module, source: Path, config: ExperimentConfig, group: Group) -> dict[str, Any]:
    """Load into the model the weights that fit it, from a file or a run folder. Return `made_from.parent`."""
    path = group.run_on_main(lambda: checkpoint_of(source))
    checkpoint = read_checkpoint_in_all(path, config, group, parent_part)
    parent = describe_parent(path, checkpoint, config, group)
    # Building the parent runs its code, which must not happen unasked for a stranger's file.
    run = run_of(path)
    may_build = run is not None and (
        path != source or run.resolve().is_relative_to(config.home.parent.resolve())
    )
    if checkpoint.get("foreign"):
        checkpoint["model"] = without_prefix(model, checkpoint["model"], path)
    else:
        checkpoint["model"] = from_storable(checkpoint["model"])
        if needs_merging(model, checkpoint, config):
            checkpoint |= {"model": merge_parent(path, may_build), "left_out": {}}
        elif may_build and differing_weights(model, checkpoint["left_out"]):
            checkpoint |= with_frozen_weights(path)
    weights = with_neutral_adapters(model, with_model_names(model, checkpoint["model"], path))
    load_for_fine_tuning(model, checkpoint | {"model": weights}, path)
    warn_of_differences(path, checkpoint, config)
    return parent


def warn_of_differences(path: Path, checkpoint: dict[str, Any], config: ExperimentConfig) -> None:
    """Warn if the parent's model or tokenizer had other settings, or its tokenizer had other files."""
    lines = differences_from_parent(checkpoint["config"], config.yaml()) if checkpoint.get("config") else []
    if old := MadeFrom.read(checkpoint).tokenizers:
        new = config.local_files.record().get("tokenizers", {})
        lines += [
            f"the files of {name} are not those of the parent's {name if name in old else ', '.join(old)}"
            for name, digest in new.items()
            if digest not in old.values()
        ]
    if lines:
        heading = f"{display_path(path)} was trained with another model or tokenizer (parent → this run):"
        log.warning("\n  ".join([heading, *lines]))


def checkpoint_of(source: Path) -> Path:
    """Return a run folder's `final`, or its `best` if it has finished with only that. A file is returned."""
    if not is_run(source):
        return source
    folder, status = model_folder(source), read_info(source).get("status", "unknown")
    if (folder / "final").exists():
        return folder / "final"
    if status == "finished" and (folder / "best").exists():
        return folder / "best"
    newest = next(iter(newest_first(folder)), None)
    advice = f"finish it, or give --weights {display_path(newest)}" if newest else "it has no other either"
    raise InputError(f"{display_path(source)} (status: {status}) has no checkpoint `final`; {advice}")


def parent_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a checkpoint that a new run needs, to send less to other processes."""
    described = {key: checkpoint[key] for key in ("config", "progress", RECORD_KEY) if key in checkpoint}
    return model_part(checkpoint) | described


def describe_parent(
    path: Path, checkpoint: dict[str, Any], config: ExperimentConfig, group: Group
) -> dict[str, Any]:
    """Return `made_from.parent` for the checkpoint at `path`. Warn if a repeated run had another parent."""
    parent = {
        "path": str(path.absolute()),
        "step": checkpoint.get("progress", {}).get("step"),
        "sha256": group.run_on_main(lambda: sha256_of(path)),
        "parent": MadeFrom.read(checkpoint).parent,
    }
    earlier = config.run_code.made_from.parent if config.run_code else None
    if earlier and earlier["path"] == parent["path"] and earlier["sha256"] != parent["sha256"]:
        log.warning(f"{display_path(path)} has changed since the run that is repeated started from it")
    return parent


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a checkpoint's file, or of a sharded checkpoint's index."""
    with (path / INDEX if path.is_dir() else path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def needs_merging(model: nn.Module, checkpoint: dict[str, Any], config: ExperimentConfig) -> bool:
    """Return whether the checkpoint has adapters of peft that the model cannot take over as they are."""
    weights = checkpoint["model"]
    keys = adapter_keys([*weights, *checkpoint["left_out"]])
    if not keys:
        return False
    state = model.state_dict()
    for key in keys:
        if "base_layer" in key.split("."):  # The base may be quantised in only one of the two models.
            fits = key.rpartition(".base_layer.")[0] + ".base_layer.weight" in state or key in state
        else:
            fits = key in state and (
                key not in weights or known_shape(weights[key]) == known_shape(state[key])
            )
        # A head of another size is left out, as it is without adapters.
        if not fits and not (key in state and {"modules_to_save", "original_module"} & set(key.split("."))):
            return True
    settings = changed_settings(checkpoint["config"], config.yaml())
    return any(ADAPTER_SCALES.intersection(setting.split(".")) for setting in settings)


def build_parent(path: Path) -> nn.Module:
    """Return the trained model of the checkpoint at `path`, built by the experiment of its run."""
    config, _ = find_model(path)
    return load_trained_model(config.build_model_alone, path, CPU)


def merge_parent(path: Path, may_build: bool) -> dict[str, Any]:
    """Return the weights of the parent's model, with its adapters merged into them."""
    try:
        if not may_build:
            raise InputError("that needs the model of its run, so name the run's folder")
        weights = merged_weights(build_parent(path))
    except InputError as error:
        raise InputError(
            f"this model does not have the adapters in {display_path(path)}, and they cannot be merged into "
            f"its weights: {error}\nTo train those adapters further, give this model the same."
        ) from None
    log.info(f"merged the adapters in {display_path(path)} into its weights")
    return weights


def with_frozen_weights(path: Path) -> dict[str, Any]:
    """Return the entries that complete a checkpoint which `trainable_only` left frozen weights out of.

    The result is empty if the parent's model cannot be built. Loading then names the weights that it lacks.
    """
    try:
        return {"model": build_parent(path).state_dict(), "left_out": {}}
    except InputError as error:
        log.warning(f"the model of {display_path(path)} cannot be built, to get its frozen weights: {error}")
        return {}
