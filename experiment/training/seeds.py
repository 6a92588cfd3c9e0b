"""The random streams of the loop. Each is derived from the position, so no generator's state is saved."""

import torch

from concern.seeding import seed_globals


class Seeds:
    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self.seed = seed
        self.step_stream = f"step of process {rank}" if rank else "step"
        self.rank = rank
        self.device = device

    def seed_start(self, step: int) -> None:
        seed_globals(self.seed, "start", step, device=self.device)

    def seed_epoch(self, epoch: int) -> None:
        """The same in every process, so that all change their datasets alike."""
        seed_globals(self.seed, "epoch", epoch, device=self.device)

    def seed_device_processes(self, step: int, place: int) -> None:
        """For the batch at this place in the step."""
        seed_globals(self.seed, "device processes", step, place, self.rank, device=self.device)

    def seed_step(self, step: int) -> None:
        seed_globals(self.seed, self.step_stream, step, device=self.device)
