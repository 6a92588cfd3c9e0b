"""Seeding the training loop.

Each seed is derived from the run's seed and the step or epoch, so checkpoints need no generator state.
"""

import torch

from concern.seeding import seed_globals


class Seeds:
    """Seeds the global generators of Python, NumPy and torch wherever the loop may use random numbers."""

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        """Store the run's seed. Each rank gets its own stream of random numbers for the training steps."""
        self.seed = seed
        self.step_stream = f"step of process {rank}" if rank else "step"
        self.rank = rank
        self.device = device

    def seed_start(self, step: int) -> None:
        """Seed the generators for the hooks' `before_train`, in a run that starts or resumes at `step`."""
        seed_globals(self.seed, "start", step, device=self.device)

    def seed_epoch(self, epoch: int) -> None:
        """Seed the generators for the hooks that run at an epoch boundary.

        All processes get the same seed, so a hook makes the same random change to the dataset in each.
        """
        seed_globals(self.seed, "epoch", epoch, device=self.device)

    def seed_device_processes(self, step: int, batch_number: int) -> None:
        """Seed the generators for the transforms in `train.device_processes`, for one batch of a step."""
        seed_globals(self.seed, "device processes", step, batch_number, self.rank, device=self.device)

    def seed_step(self, step: int) -> None:
        """Seed the generators for a step. Each rank gets its own seed, so that dropout masks differ."""
        seed_globals(self.seed, self.step_stream, step, device=self.device)
