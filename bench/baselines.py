"""The loss as a skilled user would write it in PyTorch, and the step that is timed."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import Step

ALPHA = 0.4


def dense_loss(features: Tensor, labels: Tensor, vectors: Tensor, similarity: Tensor) -> Tensor:
    """One matrix product serves both terms, and S is computed beforehand."""
    logits = features @ vectors.T
    residual = logits / features.norm(dim=1, keepdim=True) - similarity[labels]
    return (1 - ALPHA) * F.cross_entropy(logits, labels) + ALPHA * residual.square().sum() / len(labels)


def compiled(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled afresh, for fixed shapes."""
    torch.compiler.reset()
    return torch.compile(loss, fullgraph=True, dynamic=False)


def compiled_dense_loss() -> Callable[..., Tensor]:
    return compiled(dense_loss)


def class_loop_loss(features: Tensor, labels: Tensor, vectors: Tensor, similarity: Tensor) -> Tensor:
    """One cosine call for each class, which is how the authors' release computes it."""
    cosines = torch.stack([F.cosine_similarity(vector, features, dim=1) for vector in vectors], dim=1)
    cosine = (cosines - similarity[labels]).square().sum() / len(labels)
    return (1 - ALPHA) * F.cross_entropy(features @ vectors.T, labels) + ALPHA * cosine


def forward_backward(loss_of: Callable[..., Tensor], features: Tensor, *arguments: Tensor) -> Step:
    leaf = features.detach().requires_grad_()

    def step() -> None:
        loss_of(leaf, *arguments).backward()
        leaf.grad = None

    return step
