"""A trained model's temperature. One that trains on all rows takes it from a twin that left some out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..classifier import Classifier, logits_in_chunks
from ..heads import PaperHead
from ..prediction import fit_temperature
from ..taxonomy import Taxonomy
from .examples import Examples

HELD_SHARE = 0.1
LEAST_ROWS = 20  # with fewer, none are held out for a temperature alone
MOST_HELD_ROWS = 4096  # more would hardly change one number


def temperature_of(model: nn.Module, trained_on: Examples, held: Examples, taxonomy: Taxonomy) -> float:
    """From held-out rows. Those of classes that training never saw would only flatten the others."""
    count, generator = taxonomy.num_classes, torch.Generator().manual_seed(0)
    held = held.take(torch.isin(held.labels, trained_on.labels))
    if not len(held.labels):
        return 1.0
    weighted, rows = held.weights is not None, min(len(held.labels), MOST_HELD_ROWS)
    held = held.take(torch.multinomial(held.shares(), rows, replacement=weighted, generator=generator))

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for chunk, logits in logits_in_chunks(model, held.features, count):
            yield logits, held.labels[chunk].to(logits.device)

    return fit_temperature(batches, taxonomy=taxonomy)


@torch.no_grad()
def apply_temperature(model: Any, temperature: float) -> None:
    """Divide the logits. A `Classifier` takes that into its weights, so it holds wherever they go."""
    if not isinstance(model, Classifier):
        model.layer.temperature = temperature
    elif isinstance(model.body, PaperHead):
        # With no last Linear, every term of the residual sum is divided, and each block's input restored.
        norms = [model.body.norm, *(block.get_submodule("4") for block in model.body.blocks)]
        for parameter in nn.ModuleList(norms).parameters():
            parameter.div_(temperature)
        for block in model.body.blocks:
            block.get_parameter("0.weight").mul_(temperature)
    else:
        for parameter in model.layer.parameters():
            parameter.div_(temperature)
