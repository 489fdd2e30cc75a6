"""Pictures of frames and results.

Each function returns a matplotlib figure and opens no window. Given `ax`, it draws into that.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ._core.blocks import row_chunks
from ._core.scores import Array
from .frame import Frame, build_frame
from .metrics import Curve
from .metrics.inputs import Batch, Predictions, ranked
from .tables import mapping
from .taxonomy import Taxonomy

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("the pictures need matplotlib: pip install matplotlib") from error

__all__ = [
    "back_off_curve",
    "calibration_curve",
    "collapse_history",
    "severity_histogram",
    "similarity_curves",
    "similarity_matrix",
]

MOST_MARKS = 30  # more distinct distances than this are not marked or binned one by one
MARKED_THRESHOLDS = (0.3, 0.5, 0.7, 0.9, 0.99)
MARKED_ACCURACIES = (0.7, 0.8, 0.9, 0.95, 0.99)


def similarity_curves(
    taxonomy: Taxonomy, gammas: Iterable[float] = (1, 2, 3, 5, 10), *, ax: Axes | None = None
) -> Figure:
    """Similarity against distance for each gamma, at its own `s_min`. Dots mark the tree's distances.

    Example:
        >>> import haframe_fast as hf
        >>> from haframe_fast import plots
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> plots.similarity_curves(taxonomy, gammas=[1, 2, 5]).savefig("curves.png")
    """
    ax = _axes(ax)
    curve, marks = np.linspace(0, taxonomy.height, 200), _distances(taxonomy)
    for gamma in gammas:
        s_min = build_frame(taxonomy, gamma=gamma, method="tree" if taxonomy.is_tree else "eigen").s_min
        assert s_min is not None
        similarity = mapping.Mapping(gamma).similarity
        (line,) = ax.plot(
            curve, similarity(curve / taxonomy.height, s_min), label=f"gamma {gamma:g}, s_min {s_min:.3g}"
        )
        if len(marks) <= MOST_MARKS:
            ax.plot(
                marks, similarity(marks / taxonomy.height, s_min), "o", color=line.get_color(), markersize=4
            )
    ax.axhline(0, color="0.75", linewidth=0.8, zorder=0)
    ax.set(xlabel="distance between two classes", ylabel="cosine of their vectors")
    _tick_distances(ax, marks)
    ax.legend(frameon=False)
    return _figure(ax)


def similarity_matrix(frame: Frame, *, max_classes: int = 500, ax: Axes | None = None) -> Figure:
    """S with the classes in tree order. Above `max_classes`, evenly spaced classes stand for the rest.

    Example:
        >>> import haframe_fast as hf
        >>> from haframe_fast import plots
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> plots.similarity_matrix(hf.build_frame(taxonomy, gamma=2)).savefig("matrix.png")
    """
    if max_classes < 2:
        raise ValueError(f"expected max_classes of at least 2, got {max_classes}")
    ax, taxonomy, count = _axes(ax, (7.0, 5.6)), frame.taxonomy, frame.num_classes
    tree = taxonomy.tree if taxonomy is not None and taxonomy.is_tree else None
    positions = np.linspace(0, count - 1, min(count, max_classes)).round().astype(np.int64)
    labels = torch.as_tensor(positions if tree is None else tree.labels[positions], device=frame.device)
    rows = torch.cat([frame.similarity(labels[chunk])[:, labels] for chunk in row_chunks(len(labels), count)])
    image = ax.imshow(rows.float().cpu().numpy(), extent=(0, count, count, 0), interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="cosine of two class vectors")
    shown = f" ({len(labels):,} of {count:,} drawn)" if len(labels) < count else ""
    ax.set_xlabel(f"classes in {'label' if tree is None else 'tree'} order{shown}")
    if tree is not None:
        groups = np.flatnonzero((tree.depths == 1) & (tree.ends - tree.begins >= count / MOST_MARKS))
        names = [str(tree.names[node])[:28] for node in groups]
        ax.set_yticks((tree.begins + tree.ends)[groups] / 2, names, parse_math=False, usetex=False)
    return _figure(ax)


def severity_histogram(
    predictions: Predictions | Mapping[str, Predictions],
    target: Array,
    taxonomy: Taxonomy,
    *,
    ignore_index: int = -100,
    class_dim: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Mistakes by distance. `predictions` is what the metrics take, or a dict of those by model name.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast import plots
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> predicted, labels = torch.tensor([0, 1, 2]), torch.tensor([0, 0, 0])
        >>> plots.severity_histogram(predicted, labels, taxonomy).savefig("severity.png")
    """
    ax, mistakes = _axes(ax), {}
    for name, each in (predictions if isinstance(predictions, Mapping) else {"model": predictions}).items():
        ranking, labels = ranked(Batch(each, target, taxonomy, ignore_index, class_dim), 1)
        distances = taxonomy.distance(ranking[:, 0], labels)[ranking[:, 0] != labels].cpu().numpy()
        mean = f"mean {distances.mean():.2f}" if len(distances) else "no mistakes"
        mistakes[f"{name}: {mean}"] = distances
    marks = _distances(taxonomy)[1:]
    if len(marks) <= MOST_MARKS and (marks % 1 == 0).all() and taxonomy.height <= MOST_MARKS:
        edges = np.arange(0.5, taxonomy.height + 1)
    else:
        edges = np.linspace(0, taxonomy.height, 21)
    ax.hist(list(mistakes.values()), edges.tolist(), rwidth=0.8)
    _legend(ax, ax.containers[-len(mistakes) :], mistakes)
    ax.set(xlabel="distance from the label to the prediction", ylabel="mistakes")
    ax.margins(y=0.2)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    _tick_distances(ax, marks)
    return _figure(ax)


def back_off_curve(curves: Curve | Mapping[str, Curve], *, ax: Axes | None = None) -> Figure:
    """Correctness against specificity. Dots mark some thresholds, which are written on the first curve.

    Args:
        curves: What `metrics.back_off_curve` gives, or a dict of those by model name.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast import plots
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> curve = hf.metrics.back_off_curve(torch.randn(30, 3), torch.arange(30) % 3, taxonomy)
        >>> plots.back_off_curve(curve).savefig("back_off.png")
    """
    ax = _draw_curves(curves, "back_off_curve", MARKED_THRESHOLDS, ax)
    ax.set_title("Backing off, by threshold")
    return _figure(ax)


def calibration_curve(curves: Curve | Mapping[str, Curve], *, ax: Axes | None = None) -> Figure:
    """Specificity against the accuracy reached. Dots mark stated accuracies, written on the first curve.

    Args:
        curves: What `metrics.calibration_curve` gives, or a dict of those by name.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast import plots
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> logits, labels = torch.randn(200, 3), torch.arange(200) % 3
        >>> calibration = hf.prediction.calibrate(logits[:100], labels[:100], taxonomy)
        >>> curve = hf.metrics.calibration_curve(calibration, logits[100:], labels[100:])
        >>> plots.calibration_curve(curve).savefig("calibration.png")
    """
    ax = _draw_curves(curves, "calibration_curve", MARKED_ACCURACIES, ax)
    ax.set_title("Answers, by stated accuracy")
    return _figure(ax)


def _draw_curves(
    curves: Curve | Mapping[str, Curve], kind: str, marked: Sequence[float], ax: Axes | None
) -> Axes:
    ax, named = _axes(ax), curves if isinstance(curves, Mapping) else {"model": curves}
    is_turned = kind == "calibration_curve"
    lines: list[Any] = []
    for curve in named.values():
        if not isinstance(curve, Curve):
            raise TypeError(f"expected what metrics.{kind} gives, got {type(curve).__name__}")
        thresholds, correctness, specificity = (values.cpu().numpy() for values in curve)
        x, y = (correctness, specificity) if is_turned else (specificity, correctness)
        (line,) = ax.plot(x, y)
        marks = np.unique(np.searchsorted(thresholds, marked))
        marks = marks[marks < len(thresholds)]
        ax.plot(x[marks], y[marks], "o", color=line.get_color(), markersize=4)
        if not lines:
            # Where marks fall on one point, the last is written.
            for point, text in {(x[mark], y[mark]): f"{thresholds[mark]:.3g}" for mark in marks}.items():
                ax.annotate(
                    text, point, (-4, -10), textcoords="offset points", ha="right", c=line.get_color()
                )
        lines.append(line)
    titles = ["specificity: 0 is the root, and 1 a class", "share of correct predictions"]
    across, up = reversed(titles) if is_turned else titles
    ax.set(xlabel=across, ylabel=up)
    ax.margins(0.06, 0.08)
    if isinstance(curves, Mapping):
        _legend(ax, lines, named, "lower left")
    return ax


def _legend(ax: Axes, handles: Sequence[Any], names: Iterable[Any], place: Any = "best") -> None:
    """Names as they are. Matplotlib would read ``$`` as mathematics, and skip those that start with ``_``."""
    legend = ax.legend(handles, ["name"] * len(handles), frameon=False, loc=place)
    for text, name in zip(legend.get_texts(), names):
        text.set(text=str(name), parse_math=False, usetex=False)


def collapse_history(history: Sequence[Mapping[str, float]]) -> Figure:
    """The results of `CollapseStats.compute`, one for each epoch.

    Example:
        >>> import torch, haframe_fast as hf
        >>> from haframe_fast import plots
        >>> taxonomy = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > oak"])
        >>> stats = hf.CollapseStats(hf.build_frame(taxonomy, gamma=2))
        >>> stats.update(torch.randn(30, 3), torch.arange(30) % 3)
        >>> plots.collapse_history([stats.compute()]).savefig("collapse.png")
    """
    titles = {
        "angle_mean": "mean |cosine - S|",
        "angle_std": "standard deviation of cosine - S",
        "self_duality": "self-duality",
    }
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    epochs = range(1, len(history) + 1)
    for ax, (key, title) in zip(figure.subplots(1, len(titles)), titles.items()):
        ax.plot(epochs, [entry[key] for entry in history], "o-", markersize=4, label="raw means")
        ax.plot(
            epochs,
            [entry[f"centered_{key}"] for entry in history],
            "s--",
            markersize=4,
            label="centred means",
        )
        ax.set(title=title, xlabel="epoch", ylim=(0, 1.06 * ax.get_ylim()[1]))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.axes[0].legend(frameon=False, loc="lower left")
    return figure


def _axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    return Figure(figsize=size, layout="constrained").add_subplot() if ax is None else ax


def _figure(ax: Axes) -> Figure:
    return ax.figure.figure  # the top one, if `ax` is in a subfigure


def _distances(taxonomy: Taxonomy) -> np.ndarray:
    """The distinct distances, from 0 up."""
    return np.unique(np.append(0, taxonomy.tree.gaps) if taxonomy.is_tree else taxonomy.distance_matrix())


def _tick_distances(ax: Axes, marks: np.ndarray) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=bool((marks % 1 == 0).all()), min_n_ticks=1))
