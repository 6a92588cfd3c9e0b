"""The code that the commands `sweep` and `search` share."""

import sys
from argparse import Namespace

from concern.errors import InputError
from concern.masking import mask_command
from experiment.config import ExperimentConfig
from experiment.distributed.ranks import is_launched
from experiment.tuning.jobs import JobRunner, divide_machine
from experiment.tuning.values import RANGE_START, split_values
from labrig import flags
from labrig.commands.shared import files_and_overrides, load_config_from


class TuningCommand:
    """The files, overrides and flags of a `sweep` or `search` command, from which each of its runs is made.

    Args:
        name: `sweep` or `search`, for messages.
    """

    def __init__(self, arguments: Namespace, name: str) -> None:
        """Check and split the arguments of a `sweep` or `search` command. `name` says which one it is."""
        if is_launched():
            raise InputError(
                f"a {name} starts its own processes; leave out the launcher, and give --num-gpus. "
                "To run the command in each task of srun, set LABRIG_IGNORE_SLURM=1"
            )
        self.arguments = arguments
        self.flag_values = flags.given_flags(flags.TRAIN, arguments)
        for flag, value in self.flag_values.items():
            if flag.takes_number and ("," in value or RANGE_START.fullmatch(value)):
                # No experiment is loaded yet, so the advice uses the flag's path in an empty experiment.
                path = ".".join(flag.paths_in(lambda keys: None)[0])
                raise InputError(f"{flag.long} takes one value; to {name} it, write {path}={value}")
        self.files, self.overrides = files_and_overrides(arguments)
        for override, masked in zip(self.overrides, mask_command(self.overrides), strict=True):
            path, _, text = override.partition("=")
            if masked != override and len(split_values(text)) > 1:
                raise InputError(
                    f"the values of `{path}` hold a secret, and a {name} stores its values; "
                    "write each secret as '${secret:NAME}', and set that environment variable"
                )

    def load_config(self, overrides: list[str]) -> ExperimentConfig:
        """Return the checked experiment of one run: the command's files and flags, with these overrides."""
        return load_config_from(self.files, overrides, self.flag_values)

    def create_job_runner(self, config: ExperimentConfig, run_count: int) -> JobRunner:
        """Return a runner that trains up to --jobs runs at a time, each in a `labrig train` subprocess.

        If there are fewer runs to train than that (`run_count`), the cores and GPUs are divided among only
        those runs, so that none are left idle.
        """
        arguments = self.arguments
        job_count = max(min(arguments.jobs, run_count), 1)
        allocations = divide_machine(
            job_count, config.settings.device, arguments.num_gpus, arguments.port_offset
        )
        file_flags = [f"--config={file}" for file in self.files]
        return JobRunner(
            [sys.executable, "-P", "-m", "labrig", "train", *file_flags, *self.flag_words()], allocations
        )

    def flag_words(self) -> list[str]:
        """Return this command's training flags, such as `--epochs=5`, to pass on to each run's subprocess."""
        words = []
        for flag, value in self.flag_values.items():
            if flag.metavar:
                words.append(f"{flag.long}={value}")
            elif value:
                words.append(flag.long)
            else:
                words.append(f"--no-{flag.long.removeprefix('--')}")
        return words
