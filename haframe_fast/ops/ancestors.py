"""What ancestor labels need above the back ends."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.tensors import widest_float
from ..tables.tree import TreeTables
from .dispatch import Tables


def label_weights(weight: Tensor, tables: Tables) -> Tensor:
    """The K class weights, and after them for each ancestor label the mean weight of the classes below it.

    Weights that already have these entries are returned as they are. It is not for compiled code.
    """
    if isinstance(tables, TreeTables):
        positions, spans = tables.layout(_tree_spans, weight.device)
    else:
        assert tables.positions is not None and tables.ancestor_spans is not None
        positions, spans = tables.positions, tables.ancestor_spans
    if len(weight) > len(positions):
        return weight
    totals = weight.new_zeros(len(weight) + 1, dtype=widest_float(weight.device))
    totals[1:][positions] = weight.to(totals.dtype)
    means = totals.cumsum(0)[spans].diff() / spans.diff()
    return torch.cat([weight, means[:, 0].to(weight.dtype)])


def explain_label_error(error: IndexError, target: Tensor, tables: Tables, num_classes: int) -> None:
    """Name the option in `error`, where `target` holds ancestor labels but they were not asked for."""
    if tables.ancestor_spans is not None:
        end = num_classes + len(tables.ancestor_spans)
        if ((target >= num_classes) & (target < end)).any():
            remedy = f"pass partial_labels=True if {num_classes} to {end - 1} stand for inner nodes"
            error.args = (f"{error}; {remedy}, as from taxonomy.encode",)


def _tree_spans(tables: TreeTables, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(tables.positions, device=device), torch.tensor(tables.ancestor_spans, device=device)
