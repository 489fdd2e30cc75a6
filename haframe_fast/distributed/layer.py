"""A `FrameLinear` whose parameters are split by position among the ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import Shard as Split

from .. import backends
from .._core.tensors import no_autocast, sum_type
from ..errors import FrameError
from ..frame import TreeFrame
from ..interface.backend import Call, LossOptions
from ..loss.linear import FrameLinear, TopK
from ..ops.ancestors import check_labels, label_weights
from ..ops.chunks import Job, Linear, default_chunk_size, even_chunks
from ..ops.dispatch import refuse_dtensors
from .frames import require_one_frame
from .loss import Exchange, pass_type
from .ranks import Ranks
from .shard import Shard, split_positions
from .trial import checked_steps


def shard_layer(layer: FrameLinear, mesh: DeviceMesh, mesh_dim: int | str) -> FrameLinear:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, got {type(mesh).__name__}: make one with init_device_mesh")
    if type(layer) is not FrameLinear:
        raise TypeError(f"expected a FrameLinear that is not sharded yet, got {type(layer).__name__}")
    dims: dict[int | str, int] = {name: dim for dim, name in enumerate(mesh.mesh_dim_names or ())}
    dims |= {dim: dim % mesh.ndim for dim in range(-mesh.ndim, mesh.ndim)}
    if (class_dim := dims.get(mesh_dim)) is None:
        raise ValueError(f"expected mesh_dim to be one of {list(dims)}, got {mesh_dim!r}")
    require_one_frame(layer.frame, mesh.get_all_groups())
    if not isinstance(layer.frame, TreeFrame):
        raise FrameError(
            "only a tree frame can be sharded, since each logit of a dense frame needs every feature: "
            "build the frame with method='tree'"
        )
    on_meta = layer.feature_weight.is_meta
    placements = [Split(0) if dim == class_dim else Replicate() for dim in range(mesh.ndim)]
    for name, parameter in list(layer.named_parameters(recurse=False)):
        shard: Any = distribute_tensor(parameter.detach(), mesh, placements)
        shard = torch.empty_like(shard, device=mesh.device_type) if on_meta else shard.clone()
        setattr(layer, name, nn.Parameter(shard, parameter.requires_grad))
    layer.__class__ = ShardedFrameLinear
    device = layer.feature_weight.device
    layer.frame.to_empty(device=device)  # which loses nothing, and also serves a frame on the meta device
    layer.criterion.to(device)
    if on_meta:
        layer.reset_parameters()
    return layer


class ShardedFrameLinear(FrameLinear):
    """What `shard_classes` turns a `FrameLinear` into. Every rank of the mesh must make each call."""

    _ranks: Ranks  # during a call

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._together():
            return super().forward(*args, **kwargs)

    @torch.compiler.disable
    def top_k(self, *args: Any, **kwargs: Any) -> TopK:
        with self._together():
            return super().top_k(*args, **kwargs)

    @torch.no_grad()
    def _draw_parameters(self) -> None:
        """Each shard has a stream of its own, which the data-parallel copies share."""
        ranks, device = self._new_ranks(), self.feature_weight.device
        seed = int(ranks.mesh_sum(torch.randint(2**40, (), device=device)))
        generator = torch.Generator(device).manual_seed(seed + ranks.index)
        bound = 1 / math.sqrt(self.in_features)
        for parameter in self._parameters.values():
            if isinstance(parameter, DTensor):
                parameter.to_local().uniform_(-bound, bound, generator=generator)

    def _new_ranks(self) -> Ranks:
        weight: Any = self.feature_weight
        return Ranks(weight.device_mesh, weight.placements.index(Split(0)), weight.device)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """An error that one rank finds in its arguments reaches the others, which would wait for it."""
        self._ranks = self._new_ranks()
        try:
            yield
        except Exception as error:
            if not self._ranks.met:
                self._ranks.meet("", error=error)
            raise
        finally:
            del self._ranks

    def _shard(self, device: torch.device) -> Shard:
        tables: Any = self.frame.tables
        bounds = split_positions(self.out_features, self._ranks.team.size())
        return tables.layout(Shard, bounds, self._ranks.index, device)

    def _start(self, hidden: Tensor, call: str, shard: Shard, dtype: torch.dtype) -> Linear:
        """Meet the ranks, and agree on chunks of `dtype`. It gives the team's rows and this shard."""
        refuse_dtensors(hidden)
        ranks, rows, with_grad = self._ranks, hidden.reshape(-1, self.in_features), torch.is_grad_enabled()
        trained = [name for name, each in self.named_parameters(recurse=False) if each.requires_grad]
        call += (
            f" of {rows.dtype} in {self._product_type(hidden)} (frame {self.frame.tables.key[:8]}, "
            f"chunk_size={self.chunk_size}, grad_enabled={with_grad}, training {trained})"
        )
        chunk_size = self.chunk_size or default_chunk_size(shard.bounds[1], dtype, rows.device)
        any_wants_grad = ranks.meet(call, len(rows), rows.requires_grad and with_grad, chunk_size)
        if any_wants_grad and not rows.requires_grad:
            rows = rows.detach().requires_grad_()  # the others need this rank's share of their gradient
        weight: Any = self.feature_weight
        bias: Any = self.feature_bias
        local_weight = ranks.averaged(weight.to_local())
        local_bias = None if bias is None else ranks.averaged(bias.to_local())
        return Linear(ranks.team_rows(rows), local_weight, local_bias)

    def _logits(self, hidden: Tensor) -> Tensor:
        shard = self._shard(hidden.device)
        linear = self._start(hidden, "logits", shard, hidden.dtype)
        features = self._ranks.join_columns(F.linear(*linear), shard.bounds)
        return self.frame(features, backend=self.backend).reshape(*hidden.shape[:-1], self.out_features)

    def _job(self, hidden: Tensor, target: Tensor) -> tuple[Linear, Job]:
        dtype, call = self._product_type(hidden), self._call(hidden, target)
        shard = self._shard(hidden.device)
        refuse_dtensors(target)
        options, soft = call.options, call.target.is_floating_point()
        if options.partial_labels and self.frame.tables.ancestor_runs is not None:
            raise ValueError(
                "the sharded layer takes no ancestor labels where nodes have several parents: "
                'use a FrameLinear, or read the taxonomy with multiple_parents="deepest"'
            )
        if options.draws is not None:
            raise ValueError("a sharded layer gives only the exact gradient: set layer.draws = None")
        if options.margin:
            raise ValueError("a sharded layer takes no margin: set layer.margin = 0")
        if not soft:
            check_labels(call._replace(target=call.target.cpu()))  # on the host, to tell the other ranks
        term_weights = call.term_weights.clone()  # alpha may be assigned before backward
        call = call._replace(weight=label_weights(call), term_weights=term_weights)
        steps = checked_steps(shard, call, pass_type(dtype))
        settings = (
            f"{'probabilities' if soft else 'labels'}, alpha={self.alpha}, beta={self.beta}, "
            f"{options._replace(backend='auto', may_fall_back=True)}, "  # each rank may have its own back end
            f"weights summing to {None if call.weight is None else format(float(call.weight.sum()), '.4g')}"
        )
        linear = self._start(hidden, f"the loss ({settings})", shard, dtype)
        return linear, Job(call, dtype, self._ranks.chunk_size, Exchange(self._ranks, steps, dtype))

    def _top_k(self, rows: Tensor, k: int) -> TopK:
        dtype, ranks, shard = self._product_type(rows), self._ranks, self._shard(rows.device)
        wide = sum_type(dtype)
        backend = backends.choose(self.backend, rows.device, wide, False)
        options = LossOptions(need_logits=True, backend=backend, may_fall_back=self.backend == "auto")
        no_labels, no_terms = rows.new_empty(0, dtype=torch.int64), rows.new_zeros(2, dtype=torch.float64)
        steps = checked_steps(shard, Call(self.frame.tables, no_labels, None, no_terms, options), wide)
        hidden, weight, bias = self._start(rows, f"top_k (k={k})", shard, wide)
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        log_p = hidden.new_full((len(hidden), k), -math.inf, dtype=wide)
        labels = hidden.new_zeros(len(hidden), k, dtype=torch.int64)
        found, join = min(k, shard.size), partial(ranks.join, counts=shard.top.part_counts)
        with no_autocast(hidden.device):
            for chunk in even_chunks(len(hidden), ranks.chunk_size):
                features = F.linear(hidden[chunk], weight, bias).to(wide)
                best, places = steps.log_probabilities(features, join).topk(found)
                log_p[chunk, :found], labels[chunk, :found] = best, shard.labels[places]
        log_p, labels = (
            ranks.to_owners(each, ranks.counts).transpose(0, 1).flatten(1) for each in (log_p, labels)
        )
        best, places = log_p.topk(k)
        return TopK(labels.gather(1, places), best.exp())
