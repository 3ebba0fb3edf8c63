"""A model for rows of a table."""

from collections.abc import Sequence

import torch
from torch import nn


class MLP(nn.Module):
    """Linear layers with ReLU and dropout.

    Args:
        num_features: The number of inputs.
        num_classes: The number of outputs.
        target_scale: The mean and standard deviation of a number to predict. The layers then
            learn a standardized number, and the outputs are in the column's own unit.
        width: The size of each hidden layer.
        depth: The number of hidden layers. 0 is linear or logistic regression.
        dropout: The dropout probability after each hidden layer.
    """

    target_scale: torch.Tensor

    def __init__(
        self,
        num_features: int,
        num_classes: int,
        target_scale: Sequence[float] = (0.0, 1.0),
        width: int = 128,
        depth: int = 2,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        sizes = [num_features, *[width] * depth]
        self.layers = nn.Sequential()
        for size in sizes[:-1]:
            self.layers.extend([nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout)])
        self.layers.append(nn.Linear(sizes[-1], num_classes))
        self.register_buffer("target_scale", torch.tensor(target_scale, dtype=torch.float32))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layers(inputs).float() * self.target_scale[1] + self.target_scale[0]
