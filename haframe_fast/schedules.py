"""Schedules for alpha, the weight of the cosine term. The loss's beta follows as ``1 - alpha``."""

from __future__ import annotations

import math

from ._core.checks import as_real

__all__ = ["NAMES", "scheduled_alpha"]

NAMES = ("linear-increase", "linear-decrease", "cosine", "cosine-linear-increase", "cosine-linear-decrease")


def scheduled_alpha(
    schedule: str | float, epoch: float, epochs: float | None = None, *, period: float | None = None
) -> float:
    """Alpha at `epoch` t of `epochs` T, to assign to ``criterion.alpha``.

    Args:
        schedule: A constant, as a number or as text, or a name. With
            ``w = (1 - cos(2 pi t / period)) / 2``, "linear-increase" gives ``t / T``, "cosine" ``w``, and
            "cosine-linear-increase" ``w t / T``. "linear-decrease" and "cosine-linear-decrease" give
            1 minus their increase.
        epoch: Counted from 0. It may be a fraction.
        epochs: Needed by the linear schedules.
        period: In epochs; needed by the cosine schedules.

    Examples:
        >>> import haframe_fast as hf
        >>> hf.schedules.scheduled_alpha("linear-decrease", 2, 8)
        0.75
    """
    if not isinstance(schedule, str) or schedule not in NAMES:
        return _constant(schedule)
    now, share = as_real("epoch", epoch), 1.0
    if not 0 <= now < math.inf:
        raise ValueError(f"expected epoch to be finite and at least 0, got {epoch}")
    if "cosine" in schedule:
        share = (1 - math.cos(2 * math.pi * now / _length("period", period, schedule))) / 2
    if "linear" in schedule:
        total = _length("epochs", epochs, schedule)
        if now > total:
            raise ValueError(f"expected epoch between 0 and epochs={epochs}, got {epoch}")
        share *= now / total
    return 1 - share if schedule.endswith("decrease") else share


def _constant(schedule: str | float) -> float:
    try:
        alpha = float(schedule) if isinstance(schedule, str) else as_real("schedule", schedule)
    except ValueError:
        raise ValueError(f"expected schedule to be a number or one of {NAMES}, got {schedule!r}") from None
    if not 0 <= alpha < math.inf:
        raise ValueError(f"expected a constant alpha to be finite and at least 0, got {schedule}")
    return alpha


def _length(name: str, value: float | None, schedule: str) -> float:
    if value is None:
        raise ValueError(f"the schedule {schedule!r} needs {name}")
    if not 0 < (length := as_real(name, value)) < math.inf:
        raise ValueError(f"expected {name} to be finite and greater than 0, got {value}")
    return length
