"""The loss of a sharded layer, with the Linear fused in. Each chunk of rows takes two collectives."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import private
from .._core.tensors import no_autocast, sum_type
from ..interface.common import grad_factor
from ..ops.linear import add_product, even_chunks
from ..ops.loss import Call, refuse_second_derivative
from .ranks import Ranks
from .shard import Shard, Targets


class Job(NamedTuple):
    ranks: Ranks
    shard: Shard
    call: Call  # its target is this rank's own
    dtype: torch.dtype  # of the matrix products
    chunk_size: int


def chunk_features(inputs: Tensor, matrix: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
    """The Linear's output in `buffer`. It leaves float16, which could not hold the gradient."""
    out = buffer[: len(inputs)]
    features = (
        torch.mm(inputs, matrix.T, out=out) if bias is None else torch.addmm(bias, inputs, matrix.T, out=out)
    )
    return features.float() if features.dtype == torch.float16 else features


def _run(
    job: Job, leaves: tuple[Tensor, Tensor, Tensor | None], wanted: tuple[bool, ...], factors: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """The team's [rows, 2] losses and weights, and the gradients of the losses' sum with `factors`."""
    ranks, shard, call, dtype, chunk_size = job
    options, soft = call.options, call.target.is_floating_point()
    grads = [
        leaf.new_zeros(leaf.shape, dtype=sum_type(dtype)) if leaf is not None and is_wanted else None
        for leaf, is_wanted in zip(leaves, wanted)
    ]
    hidden_grad, matrix_grad, bias_grad = grads
    hidden, matrix, bias = (
        leaves[0].to(dtype),
        leaves[1].to(dtype),
        None if leaves[2] is None else leaves[2].to(dtype),
    )
    result = hidden.new_empty(len(hidden), 2, dtype=torch.float64)
    factors = result.new_ones(len(hidden)) if factors is None else factors
    labels = None if soft else ranks.team_rows(call.target)
    chunks = even_chunks(len(hidden), chunk_size)
    buffer = hidden.new_empty(chunks[0].stop if chunks else 0, shard.size)

    for rows in chunks:
        if labels is None:
            counts, own = ranks.counts_within(rows)
            columns = ranks.split_columns(call.target[own][:, shard.all_labels], counts, shard.bounds)
            targets = shard.probability_targets(columns)
        else:
            targets = shard.label_targets(labels[rows], call.weight, options.ignore_index)
        arguments = (
            call.backend,
            chunk_features(hidden[rows], matrix, bias, buffer),
            targets,
            call.weight,
            options,
        )
        # Each rank steps over the top for a share of the rows, so traffic grows no faster than the batch.
        shares = [len(share) for share in factors[rows].tensor_split(ranks.team.size())]
        factor, *own_targets = (each.split(shares)[ranks.index] for each in (factors[rows], *targets))
        messages = ranks.to_owners(shard.summarize(*arguments), shares)
        replies = shard.step(
            messages, Targets(*own_targets), call.term_weights, factor, options.label_smoothing
        )
        reply = ranks.from_owners(replies, shares)
        result[rows] = torch.stack([reply[:, 0], targets.weight], 1)
        if not any(wanted):
            continue
        grad = shard.gradient(*arguments, reply)
        if hidden_grad is not None:
            add_product(hidden_grad[rows], grad, matrix.to(grad.dtype))
        if matrix_grad is not None:
            add_product(matrix_grad, grad.T, hidden[rows].to(grad.dtype))
        if bias_grad is not None:
            bias_grad.add_(grad.sum(0, dtype=bias_grad.dtype))
        del grad  # before the next is made
    return result, grads


class ShardedLoss(torch.autograd.Function):
    """From the team's hidden rows and this rank's parameters to the loss of the whole mesh's rows."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, job: Job, need_grad: bool
    ) -> Tensor:
        # With "none" each row's factor is known only in backward, which therefore makes the features again.
        reduction = job.call.options.reduction
        wanted = ctx.needs_input_grad[:3] if need_grad and reduction != "none" else (False,) * 3
        with no_autocast(hidden.device):
            result, grads = _run(job, (hidden, matrix, bias), wanted, None)
        result, ctx.team_rows = job.ranks.all_rows(result)
        ctx.job = job._replace(call=job.call._replace(term_weights=job.call.term_weights.clone()))
        if reduction == "none":
            ctx.save_for_backward(hidden, matrix, bias)
            return result[:, 0].to(sum_type(job.dtype), copy=True)
        total, divisor = result.sum(0)
        divisor = divisor if reduction == "mean" else torch.ones_like(divisor)
        ctx.save_for_backward(grad_factor(divisor), *grads)
        return (total / divisor).to(sum_type(job.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        job, saved = ctx.job, ctx.saved_tensors
        upstream = job.ranks.add_up(upstream.to(torch.float64, copy=True).contiguous())
        if job.call.options.reduction == "none":
            with no_autocast(upstream.device):
                return *_run(job, saved, ctx.needs_input_grad[:3], upstream[ctx.team_rows])[1], None, None
        scale, factor = torch.mul if private.graph_is_kept() else Tensor.mul_, upstream * saved[0]
        return *(None if grad is None else scale(grad, factor) for grad in saved[1:]), None, None
