"""What `sweep` and `search` have in common."""

import sys
from argparse import Namespace

from concern.errors import InputError
from experiment.config import ExperimentConfig
from experiment.distributed.ranks import is_launched
from experiment.tuning.jobs import Jobs, share_machine
from experiment.tuning.sweep import CALL
from labrig import flags
from labrig.commands.shared import config_for, files_and_overrides


class Experiment:
    """The command's files and flags, of which each run is a variant."""

    def __init__(self, arguments: Namespace, command: str) -> None:
        if is_launched():
            raise InputError(
                f"a {command} starts its own processes; leave out the launcher, and give --num-gpus. "
                "To run the command in each task of srun, set LABRIG_IGNORE_SLURM=1"
            )
        self.arguments = arguments
        self.flags = flags.given(flags.TRAIN, arguments)
        for flag, value in self.flags.items():
            if flag.value in ("N", "P", "RATE") and ("," in value or CALL.fullmatch(value)):
                if isinstance(flag.paths, str):
                    path = flag.paths
                else:
                    path = ".".join(next(iter(flag.paths(lambda keys: None)), ["PATH"]))
                raise InputError(f"{flag.long} takes one value; to {command} it, write {path}={value}")
        self.files, self.overrides = files_and_overrides(arguments)

    def load(self, overrides: list[str]) -> ExperimentConfig:
        return config_for(self.files, overrides, self.arguments, flags.TRAIN)

    def jobs(self, config: ExperimentConfig, most: int) -> Jobs:
        """No more than `most`, so that no share of the machine lies idle."""
        arguments, device = self.arguments, config.settings.device
        count = max(min(arguments.jobs, most), 1)
        slots = share_machine(count, device, arguments.num_gpus, arguments.port_offset)
        configs = [f"--config={file}" for file in self.files]
        return Jobs([sys.executable, "-P", "-m", "labrig", "train", *configs, *self.flag_words()], slots)

    def flag_words(self) -> list[str]:
        words = []
        for flag, value in self.flags.items():
            if flag.value:
                words.append(f"{flag.long}={value}")
            elif value:
                words.append(flag.long)
            else:
                words.append(f"--no-{flag.long[2:]}")
        return words
