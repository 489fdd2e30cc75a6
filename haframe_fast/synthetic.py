"""Generated taxonomies, for the demo, the self-check, the tests and the benchmarks."""

from __future__ import annotations

import numpy as np

from .taxonomy import Taxonomy
from .taxonomy.tree import arrange_tree


def ranked_taxonomy(num_classes: int, *, seed: int = 0) -> Taxonomy:
    """A tree shaped like the iNaturalist ones: seven ranks, skewed group sizes, labels in no tree order.

    Up to 2,000 classes it follows the 2019 set, which has few large genera. Above, it follows the
    2021 set, where a genus has two species on average and most have one.
    """
    rng = np.random.default_rng(seed)
    mean_sizes = (14.0, 1.3, 1.7, 3.8, 2.3, 1.4) if num_classes <= 2000 else (2.05, 4.4, 4.0, 5.4, 3.9, 4.3)
    parents, start, count = [], 0, num_classes
    for mean_size in mean_sizes:
        groups = min(count, max(2, round(count / mean_size)))
        share = rng.lognormal(sigma=0.4 if mean_size > 10 else 1.5, size=groups)
        sizes = 1 + rng.multinomial(count - groups, share / share.sum())
        start += count
        parents.append(start + np.repeat(np.arange(groups), sizes))
        count = groups
    parents.append(np.full(count, -1))
    return _taxonomy(np.concatenate(parents), rng.permutation(num_classes))


def ragged_taxonomy(num_classes: int, *, seed: int = 0, depth_bias: float = 0.5) -> Taxonomy:
    """A random tree with leaves at every depth. Near 1, `depth_bias` makes it a deep chain."""
    rng = np.random.default_rng(seed)
    inner = np.arange(max(1, num_classes // 2))
    above = np.where(
        rng.random(len(inner)) < depth_bias, inner - 1, (rng.random(len(inner)) * inner).astype(int)
    )
    above[0] = -1
    parents = np.append(above, rng.integers(len(inner), size=num_classes))
    return _taxonomy(parents, len(inner) + np.arange(num_classes))


def chain_taxonomy(depth: int) -> Taxonomy:
    """The deepest tree of ``depth + 1`` classes: every level splits one class off."""
    parents = np.concatenate([np.arange(-1, depth - 1), np.arange(depth), [depth - 1]])
    return _taxonomy(parents, depth + np.arange(depth + 1))


def flat_taxonomy(num_classes: int) -> Taxonomy:
    """Every class directly under the root."""
    return _taxonomy(np.full(num_classes, -1), np.arange(num_classes))


def _taxonomy(parents: np.ndarray, class_nodes: np.ndarray) -> Taxonomy:
    names = [f"group {node}" for node in range(len(parents))]
    for label, node in enumerate(class_nodes.tolist()):
        names[node] = f"class {label}"
    return Taxonomy(arrange_tree(parents, names, class_nodes)[0])
