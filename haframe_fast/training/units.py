"""Features in small units. The epsilon of a head's BatchNorm would drown them, so training raises them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..heads import Head

LEAST_SPREAD = 0.01


def input_scale(features: Tensor) -> Tensor:
    """A factor for each column: 1, or what brings its standard deviation to `LEAST_SPREAD` or more."""
    spread = features.std(0).float()
    # An embedding may have a few dead columns, under 1% of all, which hold nothing but rounding errors.
    is_dead = spread < (1e-5 * spread.quantile(0.01, interpolation="lower")).clamp(min=1e-30)
    common = 1 / spread.max() if spread.max() < LEAST_SPREAD else 1  # which keeps the columns' proportions
    return (LEAST_SPREAD / spread).clamp(min=common).masked_fill(is_dead, 1)


@torch.no_grad()
def take_in_scale(head: Head, scale: Tensor) -> None:
    """Make a head that was trained on ``inputs * scale`` give the same from the inputs."""
    if isinstance(head.projection, nn.Linear):
        head.projection.weight.mul_(scale)
    else:
        head.norm.weight.mul_(scale)
        head.norm.get_buffer("running_mean").div_(scale)
