"""The collectives of a sharded layer.

The ranks along the mesh's class dimension form a *team*, which shares its rows and splits the classes.
The other dimensions hold copies of that team with other rows.

Every backward here is the plain transpose, so a rank's input gets the gradient of the sum of all ranks'
objectives. Data parallelism then divides a backbone's by the ranks, and `averaged` does so for the shard.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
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
    """One call's view of the mesh. `meet` comes first, and sets `counts` and `chunk_size`."""

    def __init__(self, mesh: DeviceMesh, class_dim: int, device: torch.device) -> None:
        self.team, self.size, self.device = mesh.get_group(class_dim), mesh.size(), device
        self.index = mesh.get_local_rank(class_dim)
        self._copies = [mesh.get_group(dim) for dim in reversed(range(mesh.ndim)) if dim != class_dim]
        self.met = False

    def meet(
        self,
        call: str,
        rows: int = 0,
        wants_grad: bool = False,
        chunk_size: int = 0,
        error: Exception | None = None,
    ) -> bool:
        """Share the row counts and the least chunk size, and say whether any rows want a gradient.

        If one rank brings an `error`, or describes its `call` differently, all of them raise.
        """
        self.met = True
        own = [rows, wants_grad, chunk_size, zlib.crc32(call.encode()), error is not None]
        header = torch.tensor(own, device=self.device)
        for group in (self.team, *self._copies):
            header = _stack(header, group)
        counts, all_want_grad, chunk_sizes, calls, errors = header.cpu().unbind(-1)
        if errors.any() or len(calls.unique()) > 1:
            self._fail(call, error)
        # The rows that each member of each group brings, from the outermost group inwards.
        self._copy_counts: list[list[int]] = []
        for group in reversed(self._copies):
            self._copy_counts.insert(0, counts.flatten(1).sum(1).tolist())
            counts = counts[group.rank()]
        self.counts, self.chunk_size = counts.tolist(), int(chunk_sizes.min())
        return bool(all_want_grad.any())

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

    def join(self, values: Tensor, counts: Sequence[int]) -> Tensor:
        """The team's `values`, of these lengths, one after the other."""
        return _join(values, counts, self.team)

    def team_sum(self, values: Tensor) -> Tensor:
        """In place, as the next two."""
        dist.all_reduce(values, group=self.team)
        return values

    def copies_sum(self, values: Tensor) -> Tensor:
        for group in self._copies:
            dist.all_reduce(values, group=group)
        return values

    def mesh_sum(self, values: Tensor) -> Tensor:
        return self.copies_sum(self.team_sum(values))

    def team_rows(self, values: Tensor) -> Tensor:
        """The rows of the whole team, from each rank's own."""

        def scatter(grad: Tensor) -> Tensor:
            return self.to_owners(grad, self.counts).sum(0)

        return _LinearMap.apply(values, lambda own: self.join(own, self.counts), scatter)

    def all_rows(self, values: Tensor) -> tuple[Tensor, slice]:
        """The rows of the whole mesh, from the team's, and where the team's lie among them."""
        start, length = 0, len(values)
        for group, counts in zip(self._copies, self._copy_counts):
            values, start = _join(values, counts, group), start + sum(counts[: group.rank()])
        return values, slice(start, start + length)

    def averaged(self, parameter: Tensor) -> Tensor:
        """`parameter`, whose gradient becomes that of the mean of the ranks' objectives."""

        def average(grad: Tensor) -> Tensor:
            return self.copies_sum(grad.contiguous()).div_(self.size)  # no one else holds `grad`

        return _LinearMap.apply(parameter, lambda values: values.view_as(values), average)

    def counts_within(self, chunk: slice) -> tuple[list[int], slice]:
        """How many rows each rank has in a chunk of the team's rows, and which of this rank's those are."""
        edges = list(accumulate(self.counts, initial=0))
        counts = [max(0, min(end, chunk.stop) - max(begin, chunk.start)) for begin, end in pairwise(edges)]
        first = max(0, chunk.start - edges[self.index])
        return counts, slice(first, first + counts[self.index])

    def to_owners(self, values: Tensor, counts: list[int]) -> Tensor:
        """From values for the team's rows to [ranks, own rows, ...]: what each rank had for this one."""
        own = [counts[self.index]] * len(counts)
        result = values.new_empty(sum(own), *values.shape[1:])
        dist.all_to_all_single(result, values.contiguous(), own, counts, self.team)
        return result.reshape(len(counts), own[0], *values.shape[1:])

    def to_shares(self, values: Tensor, part_counts: list[int]) -> Tensor:
        """From [rows, own parts, fields] to [all parts, share, fields]. Zeros fill up the shares."""
        ranks, (rows, parts, fields) = len(part_counts), values.shape
        share = -(-rows // ranks)
        if ranks * share > rows:
            values = F.pad(values, (0, 0, 0, 0, 0, ranks * share - rows))
        sent = values.view(ranks, share, parts, fields).transpose(1, 2).contiguous()
        result = values.new_empty(sum(part_counts), share, fields)
        dist.all_to_all_single(result, sent, part_counts, [1] * ranks, self.team)
        return result

    def from_shares(self, values: Tensor, part_counts: list[int], rows: int) -> Tensor:
        """The way back."""
        ranks, parts, (_, share, fields) = len(part_counts), part_counts[self.index], values.shape
        result = values.new_empty(ranks, parts, share, fields)
        dist.all_to_all_single(result, values, [1] * ranks, part_counts, self.team)
        return result.transpose(1, 2).contiguous().view(ranks * share, parts, fields)[:rows]

    def split_columns(self, values: Tensor, counts: list[int], bounds: Sequence[int]) -> Tensor:
        """From [own rows, K or more] to [team's rows, own positions]. The first run is the longest."""
        ranks, longest, size = len(counts), bounds[1], bounds[self.index + 1] - bounds[self.index]
        if missing := ranks * longest - values.shape[1]:
            values = F.pad(values, (0, missing))
        sent = values.reshape(len(values), ranks, longest).transpose(0, 1).contiguous()
        result = values.new_empty(sum(counts), longest)
        dist.all_to_all_single(result, sent, counts, [1] * ranks, self.team)
        return result if size == longest else result[:, :size].contiguous()

    def join_columns(self, values: Tensor, bounds: Sequence[int]) -> Tensor:
        """From [team's rows, own positions] to [own rows, K]."""

        def join(values: Tensor) -> Tensor:
            padded = F.pad(values, (0, bounds[1] - values.shape[1]))
            return (
                self.to_owners(padded, self.counts).transpose(0, 1).flatten(1)[:, : bounds[-1]].contiguous()
            )

        return _LinearMap.apply(values, join, lambda grad: self.split_columns(grad, self.counts, bounds))
