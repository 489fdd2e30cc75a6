"""From distance to similarity: ``S = (1 - s) * decay(d / H) + s``, and the choice of the floor s."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from ..errors import FrameError

Values = TypeVar("Values", np.ndarray, Tensor)

MAPPINGS = ("exponential", "linear")
# S is singular where 1 + s * (mass - 1) is 0. Closer to 0 than this, rounding decides its sign.
MARGIN = 1e-10


@dataclass(frozen=True)
class Mapping:
    """``exp(-gamma * d / H)``, or ``1 - d / H`` where `gamma` is None."""

    gamma: float | None

    @classmethod
    def named(cls, name: str, gamma: float | None) -> Mapping:
        if name not in MAPPINGS:
            raise FrameError(f"expected mapping to be one of {MAPPINGS}, got {name!r}")
        if name == "linear":
            if gamma is not None:
                raise FrameError(f"the linear mapping takes no gamma, got gamma={gamma}")
            return cls(None)
        if gamma is None:
            raise FrameError("gamma must be given, unless mapping='linear'; the paper uses 1 to 5")
        if not 0 < gamma < math.inf:
            raise FrameError(f"gamma must be a finite number greater than 0, got {gamma}")
        return cls(float(gamma))

    def similarity(self, relative: Values, s_min: float) -> Values:
        """S at distances `relative`, given as shares of the greatest distance."""
        if self.gamma is None:
            decay = 1 - relative
        elif isinstance(relative, Tensor):
            decay = (-self.gamma * relative).exp()
        else:
            decay = np.exp(-self.gamma * relative)
        return (1 - s_min) * decay + s_min

    def drop(self, near: np.ndarray, far: np.ndarray, s_min: float) -> np.ndarray:
        """``similarity(near) - similarity(far)``, without cancellation."""
        if self.gamma is None:
            return (1 - s_min) * (far - near)
        return (s_min - 1) * np.exp(-self.gamma * near) * np.expm1(-self.gamma * (far - near))


def lowest_grid_floor(mass: float, num_classes: int) -> float | None:
    """The paper's `s_min`: the lowest of its 100 candidates that leaves S positive definite.

    `mass` is the sum of the entries of the inverse of S at s = 0.
    """
    grid = np.linspace(-1 / (num_classes - 1), -1, 100)
    valid = grid[1 + grid * (mass - 1) > MARGIN]
    return float(valid[-1]) if len(valid) else None


def floor_range(mass: float) -> str:
    return f"{-1 / (mass - 1) if mass > 1 else -math.inf:.10g} < s_min < 1"


def check_floor(s_min: float, mass: float) -> float:
    if not (-math.inf < s_min < 1 and 1 + s_min * (mass - 1) > MARGIN):
        raise FrameError(
            f"s_min={s_min} gives no frame, since S is not positive definite: "
            f"the valid range is {floor_range(mass)}"
        )
    return float(s_min)
