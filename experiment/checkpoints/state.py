"""What a checkpoint holds: collecting the state of a run, and restoring it."""

import copy
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from concern import __version__
from concern.meters import RunningMeans
from concern.roles import Stateful
from concern.shards import UnreadTensor, is_sharded, place_like, shard_of
from concern.tensors import map_values
from experiment.checkpoints.components import ATTRIBUTES_SUFFIX
from experiment.checkpoints.file import FORMAT, saved_world_size
from experiment.checkpoints.frozen import FrozenWeights
from experiment.checkpoints.loading import load_model, model_part
from experiment.checkpoints.values import from_storable, to_storable
from experiment.checkpoints.weights_only import is_weights_only
from experiment.distributed.parallelism import Parallelism
from experiment.migrations.checkpoints import LAYOUT
from experiment.model.buffers import ChangedBuffers, set_buffers
from experiment.optim.averaging import WeightAverage
from experiment.optim.optimizers import Optimizers
from experiment.run.progress import Progress

log = logging.getLogger("labrig")


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """The parts of a run whose state a resume needs.

    A new part is written in `state_dict` and read in `load_state_dict`. It changes the checkpoint's layout,
    so it also needs a step in `experiment/migrations/checkpoints.py`.
    """

    config_text: str
    progress: Progress
    length: dict[str, int | None]
    model: nn.Module
    buffers: ChangedBuffers
    frozen: FrozenWeights
    modes: Stateful
    average: WeightAverage
    optimizers: Optimizers
    batches: Stateful
    updater: Stateful
    components: dict[str, Stateful]
    parallelism: Parallelism

    def state_dict(self) -> dict[str, Any] | None:
        """Return a checkpoint of the current state, or None on a rank that has no file to write.

        Every process must call this, since the states of all processes are gathered.
        """
        process_state = {
            "updater": self.updater.state_dict(),
            "buffers": self.buffers.state_dict(),
            "components": self.component_states(),
        }
        left_out = self.frozen.checksums_of_unchanged()
        shared_state = {
            "format": FORMAT,
            "layout": LAYOUT,
            "labrig": __version__,
            "config": self.config_text,
            "progress": self.progress.state_dict(),
            "scores": self.progress.scores,
            "length": self.length,
            "threads": torch.get_num_threads(),
            "optimizers": to_storable(self.optimizers.state_dict(), "the optimizers' state"),
            "stream": to_storable(self.batches.state_dict(), "the dataset's state_dict()"),
            "left_out": left_out,
            "modes": self.modes.state_dict(),
        }
        with self.optimizers.evaluating():
            weights = self.model_state(left_out)
            shared_state["model"] = copy.deepcopy(weights) if self.optimizers.modes else weights
            if self.average.values:
                shared_state["trained_model"] = shared_state["model"]
                shared_state["average"] = self.average.state_dict()
                with self.average.applied():
                    shared_state["model"] = copy.deepcopy(self.model_state(left_out))
        return self.parallelism.gather_state(shared_state, process_state)

    def component_states(self) -> dict[str, Any]:
        """Return the components' states in storable types, without the hooks that have nothing to save."""
        states = {name: component.state_dict() for name, component in self.components.items()}
        return {
            name: to_storable(state, f"{name}.state_dict()")
            for name, state in states.items()
            if state is not None or not name.endswith(ATTRIBUTES_SUFFIX)
        }

    def model_state(self, left_out: dict[str, Any]) -> dict[str, Any]:
        """Return the model's state dict in storable types, without the weights that `left_out` names."""
        state = to_storable(self.model.state_dict(), "the model's state_dict()")
        for name in left_out:
            del state[name]
        return state

    def load_state_dict(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Restore the run from the checkpoint that was read from `path`.

        The progress is not restored here. It is needed sooner, and comes from `Progress.from_checkpoint`.
        """
        if is_weights_only(checkpoint):  # The run takes no more steps.
            load_model(self.model, checkpoint, path)
            self.average.restart()
            self.components["ModelSaver"].load_state_dict(checkpoint["components"]["ModelSaver"])
            return
        checkpoint = checkpoint | checkpoint.get("resumed_model", {})
        state = self.parallelism.scatter_state(fit_to_process_count(checkpoint, self.parallelism.group.size))
        load_model(self.model, checkpoint, path)
        if "trained_model" in state:  # The run had `ema`, so the weights just loaded are the averaged ones.
            self.average.load_state_dict(state["average"])
            load_model(self.model, checkpoint | {"model": state["trained_model"]}, path)
        else:
            self.average.restart()
        set_buffers(self.model, state["buffers"])  # These are this rank's buffers, and not rank 0's.
        self.optimizers.load_state_dict(from_storable(state["optimizers"]))
        self.modes.load_state_dict(state["modes"])
        self.batches.load_state_dict(from_storable(state["stream"]))
        self.updater.load_state_dict(state["updater"])
        component_states = dict(state["components"])
        if "shards" in state:
            component_states |= map_values(self.read_component_shard, state["sharded_components"])
        self.load_components(component_states)

    def load_components(self, saved_states: dict[str, Any]) -> None:
        """Give each component its saved state, and log any component or saved state that is unmatched."""
        for name in sorted(self.components.keys() | saved_states.keys()):
            if name not in saved_states:
                if not name.endswith(ATTRIBUTES_SUFFIX):
                    log.info(f"{name} has no state in the checkpoint, and starts afresh")
            elif name not in self.components:
                log.info(f"{name} is no longer in the experiment; its state is left behind")
            else:
                self.components[name].load_state_dict(from_storable(saved_states[name]))

    def read_component_shard(self, value: Any) -> Any:
        """Read a sharded tensor of a component's saved state, and shard it like the model's parameters.

        If the model is not sharded, the full tensor is returned. Any other value is returned unchanged.
        """
        if isinstance(value, UnreadTensor) and value.shape:
            parameter: Any
            for parameter in self.model.parameters():
                if is_sharded(parameter):
                    return shard_of(value, parameter.device_mesh, parameter.placements)
        return place_like(None, value)


def with_scored_model(checkpoint: dict[str, Any], scored: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint with the entries of `scored`, whose weights training does not go on from.

    A hook has then changed the model after a validation. A resume finds its weights under `resumed_model`.
    """
    return checkpoint | scored | {"resumed_model": model_part(checkpoint)}


def fit_to_process_count(checkpoint: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the checkpoint with a per-rank state for each of `count` ranks, to resume with a new world size.

    If the world size has changed, every rank gets the state of rank 0. The training metrics that the ranks
    had accumulated but not yet logged, under `tally`, are merged and given to rank 0.
    """
    if saved_world_size(checkpoint) == count:
        return checkpoint
    unlogged_means = RunningMeans()
    for process_state in (checkpoint, *checkpoint.get("other_processes", ())):
        unlogged_means.merge(process_state["updater"]["tally"])
    updater_state = checkpoint["updater"]
    other_process_state = {"updater": updater_state | {"tally": RunningMeans().state_dict()}}
    return checkpoint | {
        "updater": updater_state | {"tally": unlogged_means.state_dict()},
        "other_processes": [other_process_state] * (count - 1),
    }
