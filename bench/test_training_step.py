"""A whole training step of the narrow head at 100,000 classes, beside the same head with cross-entropy."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import haframe_fast as hf
from bench.harness import Report
from haframe_fast import synthetic

CLASSES, IN_FEATURES, ROWS = 100_000, 512, 256


def test_the_narrow_head(race: Callable[..., dict[str, float]], report: Report) -> None:
    criterion = hf.FixedFrameLoss(hf.build_frame(synthetic.ranked_taxonomy(CLASSES), gamma=3.0))
    inputs, labels = torch.randn(ROWS, IN_FEATURES), torch.randint(CLASSES, (ROWS,))
    head = hf.NarrowHead(IN_FEATURES, CLASSES)
    # Both losses train one head, on the same memory. The tiny rate keeps it from learning the batch,
    # which would slow cross-entropy down with denormal probabilities.
    optimizer = torch.optim.AdamW(head.parameters(), lr=1e-7, fused=True)

    def step(loss_of: Callable[[Tensor, Tensor], Tensor]) -> None:
        optimizer.zero_grad()
        loss_of(head(inputs), labels).backward()
        optimizer.step()

    seconds = race({"ours": lambda: step(criterion), "plain": lambda: step(F.cross_entropy)}, seconds=3)
    case = f"training step, K = {CLASSES:,}, {ROWS} rows"
    report.cost(case, "the same head with cross-entropy", seconds["ours"], seconds["plain"], at_most=1.1)
