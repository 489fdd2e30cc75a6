"""How a head is trained on stored embeddings, against a frame or as a baseline."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..classifier import Classifier
from ..collapse import CollapseStats
from ..frame import Frame
from ..frame.memory import free_memory
from ..heads import DEFAULT_WIDTH, NarrowHead, PaperHead
from ..taxonomy import Taxonomy
from .examples import Examples
from .start import discriminant_is_better, normalized, start_from_means
from .units import input_scale, take_in_scale

History = list[dict[str, float]]  # the collapse diagnostics of each epoch

MARGIN = 7.0  # with many classes
FEW_CLASSES = 100  # up to here the cosine term does better alone
HEADS, STARTS, PRECISIONS = ("narrow", "paper"), ("means", "random"), ("float32", "bfloat16")
FEW_ROWS = 5000
MANY_ROWS, SMALL_CLASS = 20_000, 5  # with many rows in small classes, a random start ends better
FEW_ROWS_WIDTH = 4096  # the start solves a system of this size
PAPER_HEAD_LIMIT = 8192  # four matrices this wide take 4 GB with their gradients and AdamW's state


def default_margin(num_classes: int, draws: int | None) -> float:
    """It grows as the default alpha falls. The drawn gradient takes none."""
    return 0.0 if draws else round(MARGIN * max(0.0, 1 - FEW_CLASSES / num_classes), 1)


@dataclass(frozen=True)
class Recipe:
    """AdamW with cosine decay. The frame and its baselines share all of it."""

    head: str
    start: str
    width: int
    blocks: int
    learning_rate: float
    scale: Tensor = field(compare=False)  # of the inputs, while training
    epochs: int = 8
    batch_size: int = 256
    weight_decay: float = 0.05
    device: str = "cpu"
    precision: str = "float32"
    discriminant: bool = False  # the form of a start from the means

    @classmethod
    def suited_to(cls, examples: Examples, num_classes: int, **options: Any) -> Recipe:
        """The `options` that are not None, and for the others what suits the amount of data."""
        given = {name: value for name, value in options.items() if value is not None}
        rows, in_features = examples.features.shape
        if rows < 2:
            raise ValueError("training needs at least 2 rows")
        recipe = cls(
            "narrow", "means", min(in_features, DEFAULT_WIDTH), 1, 2e-3, input_scale(examples.features)
        )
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
        if recipe.start == "random":
            return recipe
        # Chosen once, since a temperature carries over only between models that start alike.
        with _seeded(0, "cpu"):
            trial = NarrowHead(in_features, 1, width=recipe.width, blocks=0)
        discriminant = discriminant_is_better(trial, examples, recipe.scale, num_classes)
        return replace(recipe, discriminant=discriminant)

    def _check_memory(self, in_features: int, num_classes: int) -> None:
        """A weight, its gradient and AdamW's state take 16 bytes, as does an entry of the start's system."""
        squares = max(2 * self.blocks, 1) if self.start == "means" else 2 * self.blocks
        needed = 16 * self.width * (in_features + squares * self.width + num_classes)
        if needed > min(free := free_memory(torch.device(self.device)), 2**50):
            raise ValueError(
                f"a head of width {self.width:,} with {self.blocks:,} blocks needs {needed / 1e9:,.1f} GB "
                f"to train, and {free / 1e9:,.1f} GB are free: lower the width"
            )

    def make_head(self, examples: Examples, num_classes: int, frame: Frame | None) -> NarrowHead | PaperHead:
        in_features = examples.features.shape[1]
        head: NarrowHead | PaperHead
        if self.head == "paper":
            head = PaperHead(in_features, num_classes)
        else:
            head = NarrowHead(in_features, num_classes, width=self.width, blocks=self.blocks)
        if isinstance(head, NarrowHead) and self.start == "means":
            start_from_means(head, examples, self.scale, frame, self.discriminant)
        else:  # a few steps do not take BatchNorm's running variance from 1 to a small one
            normalized(head, examples.take(slice(0, None, 1 + len(examples.labels) // 1024)), self.scale)
        return head.to(self.device)

    def steps(self, examples: Examples) -> int:
        """Of all epochs. Batches are of near-equal size, and never one row, which BatchNorm cannot take."""
        rows = len(examples.labels)
        return self.epochs * min(math.ceil(rows / self.batch_size), rows // 2)


# Those that users set.
OPTIONS = tuple(each.name for each in fields(Recipe) if each.name not in ("scale", "discriminant"))


def train_frame(
    examples: Examples,
    frame: Frame,
    options: dict[str, Any],
    recipe: Recipe,
    seed: int,
    progress: tqdm,
    collapse: History | None = None,
) -> Classifier:
    """Train with these `options` of the layer. `collapse`, if given, gains the diagnostics of each epoch."""
    with _seeded(seed, recipe.device):
        model = Classifier(recipe.make_head(examples, frame.dim, frame), frame, **options)
        model.layer.partial_labels = bool(examples.labels.max() >= frame.num_classes)
        model.layer.reduction = "mean" if examples.weights is None else "none"
        _train(model, examples, recipe, seed, progress, collapse)
    model.layer.reduction = "mean"
    return model.eval()


def train_baseline(
    examples: Examples,
    taxonomy: Taxonomy,
    rival: Callable[..., nn.Module],
    setting: dict[str, float],
    recipe: Recipe,
    seed: int,
    progress: tqdm,
) -> nn.Module:
    """The same head, start and batches, with one of `rivals` as the last layer."""
    with _seeded(seed, recipe.device):
        head = recipe.make_head(examples, taxonomy.num_classes, None)
        linear = head.output
        if isinstance(head, PaperHead):
            linear = nn.Linear(head.width, head.out_features).to(recipe.device)
        layer = rival(linear, taxonomy, *setting.values())
        model = nn.Sequential(OrderedDict(body=head.ending_in(nn.Identity()), layer=layer))
        _train(model, examples, recipe, seed, progress)
    return model.eval()


@contextmanager
def _seeded(seed: int, device: str) -> Iterator[None]:
    """Leaves the caller's random streams as they were."""
    if (kind := torch.device(device).type) == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    else:
        with torch.random.fork_rng(range(torch.get_device_module(kind).device_count()), device_type=kind):
            torch.manual_seed(seed)
            yield


def _train(
    model: Any, examples: Examples, recipe: Recipe, seed: int, progress: tqdm, collapse: History | None = None
) -> None:
    """Train a `body` and a `layer`, whose call with labels gives their loss, or that of each weighted row."""
    stats = None if collapse is None else CollapseStats(model.frame)
    device, shares, scale = torch.device(recipe.device), examples.shares(), recipe.scale.to(recipe.device)
    steps, shuffler = recipe.steps(examples) // recipe.epochs, torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps * recipe.epochs)
    for epoch in range(1, recipe.epochs + 1):
        total = torch.zeros((), device=device)
        for rows in torch.randperm(len(shares), generator=shuffler).tensor_split(steps):
            inputs = examples.features[rows].to(device, torch.float32) * scale
            labels = examples.labels[rows].to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=recipe.precision == "bfloat16"):
                hidden = model.body(inputs)
                losses = model.layer(hidden, labels)
                if stats is not None:
                    known = labels < model.frame.num_classes
                    stats.update(model.head.output(hidden.detach()[known]), labels[known])
            loss = (losses * shares[rows].to(device)).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.detach()
            progress.update()
        if not total.isfinite():
            raise ValueError(
                f"the loss is not finite in epoch {epoch}: lower the learning rate, or scale the features"
            )
        progress.set_postfix(loss=f"{total.item() / steps:.3f}", refresh=False)
        if collapse is not None and stats is not None:
            collapse.append(stats.compute())
            stats.reset()
    take_in_scale(model.body, scale)
