"""What ancestor labels need above the back ends."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import check_label_range, widest_float
from ..interface.backend import Call
from ..interface.common import ancestor_tensors, num_labels


def label_weights(call: Call) -> Tensor | None:
    """The class weights, and after them for each ancestor label the mean weight of the classes below it.

    Weights that already have these entries are returned as they are. It is not for compiled code.
    """
    tables, _, weight, _, options = call
    if weight is None or not options.partial_labels or len(weight) > tables.num_classes:
        return weight
    positions, spans, runs = ancestor_tensors(tables, weight.device)
    totals = weight.new_zeros(len(weight) + 1, dtype=widest_float(weight.device))
    totals[1:][positions] = weight.to(totals.dtype)
    totals = totals.cumsum(0)
    sums = torch.cat([totals[spans].diff(), spans.diff()], 1)  # of the weights, and of the classes
    if runs is not None:
        groups, spans = runs[:, 0] - len(positions), runs[:, 1:]
        sums = torch.cat([sums, sums.new_zeros(num_labels(tables) - len(positions) - len(sums), 2)])
        sums[groups] = 0
        sums.index_put_((groups,), torch.cat([totals[spans].diff(), spans.diff()], 1), accumulate=True)
    return torch.cat([weight, (sums[:, 0] / sums[:, 1]).to(weight.dtype)])


def check_labels(call: Call) -> None:
    """For labels that no kernel checks."""
    tables, labels, _, _, options = call
    count = num_labels(tables) if options.partial_labels else tables.num_classes
    try:
        check_label_range(labels.masked_fill(labels == options.ignore_index, 0), count)
    except IndexError as error:
        explain_label_error(error, call)
        raise


def explain_label_error(error: IndexError, call: Call) -> None:
    """Name the option in `error`, where the target holds ancestor labels but they were not asked for."""
    if call.tables.ancestor_spans is not None and not call.options.partial_labels:
        begin, end = call.tables.num_classes, num_labels(call.tables)
        if ((call.target >= begin) & (call.target < end)).any():
            remedy = f"pass partial_labels=True if {begin} to {end - 1} stand for inner nodes"
            error.args = (f"{error}; {remedy}, as from taxonomy.encode",)
