"""The floor `s_min` of distances that no tree gives, from one Cholesky factorisation."""

from __future__ import annotations

import math

import torch

from .._core.blocks import row_chunks
from ..errors import FrameError
from ..tables.mapping import MARGIN, Mapping, check_floor, floor_range, lowest_grid_floor
from ..taxonomy import Taxonomy
from .limits import HOST

SMALLEST_PIVOT = 1e-12  # the squared distance of a class vector from the plane of those before it


def matrix_floor(taxonomy: Taxonomy, mapping: Mapping, s_min: float | None, device: torch.device) -> float:
    """`s_min` if it gives a frame, or the paper's choice for None."""
    radius, placed = _squared_radius(taxonomy, mapping, device)
    if placed < taxonomy.num_classes:
        raise FrameError(
            f"these distances give no frame with {_setting(mapping)}, since S is not positive definite at "
            f"any s_min: no vectors have the cosines asked of class {taxonomy.classes[placed]!r} and the "
            f"{placed} before it; {_larger_gamma(taxonomy, mapping, device)}"
        )
    if radius < 1 - MARGIN:
        mass = 1 / (1 - radius)
        if s_min is not None:
            return check_floor(s_min, mass)
        if (lowest := lowest_grid_floor(mass, taxonomy.num_classes)) is not None:
            return lowest
        valid = floor_range(mass)
    elif s_min is not None and s_min < 1 and (1 - s_min) * radius < 1 - MARGIN:
        return s_min
    else:
        valid = f"{1 - 1 / radius:.10g} < s_min < 1"
    tried = "any default s_min" if s_min is None else f"s_min={s_min}"
    raise FrameError(
        f"these distances give no frame with {_setting(mapping)}, since S is not positive definite at "
        f"{tried}: pass an s_min in the valid range {valid}"
    )


def _squared_radius(taxonomy: Taxonomy, mapping: Mapping, device: torch.device) -> tuple[float, int]:
    """Of the sphere through the class vectors at s = 0, and how many classes could be placed.

    A floor s scales all squared distances between the vectors by 1 - s. So a frame exists where the
    differences from the first vector are independent, and the scaled sphere is smaller than the unit one.
    """
    count, height = taxonomy.num_classes, taxonomy.height
    labels = torch.arange(count, device=HOST)
    first = mapping.similarity(taxonomy.distance_matrix(labels[0])[1:] / height, 0.0) - 1
    gram = torch.empty(count - 1, count - 1, dtype=torch.float64, device=device)
    for rows in row_chunks(count - 1, count):
        decay = mapping.similarity(taxonomy.distance_matrix(labels[1:][rows])[:, 1:] / height, 0.0)
        gram[rows] = decay - 1 - first[rows, None] - first
    factor, failed_at = torch.linalg.cholesky_ex(gram)
    factored = int(failed_at) - 1 if failed_at else len(factor)  # `failed_at` counts from 1
    usable = factor.diagonal()[:factored] > math.sqrt(SMALLEST_PIVOT)
    if (placed := 1 + int(usable.cumprod(0).sum())) < count:
        return math.inf, placed
    centre = torch.linalg.solve_triangular(factor, first.to(device)[:, None], upper=False)
    return float(centre.square().sum()), count


def _setting(mapping: Mapping) -> str:
    return "the linear mapping" if mapping.gamma is None else f"gamma={mapping.gamma:g}"


def _larger_gamma(taxonomy: Taxonomy, mapping: Mapping, device: torch.device) -> str:
    """S nears the identity as gamma grows, so some gamma works unless two classes all but coincide."""
    for doublings in range(1, 11):
        gamma = max(mapping.gamma or 0, 0.5) * 2**doublings
        if _squared_radius(taxonomy, Mapping(gamma), device)[0] < 1 - MARGIN:
            return f"the exponential mapping has one at gamma={gamma:g}"
    return "raise gamma, or merge the nearest classes"
