"""A generative adversarial network. Images run from -1 to 1."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import softplus

from evenstep_lab.frechet import frechet_distance, simple_features


class GAN(nn.Module):
    """A convolutional generator of 28x28 images, and its critic.

    Args:
        latent: The length of the noise that becomes an image.
        width: The channels at 14x14. At 7x7 there are twice as many.
    """

    def __init__(self, latent: int = 32, width: int = 16) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(
            *(nn.Linear(latent, 2 * width * 49), nn.Unflatten(1, (2 * width, 7, 7))),
            *(nn.GroupNorm(4, 2 * width), nn.ReLU()),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.GroupNorm(4, width), nn.ReLU()),
            *(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2), nn.Tanh()),
        )
        self.critic = nn.Sequential(
            *(nn.Conv2d(1, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.LeakyReLU(0.2), nn.Flatten()),
            *(nn.Linear(2 * width * 49, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1)),
        )

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        return self.generator(noise)


class Adversarial:
    """The non-saturating GAN loss, with a phase for each network. Reports a Fréchet distance."""

    best_metric, best_mode = "val/frechet", "min"

    def __init__(self) -> None:
        self.phases = {"critic": self.critic_loss, "generator": self.generator_loss}

    def noise(self, model: Any, images: torch.Tensor) -> torch.Tensor:
        return torch.randn(len(images), model.latent, device=images.device)

    def critic_loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, int]:
        images = batch[0]
        fakes = model(self.noise(model, images))
        real, fake = model.critic(torch.cat([images, fakes])).chunk(2)
        return (softplus(-real) + softplus(fake)).sum(), len(images)

    def generator_loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, int]:
        fakes = model(self.noise(model, batch[0]))
        return softplus(-model.critic(fakes)).sum(), len(fakes)

    def evaluate(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        fakes = model(self.noise(model, batch[0]))
        return {"real": simple_features(batch[0]), "fake": simple_features(fakes)}

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        return {"frechet": frechet_distance(outputs["real"], outputs["fake"])}

    def draw(self, model: Any, batch: Any) -> torch.Tensor:
        """Samples from the same noise each time, so that the pictures can be compared."""
        noise = torch.randn(64, model.latent, generator=torch.Generator().manual_seed(0))
        return (model(noise.to(batch[0].device)) + 1) / 2
