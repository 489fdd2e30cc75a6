"""Training a head on stored embeddings, against a frame or with cross-entropy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from .._core.blocks import row_chunks
from ..classifier import Classifier
from ..collapse import CollapseStats
from ..frame import Frame
from ..frame.memory import free_memory
from ..heads import DEFAULT_WIDTH, NarrowHead, PaperHead
from ..loss import FixedFrameLoss
from ..taxonomy import Taxonomy
from .examples import Examples
from .start import start_from_means

DEFAULT_GAMMA = 3.0
HEADS, STARTS = ("narrow", "paper"), ("means", "random")
FEW_ROWS = 5000
MANY_ROWS, SMALL_CLASS = 20_000, 5  # with many rows in small classes, a random start ends better
FEW_ROWS_WIDTH = 4096  # the start solves a system of this size
PAPER_HEAD_LIMIT = 8192  # four matrices this wide take 4 GB with their gradients and AdamW's state


@dataclass(frozen=True)
class Recipe:
    """AdamW with cosine decay. The frame and its baseline share all of it."""

    head: str
    start: str
    width: int
    blocks: int
    learning_rate: float
    epochs: int = 8
    batch_size: int = 256
    weight_decay: float = 0.05
    device: str = "cpu"

    @classmethod
    def suited_to(cls, examples: Examples, num_classes: int, **options: Any) -> Recipe:
        """The `options` that are not None, and for the others what suits the amount of data."""
        given = {name: value for name, value in options.items() if value is not None}
        rows, in_features = examples.features.shape
        if rows < 2:
            raise ValueError("training needs at least 2 rows")
        recipe = cls("narrow", "means", min(in_features, DEFAULT_WIDTH), 1, 2e-3)
        if given.get("head") == "paper":
            if {"width", "blocks"} & set(given) or given.get("start") == "means":
                raise ValueError("width, blocks and a start from the means do not go with the paper's head")
            if num_classes > PAPER_HEAD_LIMIT:
                raise ValueError(
                    f"the paper's head would have {4 * num_classes**2:,} weights for {num_classes:,} "
                    "classes: use the narrow head"
                )
            recipe = replace(recipe, start="random", width=num_classes, blocks=2)
        elif rows <= FEW_ROWS and given.get("start") != "random":
            width = recipe.width if given.get("blocks") else min(in_features, FEW_ROWS_WIDTH)
            recipe = replace(recipe, width=width, blocks=0, learning_rate=5e-4)
        elif MANY_ROWS < rows < SMALL_CLASS * num_classes:
            recipe = replace(recipe, start="random")
        recipe = replace(recipe, **given)
        recipe._check_memory(in_features, num_classes)
        return recipe

    def _check_memory(self, in_features: int, num_classes: int) -> None:
        """A weight, its gradient and AdamW's state take 16 bytes, as does an entry of the start's system."""
        squares = max(2 * self.blocks, self.start == "means")
        needed = 16 * self.width * (in_features + squares * self.width + num_classes)
        if needed > min(free := free_memory(torch.device(self.device)), 2**50):
            raise ValueError(
                f"a head of width {self.width:,} with {self.blocks:,} blocks needs {needed / 1e9:,.1f} GB "
                f"to train, and {free / 1e9:,.1f} GB are free: lower the width"
            )

    def make_head(self, examples: Examples, num_classes: int, frame: Frame | None) -> NarrowHead | PaperHead:
        in_features = examples.features.shape[1]
        if self.head == "paper":
            return PaperHead(in_features, num_classes).to(self.device)
        head = NarrowHead(in_features, num_classes, width=self.width, blocks=self.blocks)
        if self.start == "means":
            start_from_means(head, examples, frame)
        return head.to(self.device)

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
    with _seeded(seed):
        model = Classifier(recipe.make_head(examples, frame.dim, frame), frame)
    head, stats = model.head, None if collapse is None else CollapseStats(frame)
    options: dict[str, Any] = {"alpha": alpha}
    if examples.labels.max() >= frame.num_classes:
        options["partial_labels"] = True
    # The paper's head ends in no Linear that the loss could take in.
    criterion = FixedFrameLoss(frame, **options) if recipe.head == "paper" else model.last_layer(**options)

    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        hidden = head.hidden(inputs)
        if stats is not None:
            known = labels < frame.num_classes
            stats.update(head.output(hidden.detach()[known]), labels[known])
        return criterion(hidden, labels)

    for _ in _epochs(head, loss_of, examples, recipe, seed, progress):
        if stats is not None and collapse is not None:
            collapse.append(stats.compute())
            stats.reset()
    return model.eval()


def train_baseline(
    examples: Examples, taxonomy: Taxonomy, recipe: Recipe, seed: int, progress: tqdm
) -> nn.Module:
    """The same head, start and batches, with cross-entropy and a learned last layer."""
    count = taxonomy.num_classes
    with _seeded(seed):
        model: nn.Module = recipe.make_head(examples, count, None)
        if recipe.head == "paper":
            model = nn.Sequential(model, nn.Linear(count, count).to(recipe.device))
    loss = F.cross_entropy if examples.labels.max() < count else _node_cross_entropy(taxonomy, recipe.device)
    for _ in _epochs(model, lambda x, y: loss(model(x), y), examples, recipe, seed, progress):
        pass
    return model.eval()


def _node_cross_entropy(taxonomy: Taxonomy, device: str) -> Callable[[Tensor, Tensor], Tensor]:
    """The mean of minus the log of the labelled node's probability, for classes and ancestors alike."""
    tree = taxonomy.tree
    nodes = np.append(tree.class_nodes, np.flatnonzero(tree.heights > 0))
    begins, ends, positions = (
        torch.tensor(values, device=device)
        for values in (tree.begins[nodes], tree.ends[nodes], tree.positions)
    )

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        below = (begins[labels, None] <= positions) & (positions < ends[labels, None])
        return (logits.logsumexp(1) - logits.where(below, -torch.inf).logsumexp(1)).mean()

    return loss


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Leaves the caller's random stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _epochs(
    model: nn.Module,
    loss_of: Callable[[Tensor, Tensor], Tensor],
    examples: Examples,
    recipe: Recipe,
    seed: int,
    progress: tqdm,
) -> Iterator[None]:
    """Train `model`, and yield after each epoch."""
    device, rows = torch.device(recipe.device), len(examples.labels)
    steps, shuffler = recipe.steps_per_epoch(rows), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps * recipe.epochs)
    for epoch in range(1, recipe.epochs + 1):
        total = torch.zeros((), device=device)
        for batch in torch.randperm(rows, generator=shuffler).tensor_split(steps):
            optimizer.zero_grad()
            inputs, labels = examples.take(batch)
            loss = loss_of(inputs.to(device, torch.float32), labels.to(device))
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
            progress.update()
        if not total.isfinite():
            raise ValueError(
                f"the loss is not finite in epoch {epoch}: lower the learning rate, or scale the features"
            )
        progress.set_postfix(loss=f"{total.item() / steps:.3f}", refresh=False)
        yield


@torch.no_grad()
def logits_in_chunks(model: nn.Module, features: Tensor, num_classes: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each with its logits, which take at most about 32 MB."""
    weight = next(model.parameters())
    for chunk in row_chunks(len(features), max(num_classes, 2048), 2**23):
        logits = model(features[chunk].to(weight))
        if not (finite := logits.isfinite().all(1)).all():
            raise ValueError(
                f"row {chunk.start + int(finite.int().argmin())} gives logits that are not finite: scale the "
                "features, or train with a lower learning rate"
            )
        yield chunk, logits
