"""A diffusion model that predicts the velocity, on a cosine schedule. Images run from -1 to 1."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu

from evenstep_lab.frechet import frechet_distance, simple_features

TIME_FEATURES = 16


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.time = nn.GroupNorm(4, width), nn.Linear(TIME_FEATURES, width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, features: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        hidden = self.first(silu(self.norm(features))) + self.time(time)[..., None, None]
        return features + self.second(silu(hidden))


class Denoiser(nn.Module):
    """A U-Net with two levels, at a half and a quarter of the image's side.

    Args:
        width: The channels of the upper level. The lower has twice as many.
    """

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.enter = nn.Conv2d(1, width, 4, 2, 1)
        self.down = nn.Conv2d(width, 2 * width, 2, 2)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.leave = nn.Sequential(nn.Conv2d(width, 4, 3, padding=1), nn.PixelShuffle(2))
        self.blocks = nn.ModuleList(_Block(scale * width) for scale in (1, 2, 2, 1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, noisy: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        time = (angles.view(-1, 1) * torch.arange(TIME_FEATURES, device=angles.device)).cos()
        upper = self.blocks[0](self.enter(noisy), time)
        lower = self.blocks[2](self.blocks[1](self.down(upper), time), time)
        return self.leave(self.blocks[3](upper + self.up(lower), time))


class Diffusion:
    """Learns to undo `cos(angle) * image + sin(angle) * noise`. Reports a Fréchet distance.

    Args:
        sampling_steps: The number of DDIM steps from noise to an image.
    """

    # The average is what is sampled from, so it is what `best.pt`, `load` and `export` go by.
    best_metric, best_mode = "val/ema/frechet", "min"

    def __init__(self, sampling_steps: int = 10) -> None:
        self.sampling_steps = sampling_steps

    def loss(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, int]:
        images = batch[0]
        noise = torch.randn_like(images)
        angles = torch.rand(len(images), 1, 1, 1, device=images.device) * torch.pi / 2
        noisy = angles.cos() * images + angles.sin() * noise
        velocity = angles.cos() * noise - angles.sin() * images
        return (model(noisy, angles) - velocity).square().mean((1, 2, 3)).sum(), len(images)

    def sample(self, model: nn.Module, noisy: torch.Tensor) -> torch.Tensor:
        angles = torch.linspace(torch.pi / 2, 0, self.sampling_steps + 1, device=noisy.device)
        for now, then in pairwise(angles):
            velocity = model(noisy, now.expand(len(noisy)))
            images = (now.cos() * noisy - now.sin() * velocity).clamp(-1, 1)
            noise = (noisy - now.cos() * images) / now.sin()
            noisy = then.cos() * images + then.sin() * noise
        return noisy

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        fakes = self.sample(model, torch.randn_like(batch[0]))
        features = {"real": simple_features(batch[0]), "fake": simple_features(fakes)}
        return {"loss": self.loss(model, batch)[0], **features}

    def metrics(self, outputs: dict[str, torch.Tensor]) -> dict[str, float]:
        return {"frechet": frechet_distance(outputs["real"], outputs["fake"])}

    def draw(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Samples from the same noise each time, so that the pictures can be compared."""
        noise = torch.randn(64, *batch[0].shape[1:], generator=torch.Generator().manual_seed(0))
        return (self.sample(model, noise.to(batch[0].device)) + 1) / 2
