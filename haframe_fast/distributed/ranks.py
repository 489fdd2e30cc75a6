"""The collectives of a sharded layer.

The ranks along the mesh's class dimension form a *team*, which shares its rows and splits the classes.
The other dimensions hold copies of that team with other rows.

Every backward here is the plain transpose, so a rank's input gets the gradient of the sum of all ranks'
objectives. Data parallelism then divides a backbone's by the ranks, and `averaged` does so for the shard.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .frames import gather_objects


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, function: Callable[..., Tensor], transpose: Callable[..., Tensor]
    ) -> Tensor:
        ctx.transpose = transpose
        return function(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(upstream), None, None


def _stack(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    stacked = values.new_empty(group.size(), *values.shape)
    dist.all_gather(list(stacked), values.contiguous(), group)
    return stacked


def _join(values: Tensor, counts: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    padded = values.new_zeros(max(1, *counts), *values.shape[1:])
    padded[: len(values)] = values
    return torch.cat([rows[:count] for rows, count in zip(_stack(padded, group), counts)])


class Ranks:
    """One call's view of the mesh. `meet` comes first, and sets `rows` and `counts`."""

    def __init__(self, mesh: DeviceMesh, class_dim: int, device: torch.device) -> None:
        self.team, self.size, self.device = mesh.get_group(class_dim), mesh.size(), device
        self.index = mesh.get_local_rank(class_dim)
        self._copies = [mesh.get_group(dim) for dim in reversed(range(mesh.ndim)) if dim != class_dim]
        self.met = False

    def meet(
        self, call: str, rows: int = 0, wants_grad: bool = False, error: Exception | None = None
    ) -> bool:
        """Tell each other the row counts, and whether any rank's rows want a gradient.

        If one rank brings an `error`, or describes its `call` differently, all of them raise.
        """
        self.met = True
        header = torch.tensor(
            [rows, wants_grad, zlib.crc32(call.encode()), error is not None], device=self.device
        )
        for group in (self.team, *self._copies):
            header = _stack(header, group)
        header = header.cpu()
        if header[..., 3].any() or len(header[..., 2].unique()) > 1:
            self._fail(call, error)
        counts = header[..., 0]
        # The rows that each member of each group brings, from the outermost group inwards.
        self._copy_counts: list[list[int]] = []
        for group in reversed(self._copies):
            self._copy_counts.insert(0, counts.flatten(1).sum(1).tolist())
            counts = counts[group.rank()]
        self.rows, self.counts = rows, counts.tolist()
        return bool(header[..., 1].any())

    def _fail(self, call: str, error: Exception | None) -> None:
        kinds = (IndexError, TypeError, ValueError, RuntimeError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        own = (dist.get_rank(), call, None if error is None else kind(f"on rank {dist.get_rank()}: {error}"))
        reports = gather_objects(own, [self.team, *self._copies])
        if error is not None:
            raise error
        for _, _, theirs in reports:
            if theirs is not None:
                raise theirs
        first, other = reports[0], next(report for report in reports if report[1] != reports[0][1])
        raise ValueError(
            f"every rank must make the same call of a sharded layer, but rank {first[0]} has "
            f"{first[1]} and rank {other[0]} has {other[1]}"
        )

    def stack(self, values: Tensor) -> Tensor:
        """The team's `values`, which have one shape."""
        return _stack(values, self.team)

    def add_up(self, values: Tensor, team: bool = True) -> Tensor:
        """The sum over the mesh, or without `team` over the copies alone, in place."""
        for group in [self.team] * team + self._copies:
            dist.all_reduce(values, group=group)
        return values

    def team_rows(self, values: Tensor) -> Tensor:
        """The rows of the whole team, from each rank's own."""

        def scatter(grad: Tensor) -> Tensor:
            return self.to_owners(grad, self.counts).sum(0)

        return _LinearMap.apply(values, lambda own: _join(own, self.counts, self.team), scatter)

    def all_rows(self, values: Tensor) -> tuple[Tensor, slice]:
        """The rows of the whole mesh, from the team's, and where the team's lie among them."""
        start, length = 0, len(values)
        for group, counts in zip(self._copies, self._copy_counts):
            values, start = _join(values, counts, group), start + sum(counts[: group.rank()])
        return values, slice(start, start + length)

    def averaged(self, parameter: Tensor) -> Tensor:
        """`parameter`, whose gradient becomes that of the mean of the ranks' objectives."""

        def average(grad: Tensor) -> Tensor:
            return self.add_up(grad.contiguous(), team=False).div_(self.size)  # no one else holds `grad`

        return _LinearMap.apply(parameter, lambda values: values.view_as(values), average)

    def counts_within(self, chunk: slice) -> tuple[list[int], slice]:
        """How many rows each rank has in a chunk of the team's rows, and which of this rank's those are."""
        edges = torch.tensor([0, *self.counts], device="cpu").cumsum(0)
        counts, start = edges.clamp(chunk.start, chunk.stop).diff().tolist(), int(edges[self.index])
        first = max(0, chunk.start - start)
        return counts, slice(first, first + counts[self.index])

    def to_owners(self, values: Tensor, counts: list[int]) -> Tensor:
        """From values for the team's rows to [ranks, own rows, ...]: what each rank had for this one."""
        own = [counts[self.index]] * len(counts)
        result = values.new_empty(sum(own), *values.shape[1:])
        dist.all_to_all_single(result, values.contiguous(), own, counts, self.team)
        return result.reshape(len(counts), own[0], *values.shape[1:])

    def from_owners(self, values: Tensor, counts: list[int]) -> Tensor:
        """The way back: from [ranks, own rows, ...] to values for the team's rows."""
        result, own = values.new_empty(sum(counts), *values.shape[2:]), [values.shape[1]] * len(counts)
        dist.all_to_all_single(result, values.flatten(0, 1), counts, own, self.team)
        return result

    def split_columns(self, values: Tensor, counts: list[int], bounds: Sequence[int]) -> Tensor:
        """From [own rows, K] to [team's rows, own positions]."""
        runs = [values[:, begin:end].flatten() for begin, end in pairwise(bounds)]
        result = values.new_empty(sum(counts), width := bounds[self.index + 1] - bounds[self.index])
        sizes = [count * width for count in counts], [len(run) for run in runs]
        dist.all_to_all_single(result.view(-1), torch.cat(runs), *sizes, self.team)
        return result

    def join_columns(self, values: Tensor, bounds: Sequence[int]) -> Tensor:
        """From [team's rows, own positions] to [own rows, K]."""

        def join(values: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(values, (0, bounds[1] - values.shape[1]))
            return (
                self.to_owners(padded, self.counts).transpose(0, 1).flatten(1)[:, : bounds[-1]].contiguous()
            )

        return _LinearMap.apply(values, join, lambda grad: self.split_columns(grad, self.counts, bounds))
