"""A shard's kernels, run with no process group: for their self-check, and for `haframe-fast check`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .._core.tensors import sum_type
from ..interface.backend import Call, Summary
from ..ops import self_check
from ..tables.tree import TreeTables
from .shard import LOG_NAMED, LOG_OTHERS, Shard, Steps, split_positions


def checked_steps(shard: Shard, call: Call, dtype: torch.dtype) -> Steps:
    """The steps of `call`, on back ends that have passed their self-checks for features of `dtype`."""
    steps, options = Steps(shard, call), call.options
    if not shard.size:
        return steps
    _, floor = options.target_shares(1)
    variant = (shard.key, steps.soft, call.weight is None, floor > 0, options.need_logits)
    trial = partial(_trial, shard, call, dtype, top_backend="reference")
    auto = options.may_fall_back
    backend = self_check.sound_backend(variant, options.backend, auto, shard.device, dtype, trial)

    trial = partial(_trial, shard, call, dtype, "reference")
    auto = auto or steps.top_backend != options.backend
    top = self_check.sound_backend(
        ("top", shard.key, steps.soft), steps.top_backend, auto, shard.device, dtype, trial
    )
    return Steps(shard, call, backend, top)


def _trial(shard: Shard, like: Call, dtype: torch.dtype, backend: str, top_backend: str) -> dict[str, Tensor]:
    """The results for made-up rows whose features and targets lie in this run alone."""
    device, classes, results = shard.device, len(shard.all_labels), {}
    for rows in self_check.trial_rows(classes, device):
        call = self_check.made_up_call(like, rows, sum_type(dtype))
        if call.target.is_floating_point():
            local = self_check.made_up_target(rows, shard.size, None, device).to(call.target.dtype)
            target = torch.zeros_like(call.target).index_copy_(1, shard.labels, local)
        else:
            target = call.target.where(call.target < 0, shard.labels[call.target % shard.size])
            local = shard.local_labels(target, call.options.ignore_index)
        steps = Steps(shard, call, backend, top_backend)
        features = self_check.noise((rows, shard.size), device).to(dtype)

        summaries = call.term_weights.new_zeros(len(shard.top.sizes), rows, len(Summary._fields))
        summaries[:, :, LOG_OTHERS] = shard.top.sizes.log()[:, None]
        summaries[:, :, LOG_NAMED] = -torch.inf
        summaries[shard.parts] = steps.run_pass(features, local).transpose(0, 1)
        losses, coefficients = steps.cross_top(summaries, steps.row_facts(target))
        results[f"loss of {rows} rows"] = losses
        results[f"gradient of {rows} rows"] = steps.run_pass(features, local, _own(coefficients, shard))
        if call.options.need_logits:
            results[f"product of {rows} rows"] = steps.own_logits(features)
    return results


def sharded_in_one_process(features: Tensor, call: Call, runs: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient. `call` is as a back end takes it."""
    tables, target, _, _, options = call
    assert isinstance(tables, TreeTables)
    inputs = {}
    for index in range(runs):
        shard = Shard(tables, split_positions(tables.num_classes, runs), index, features.device)
        steps = Steps(shard, call)
        local = target[:, shard.labels] if steps.soft else shard.local_labels(target, options.ignore_index)
        inputs[steps] = features[:, shard.begin : shard.end].contiguous(), local
    summaries = torch.cat([each.run_pass(*given).transpose(0, 1) for each, given in inputs.items()])
    losses, coefficients = steps.cross_top(summaries.contiguous(), steps.row_facts(target))
    grads = [each.run_pass(*given, _own(coefficients, each.shard)) for each, given in inputs.items()]
    return losses, torch.cat(grads, 1)


def _own(coefficients: Tensor, shard: Shard) -> Tensor:
    return coefficients[shard.parts].transpose(0, 1).contiguous()
