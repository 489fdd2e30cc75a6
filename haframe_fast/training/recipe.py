"""Training and scoring a head on stored embeddings, for the command line."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from .. import prediction
from .._core.blocks import row_chunks
from ..classifier import Classifier
from ..collapse import CollapseStats
from ..frame import Frame
from ..heads import NarrowHead, PaperHead
from ..loss import FixedFrameLoss
from ..taxonomy import Taxonomy

RANKED = 20
PAPER_HEAD_LIMIT = 8192  # four matrices this wide take 4 GB with their gradients and AdamW's state


class Examples(NamedTuple):
    features: Tensor  # [rows, in_features] of any float type, on the CPU
    labels: Tensor  # [rows]

    def split(self, share: float) -> tuple[Examples, Examples]:
        """The rows that stay, and a random `share` held out: the same ones whatever the training seed."""
        held = round(len(self.labels) * share)
        if not 1 <= held <= len(self.labels) - 2:
            raise ValueError(f"{len(self.labels)} rows are too few to hold out {share:.0%} for validation")
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        return self._take(order[held:]), self._take(order[:held])

    def _take(self, rows: Tensor) -> Examples:
        return Examples(self.features[rows], self.labels[rows])


@dataclass(frozen=True)
class Recipe:
    """AdamW with cosine decay. The frame and its baseline share all of it."""

    head: str = "narrow"
    width: int | None = None
    blocks: int = 1
    epochs: int = 8
    batch_size: int = 256
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    device: str = "cpu"

    def make_head(self, in_features: int, out_features: int) -> NarrowHead | PaperHead:
        if self.head == "narrow":
            return NarrowHead(in_features, out_features, width=self.width, blocks=self.blocks)
        if out_features > PAPER_HEAD_LIMIT:
            raise ValueError(
                f"the paper's head would have {4 * out_features**2:,} weights for {out_features:,} classes: "
                "use --head narrow"
            )
        return PaperHead(in_features, out_features)

    def steps_per_epoch(self, rows: int) -> int:
        """Batches are of near-equal size, and never a single row, which BatchNorm cannot take."""
        return min(math.ceil(rows / self.batch_size), rows // 2)


def train_frame(
    examples: Examples,
    frame: Frame,
    alpha: float,
    recipe: Recipe,
    seed: int,
    progress: tqdm,
    collapse: list[dict[str, float]] | None = None,
) -> Classifier:
    """Train against `frame`. `collapse`, if given, gains the diagnostics of each epoch's batches."""
    criterion, stats = FixedFrameLoss(frame, alpha), None if collapse is None else CollapseStats(frame)

    def loss_of(features: Tensor, labels: Tensor) -> Tensor:
        if stats is not None:
            stats.update(features, labels)
        return criterion(features, labels)

    def end_epoch() -> None:
        if stats is not None and collapse is not None:
            collapse.append(stats.compute())
            stats.reset()

    torch.manual_seed(seed)
    head = recipe.make_head(examples.features.shape[1], frame.dim)
    _train(head, loss_of, examples, recipe, seed, progress, end_epoch)
    return Classifier(head, frame).eval()


def train_baseline(
    examples: Examples, num_classes: int, recipe: Recipe, seed: int, progress: tqdm
) -> nn.Module:
    """The same head, first weights and batches, with cross-entropy and a learned last layer."""
    torch.manual_seed(seed)
    model: nn.Module = recipe.make_head(examples.features.shape[1], num_classes)
    if isinstance(model, PaperHead):
        model = nn.Sequential(model, nn.Linear(num_classes, num_classes))
    _train(model, F.cross_entropy, examples, recipe, seed, progress)
    return model.eval()


def _train(
    model: nn.Module,
    loss_of: Callable[[Tensor, Tensor], Tensor],
    examples: Examples,
    recipe: Recipe,
    seed: int,
    progress: tqdm,
    end_epoch: Callable[[], None] = lambda: None,
) -> None:
    device, rows = torch.device(recipe.device), len(examples.labels)
    steps, shuffler = recipe.steps_per_epoch(rows), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(
        model.to(device).parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps * recipe.epochs)
    for epoch in range(1, recipe.epochs + 1):
        total = torch.zeros((), device=device)
        for batch in torch.randperm(rows, generator=shuffler).tensor_split(steps):
            optimizer.zero_grad()
            features = model(examples.features[batch].to(device, torch.float32))
            loss = loss_of(features, examples.labels[batch].to(device))
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
            progress.update()
        if not total.isfinite():
            raise ValueError(
                f"the loss is not finite in epoch {epoch}: lower --learning-rate, or scale the features"
            )
        progress.set_postfix(loss=f"{total.item() / steps:.3f}", refresh=False)
        end_epoch()


def blocks_of(features: Tensor, num_classes: int) -> tuple[Tensor, ...]:
    """Blocks of rows whose logits take about 32 MB."""
    return tuple(features[rows] for rows in row_chunks(len(features), max(num_classes, 2048), 2**23))


@torch.no_grad()
def rankings(model: nn.Module, features: Tensor, taxonomy: Taxonomy, device: str) -> tuple[Tensor, Tensor]:
    """Each row's best labels by logit, and by expected distance."""
    plain, reranked = [], []
    for block in blocks_of(features, taxonomy.num_classes):
        logits = model(block.to(device, torch.float32))
        if not logits.isfinite().all():
            raise ValueError(
                "the trained model's logits are not finite: lower --learning-rate, or scale the features"
            )
        plain.append(logits.topk(min(RANKED, taxonomy.num_classes)).indices.cpu())
        reranked.append(prediction.rerank(logits, taxonomy, RANKED).labels.cpu())
    return torch.cat(plain), torch.cat(reranked)
