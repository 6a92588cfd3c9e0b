"""The random streams of the loop. Each is derived from the position, so no generator's state is saved."""

import torch

from concern.seeding import seed_globals


class Seeds:
    """Seeds the global generators of Python, NumPy and torch at each point of the loop that may draw."""

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self.seed = seed
        self.step_stream = f"step of process {rank}" if rank else "step"
        self.rank = rank
        self.device = device

    def seed_start(self, step: int) -> None:
        """Seed for the hooks' `before_train`, in a run that starts or resumes at this step."""
        seed_globals(self.seed, "start", step, device=self.device)

    def seed_epoch(self, epoch: int) -> None:
        """Seed for the hooks of an epoch.

        All processes get the same seed, so they change their data alike.
        """
        seed_globals(self.seed, "epoch", epoch, device=self.device)

    def seed_device_processes(self, step: int, batch_number: int) -> None:
        """Seed for the device processes that one of a step's batches passes through."""
        seed_globals(self.seed, "device processes", step, batch_number, self.rank, device=self.device)

    def seed_step(self, step: int) -> None:
        """Seed for a step. Each process gets a seed of its own, so that their dropout differs."""
        seed_globals(self.seed, self.step_stream, step, device=self.device)
