"""The paper's construction: the symmetric root of S, times a random rotation. All in float64.

Eigenvectors of repeated eigenvalues differ from solver to solver, but the symmetric root does not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import sum_type
from ..errors import FrameError
from ..tables.mapping import Mapping
from ..tables.tree import Branches
from ..taxonomy import Taxonomy
from ..taxonomy.tree import Floats, Ints
from . import limits
from .arguments import for_each_frame
from .limits import HOST, Size
from .matrix import matrix_floor
from .rotation import random_rotation
from .storage import Record


@dataclass(frozen=True, eq=False)
class Problem:
    """One frame to solve, with its classes in groups of sibling leaves.

    Within a group, every vector that sums to 0 is an eigenvector of S, with the leaves' weight as its
    eigenvalue. What is left for the solver is S between the groups' unit indicator vectors.
    Without a tree, each class is a group.
    """

    taxonomy: Taxonomy
    mapping: Mapping
    s_min: float | None  # settled for a tree; for a matrix it is still as the caller gave it
    dim: int
    seed: int
    group: Ints  # [classes]
    leaf_weight: Floats  # [groups]; it cancels for a group of one

    @classmethod
    def of(cls, taxonomy: Taxonomy, mapping: Mapping, s_min: float | None, dim: int, seed: int) -> Problem:
        """Takes time and memory linear in the classes."""
        count = taxonomy.num_classes
        if not taxonomy.is_tree:
            return cls(taxonomy, mapping, s_min, dim, seed, np.arange(count), np.zeros(count))
        nodes = Branches.of(taxonomy.tree)
        s_min = nodes.floor(mapping, s_min)
        hosts = np.flatnonzero(nodes.leaves)
        group = np.repeat(np.arange(len(hosts)), nodes.leaves[hosts])[taxonomy.tree.positions]
        return cls(taxonomy, mapping, s_min, dim, seed, group, nodes.weights(mapping, s_min)[1][hosts])

    @property
    def size(self) -> Size:
        return Size(len(self.group), self.dim, len(self.leaf_weight), self.taxonomy.is_tree)

    def settled(self, device: torch.device) -> Problem:
        if self.taxonomy.is_tree:
            return self
        return replace(self, s_min=matrix_floor(self.taxonomy, self.mapping, self.s_min, device))

    def fill(self, out: Tensor) -> None:
        """Write S between the groups."""
        assert self.s_min is not None
        _, first_labels, counts = np.unique(self.group, return_index=True, return_counts=True)
        labels, lengths = torch.from_numpy(first_labels), torch.from_numpy(np.sqrt(counts))
        height = self.taxonomy.height
        for rows in row_chunks(len(labels), len(self.group)):
            relative = self.taxonomy.distance_matrix(labels[rows])[:, labels] / height
            out[rows] = self.mapping.similarity(relative, self.s_min) * lengths[rows, None] * lengths
        out.diagonal().copy_(torch.from_numpy(counts - (counts - 1) * self.leaf_weight))

    def record(self, root: Tensor, rotation: Tensor, dtype: torch.dtype) -> Record:
        """The frame ``sqrt(S) @ rotation``, given the root of S between the groups, which is overwritten."""
        group, own, lengths = (
            torch.from_numpy(values).to(root.device)
            for values in (self.group, np.sqrt(self.leaf_weight), np.sqrt(np.bincount(self.group)))
        )
        root.diagonal().sub_(own)
        # Unlike `index_add_`, this adds in a fixed order on CUDA too.
        sums = rotation.new_zeros(len(own), self.dim).index_put_((group,), rotation, accumulate=True)
        shared = root.div_(lengths).div_(lengths[:, None]) @ sums
        vectors = torch.empty(rotation.shape, dtype=sum_type(dtype), device=HOST)
        for rows in row_chunks(*rotation.shape):
            vectors[rows] = shared[group[rows]].addcmul_(own[group[rows], None], rotation[rows])
        gamma = self.mapping.gamma
        return Record("eigen", self.taxonomy, gamma, self.s_min, self.seed, vectors=vectors.numpy())


def solve(problems: Sequence[Problem], device: torch.device, dtype: torch.dtype) -> list[Record]:
    """Eigenproblems of one size share solver calls, and frames of one shape and seed share a rotation."""
    remedy = "use method='tree', whose memory is linear in the classes"
    if not all(problem.taxonomy.is_tree for problem in problems):
        remedy = f"cluster the distances into a tree and {remedy}"
    spare = limits.check_limits([problem.size for problem in problems], device, dtype, remedy)
    solver = limits.solver_device(device)
    problems = for_each_frame(lambda problem: problem.settled(solver), problems)

    records: dict[Problem, Record] = {}
    rotations: dict[tuple[int, int, int], Tensor] = {}  # the latest only
    for batch in _batches(problems, spare, solver):
        roots = _symmetric_roots(batch, solver)
        for index, problem in enumerate(batch):
            if (key := _rotation_key(problem)) not in rotations:
                rotations.clear()
                rotations[key] = random_rotation(*key, solver)
            records[problem] = problem.record(roots[index], rotations[key], dtype)
        del roots
    return [records[problem] for problem in problems]


def _rotation_key(problem: Problem) -> tuple[int, int, int]:
    return problem.seed, len(problem.group), problem.dim


def _batches(problems: Iterable[Problem], spare: float, device: torch.device) -> Iterable[list[Problem]]:
    ordered = sorted(problems, key=lambda problem: (problem.size.solver_rows, _rotation_key(problem)))
    for rows, run in itertools.groupby(ordered, key=lambda problem: problem.size.solver_rows):
        while batch := list(itertools.islice(run, limits.batch_length(rows, spare, device))):
            yield batch


def _symmetric_roots(batch: list[Problem], device: torch.device) -> Tensor:
    rows = batch[0].size.solver_rows
    matrices = torch.empty(len(batch), rows, rows, dtype=torch.float64, device=device)
    for problem, matrix in zip(batch, matrices):
        problem.fill(matrix)
    probe = torch.arange(1, rows + 1, dtype=torch.float64, device=device).square().sin()[:, None]
    expected = matrices @ probe
    values, vectors = torch.linalg.eigh(matrices)
    # S is known to be positive definite, so a value below 0 is rounding.
    half = vectors.mul_(values.clamp_min(0).pow(0.25)[:, None, :])
    roots = torch.matmul(half, half.mT, out=matrices)
    # A solver can fail on a large problem without saying so.
    error = (roots @ (roots @ probe) - expected).norm(dim=(1, 2)) / (values[:, -1].abs() * probe.norm())
    if not (error < 1e-9).all():
        raise FrameError(
            f"the eigensolver on {device} gave a wrong result for {rows:,} rows (relative error "
            f"{error.max():.1g}): build the frame on another device and move it, or use method='tree'"
        )
    return roots


def simplex_vectors(count: int, dim: int, seed: int, device: torch.device, dtype: torch.dtype) -> np.ndarray:
    """`count` unit vectors with all cosines ``-1 / (count - 1)``, which span count - 1 dimensions."""
    limits.check_limits([Size(count, dim, 0)], device, dtype, "use build_frame with method='tree'")
    rotation = random_rotation(seed, count - 1, dim, limits.solver_device(device))
    # Append a zero row, and apply the reflection that swaps the last axis with the all-ones direction.
    total, scale = rotation.sum(0), math.sqrt(count / (count - 1))
    vectors = torch.empty(count, dim, dtype=sum_type(dtype), device=HOST)
    vectors[:-1] = rotation.sub_(total / (count - math.sqrt(count))).mul_(scale)
    vectors[-1] = total * (scale / math.sqrt(count))
    return vectors.numpy()
