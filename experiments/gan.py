"""A GAN: an example of a step with two optimizers. labrig saves both, so it still resumes exactly."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import labrig


def perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(nn.Module):
    """A generator of points in the plane, and its critic.

    Args:
        target: Has `sample(count, device)`.
        width: Of both networks.
        latents: The numbers that a point is made from.
        penalty: On the critic's gradient at real points, for a stable game (Mescheder et al., 2018).
    """

    def __init__(self, target: Any, width: int = 128, latents: int = 2, penalty: float = 0.02) -> None:
        super().__init__()
        self.target, self.latents, self.penalty = target, latents, penalty
        self.generator = perceptron(latents, width, 2)
        self.critic = perceptron(2, width, 1)

    def generate(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, self.latents, device=next(self.parameters()).device))

    def critic_loss(self, count: int) -> dict[str, Tensor]:
        with torch.no_grad():
            made = self.generate(count)
        real = self.target.sample(count, made.device).requires_grad_()
        belief = self.critic(real)
        (slope,) = torch.autograd.grad(belief.sum(), real, create_graph=True)
        return {
            "real": softplus(-belief).mean(),
            "made": softplus(self.critic(made)).mean(),
            "penalty": self.penalty * slope.square().sum(1).mean(),
        }

    def generator_loss(self, count: int) -> Tensor:
        return softplus(-self.critic(self.generate(count))).mean()

    def forward(self, batch: int, training: bool = True) -> Any:
        pred = {"points": self.generate(batch)}
        return (self.generator_loss(batch), pred) if training else pred


class AdversarialTrainer(labrig.Trainer):
    """Updates the critic and then the generator in each step."""

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        create = self.settings.scheduler.create_optimizer
        return {"critic": create(self.model.critic), "generator": create(self.model.generator)}

    def train_step(self, batches: list[int]) -> None:
        self.optimize(batches, self.model.critic_loss, "critic")
        self.optimize(batches, self.model.generator_loss, "generator")
