"""Hierarchical precision, recall and F1 (Kiritchenko et al., 2006), for any nodes.

A node stands for its path: itself and its ancestors, without the root. Sizes are summed over all rows
before they are divided.
"""

from __future__ import annotations

from .._core.scores import Array
from ..prediction import Prediction
from ..taxonomy import Taxonomy
from ..taxonomy.node_sums import node_tables
from .inputs import Predictions, Sums, ranked


def hierarchical_precision(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The share of the nodes on the predictions' paths that lie on the labels' too; 0 if there are none.

    Args:
        predictions: A `Prediction`, scores (..., K), or labels (...) of any nodes.
        target: Labels (...) of any nodes, as `Taxonomy.encode` gives them.

    Example:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.hierarchical_precision(taxonomy.encode(["pet"]), taxonomy.encode(["cat"]), taxonomy)
        1.0
    """
    return float(overlap_sums(predictions, target, taxonomy, "precision", ignore_index, class_dim).ratio())


def hierarchical_recall(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The share of the nodes on the labels' paths that lie on the predictions' too.

    Args:
        predictions: A `Prediction`, scores (..., K), or labels (...) of any nodes.
        target: Labels (...) of any nodes, as `Taxonomy.encode` gives them.

    Example:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.hierarchical_recall(taxonomy.encode(["pet"]), taxonomy.encode(["cat"]), taxonomy)
        0.5
    """
    return float(overlap_sums(predictions, target, taxonomy, "recall", ignore_index, class_dim).ratio())


def hierarchical_f1(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The harmonic mean of `hierarchical_precision` and `hierarchical_recall`.

    Args:
        predictions: A `Prediction`, scores (..., K), or labels (...) of any nodes.
        target: Labels (...) of any nodes, as `Taxonomy.encode` gives them.

    Example:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.hierarchical_f1(taxonomy.encode(["pet"]), taxonomy.encode(["cat"]), taxonomy)
        0.666...
    """
    return float(overlap_sums(predictions, target, taxonomy, "f1", ignore_index, class_dim).ratio())


def overlap_sums(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    score: str,
    ignore_index: int,
    class_dim: int | None,
) -> Sums:
    count = taxonomy.num_classes
    if isinstance(predictions, Prediction):
        encoded = predictions.encoded
        predictions = encoded.masked_fill(encoded < 0, count)  # the root, whose path is empty
    ranking, labels = ranked(predictions, target, 1, count, ignore_index, class_dim, taxonomy.tree.num_nodes)
    tables = node_tables(taxonomy.tree, labels.device)
    predicted, true = tables.label_nodes[ranking[:, 0]], tables.label_nodes[labels]
    shared = tables.shared_depths(predicted, true).sum()
    if score == "f1":
        return Sums.of(2 * shared, labels, tables.depths[predicted].sum() + tables.depths[true].sum())
    return Sums.of(shared, labels, tables.depths[predicted if score == "precision" else true].sum())
