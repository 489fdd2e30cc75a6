"""Hierarchical precision, recall and F1 (Kiritchenko et al., 2006), for any nodes.

A node stands for its path: itself and all its ancestors, without the root. An answer of several nodes
stands for all their paths. Sizes are summed over all rows before they are divided.
"""

from __future__ import annotations

from .._core.scores import Array, check_ignore_index
from .._core.tensors import as_labels
from ..prediction import Prediction
from ..taxonomy import Taxonomy
from .inputs import Batch, Predictions, Sums, aligned, ranked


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
    return float(
        overlap_sums(Batch(predictions, target, taxonomy, ignore_index, class_dim), "precision").ratio()
    )


def hierarchical_recall(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The share of the nodes on the labels' paths that lie on the predictions' too.

    The arguments are as in `hierarchical_precision`.

    Example:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.hierarchical_recall(taxonomy.encode(["pet"]), taxonomy.encode(["cat"]), taxonomy)
        0.5
    """
    return float(
        overlap_sums(Batch(predictions, target, taxonomy, ignore_index, class_dim), "recall").ratio()
    )


def hierarchical_f1(
    predictions: Predictions,
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> float:
    """The harmonic mean of `hierarchical_precision` and `hierarchical_recall`, with their arguments.

    Example:
        >>> import haframe_fast as hf
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> hf.metrics.hierarchical_f1(taxonomy.encode(["pet"]), taxonomy.encode(["cat"]), taxonomy)
        0.666...
    """
    return float(overlap_sums(Batch(predictions, target, taxonomy, ignore_index, class_dim), "f1").ratio())


def overlap_sums(batch: Batch, score: str) -> Sums:
    predictions, target, taxonomy, ignore_index, class_dim = batch
    count = taxonomy.num_classes
    check_ignore_index(ignore_index, count, taxonomy.num_nodes)
    if isinstance(predictions, Prediction):
        if predictions.taxonomy != taxonomy and (predictions.encoded >= count).any():
            raise ValueError("the Prediction names groups of another taxonomy: score it against its own")
        is_set = predictions.set_dim is not None
        values, labels = aligned(predictions.encoded, target, predictions.set_dim if is_set else class_dim)
        kept = labels != ignore_index
        labels = as_labels(labels[kept], taxonomy.num_nodes)
        ranking = values[kept] if is_set else values[..., :1][kept]
        ranking = ranking.masked_fill(ranking < 0, count)  # the root, whose path is empty
    else:
        ranking, labels = ranked(batch, 1, taxonomy.num_nodes)
    tables = taxonomy._node_tables(labels.device)
    shared, predicted, true = tables.path_overlap(tables.label_nodes[ranking], tables.label_nodes[labels])
    if score == "f1":
        return Sums.of(2 * shared, labels, predicted + true)
    return Sums.of(shared, labels, predicted if score == "precision" else true)
