"""A score for generated images, for the GAN and diffusion recipes."""

import torch
from torch.nn.functional import avg_pool2d


def simple_features(images: torch.Tensor) -> torch.Tensor:
    """The brightness of each 4x4 patch, and its contrast, which tells blur and noise apart."""
    images = images.float()
    brightness = avg_pool2d(images, 4)
    contrast = (avg_pool2d(images.square(), 4) - brightness.square()).clamp(min=0).sqrt()
    return torch.cat([brightness, contrast], 1).flatten(1)


def frechet_distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """The squared distance between two Gaussians, each fitted to a set of rows."""
    first, second = first.double(), second.double()
    a, b = first.T.cov(), second.T.cov()
    shared = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + (a + b).trace() - 2 * shared)
