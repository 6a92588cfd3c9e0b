"""A GAN, as an example of a step with two optimizers. labrig saves both, so the run resumes exactly."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import labrig


def perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    """Return a network with two hidden layers of the given width."""
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(nn.Module):
    """A generator of points in the plane, and the critic that tells them from real points.

    Args:
        target: The source of real points, which has `sample(count, device)`.
        width: The hidden width of both networks.
        latents: How many random numbers the generator makes a point from.
        penalty: The weight of a penalty on the critic's gradient at real points, which keeps training
            stable (Mescheder et al., 2018).
    """

    def __init__(self, target: Any, width: int = 128, latents: int = 2, penalty: float = 0.02) -> None:
        super().__init__()
        self.target, self.latents, self.penalty = target, latents, penalty
        self.generator = perceptron(latents, width, 2)
        self.critic = perceptron(2, width, 1)

    def generate(self, count: int) -> Tensor:
        """Return `count` points that the generator makes from random noise."""
        return self.generator(torch.randn(count, self.latents, device=next(self.parameters()).device))

    def critic_loss(self, count: int) -> dict[str, Tensor]:
        """Return the critic's loss terms on `count` real and `count` generated points. labrig sums them."""
        with torch.no_grad():
            fake = self.generate(count)
        real = self.target.sample(count, fake.device).requires_grad_()
        real_logits = self.critic(real)
        (gradient,) = torch.autograd.grad(real_logits.sum(), real, create_graph=True)
        return {
            "real": softplus(-real_logits).mean(),
            "made": softplus(self.critic(fake)).mean(),
            "penalty": self.penalty * gradient.square().sum(1).mean(),
        }

    def generator_loss(self, count: int) -> Tensor:
        """Return a loss that is low if the critic takes `count` generated points for real ones."""
        return softplus(-self.critic(self.generate(count))).mean()

    def forward(self, batch: int, training: bool = True) -> Any:
        """Return `batch` generated points as the prediction, after the generator's loss if training."""
        pred = {"points": self.generate(batch)}
        return (self.generator_loss(batch), pred) if training else pred


class AdversarialTrainer(labrig.Trainer):
    """A Trainer that updates the critic and then the generator in each step."""

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return an optimizer for each network, both as `train.scheduler` in the file describes them."""
        create = self.settings.scheduler.create_optimizer
        return {"critic": create(self.model.critic), "generator": create(self.model.generator)}

    def train_step(self, batches: list[int]) -> None:
        """Update the critic, and then the generator. With no dataset, each batch is a number of points."""
        self.optimize(batches, self.model.critic_loss, "critic")
        self.optimize(batches, self.model.generator_loss, "generator")
