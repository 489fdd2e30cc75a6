"""Ancestor labels whose classes are no subtree, and which the kernels so cannot serve.

The back end runs with those rows ignored. They are then filled in from their logits, by the formula in
interface/backend.py. Finding them waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import no_autocast, sum_type
from ..interface import common
from ..interface.backend import Call, LossResult
from ..taxonomy.node_sums import mask_of_runs
from .ancestors import check_labels
from .dispatch import backend_product

CHUNK_ELEMENTS = 2**19  # its dozen passes then stay in a CPU's cache

Launch = Callable[[Tensor, Call, Tensor | None], LossResult]


def scattered_rows(call: Call) -> Tensor:
    """The indices of the rows whose label has `ancestor_runs`."""
    target = call.target
    _, _, runs = common.ancestor_tensors(call.tables, target.device)
    check_labels(call)
    return (torch.isin(target, runs[:, 0]) & (target != call.options.ignore_index)).nonzero()[:, 0]


def loss_with_scattered_rows(
    launch: Launch, features: Tensor, call: Call, rows: Tensor, out: Tensor | None
) -> LossResult:
    """What `launch` would give, if its back ends knew `rows`' labels. `call` has a weight for each label."""
    options = call.options
    positions, _, runs = common.ancestor_tensors(call.tables, features.device)
    own_features = features[rows]  # `out` may be the features
    others = call._replace(
        target=call.target.index_fill(0, rows, options.ignore_index),
        options=options._replace(reduction="none"),
    )
    _, terms, grad, grad_scale, logits = launch(features, others, out)
    with no_autocast(features.device):
        for chunk in row_chunks(len(rows), features.shape[1], CHUNK_ELEMENTS):
            places = rows[chunk]
            x = own_features[chunk].to(sum_type(features.dtype))
            z = backend_product(options.backend, call.tables, x, transpose=False)
            labels = call.target[places]
            named = mask_of_runs(runs, labels[:, None], positions)
            terms[0, places], logits_grad = common.ancestor_cross_entropy(
                z, named, labels, call.weight, options
            )
            if grad is not None:
                _, beta = call.term_weights.to(z.dtype)
                exact = backend_product(options.backend, call.tables, beta * logits_grad, transpose=True)
                stored, scale = common.empty_grad(own_features[chunk], options)
                assert stored is not None
                common.store_grad(exact, stored, scale)
                grad[places] = stored
                if grad_scale is not None:
                    grad_scale[places] = 1.0 if scale is None else scale

    divisor = common.divisor_of(call, terms.dtype)
    if options.reduction == "mean" and grad is not None:
        factors = common.grad_factor(divisor).repeat(len(grad))
        grad_scale = factors if grad_scale is None else grad_scale * factors
    return LossResult(*common.reduce_terms(terms.T, call, divisor), grad, grad_scale, logits)
