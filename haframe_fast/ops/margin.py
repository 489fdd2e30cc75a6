"""`margin`: cross-entropy on the logits ``z - margin * S[label]``.

The label must then beat each class by ``margin * (1 - similarity)``: a sibling by little, and a far class by
nearly all of it. Since ``S[label] = W @ W[label]``, those are the logits of ``x - margin * W[label]``. So the
kernels serve as they are: once for the cross-entropy of the shifted features, and once for the cosine term.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.blocks import row_chunks
from .._core.tensors import no_autocast, sum_type
from ..interface import common
from ..interface.backend import Call, LossResult
from ..tables.tree import TreeTables
from .dispatch import backend_product

CPU_ELEMENTS, GPU_ELEMENTS = 2**19, 2**25  # of a block of rows: for the cache, and for few launches


def loss_with_margin(
    launch: Callable[[Tensor, Call], LossResult], features: Tensor, call: Call, out: Tensor | None
) -> LossResult:
    """What `launch` would give, if its back ends knew the option. `call` has a weight for each label."""
    options, dtype = call.options, sum_type(features.dtype)
    of_rows = options._replace(margin=0.0, reduction="none")
    alpha_alone, beta_alone = call.term_weights.diag()
    for_cosine = call._replace(term_weights=alpha_alone, options=of_rows)
    for_entropy = call._replace(term_weights=beta_alone, options=of_rows._replace(need_logits=False))
    results = common.Results(features, call, dtype, out)
    elements = CPU_ELEMENTS if features.is_cpu else GPU_ELEMENTS
    for rows in row_chunks(len(features), features.shape[1], elements):
        x, target = features[rows].to(dtype), call.target[rows]
        cosine = launch(x, for_cosine._replace(target=target))
        entropy = launch(_shift(target, call, dtype).add_(x), for_entropy._replace(target=target))
        results.terms[rows, 0], results.terms[rows, 1] = entropy.terms[0], cosine.terms[1]
        if results.logits is not None:
            results.logits[rows] = cosine.logits  # type: ignore[assignment]
        if options.need_grad:
            exact = _whole_grad(entropy).add_(_whole_grad(cosine))
            if options.reduction == "mean":
                exact.mul_(common.grad_factor(results.divisor))
            results.store_grad(rows, exact)
    return results.reduced()


def _shift(target: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    """Minus the margin times each label's unit vector: their mean for probabilities, 0 for an ancestor."""
    margin, tables, classes = call.options.margin, call.tables, call.tables.num_classes
    if target.is_floating_point():
        picks = -margin * target
    else:
        own = -margin * (target < classes).to(dtype)
        picks = own.new_zeros(len(target), classes).scatter_(
            1, target.clamp(0, classes - 1)[:, None], own[:, None]
        )
    if not isinstance(tables, TreeTables):
        picks *= tables.inv_norms.to(dtype)
    with no_autocast(target.device):
        return backend_product(call.options.backend, tables, picks, transpose=True)


def _whole_grad(result: LossResult) -> Tensor:
    assert result.grad is not None
    return result.grad if result.grad_scale is None else result.grad.mul_(result.grad_scale[:, None])
