import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import haframe_fast as hf
from haframe_fast import synthetic
from tests.classifier.trees import NO_TREE, small_tree

plots = pytest.importorskip("haframe_fast.plots", exc_type=ImportError)


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes[0]


def test_the_marks_on_a_curve_are_the_frames_cosines():
    tree = small_tree()
    marks = drawn(plots.similarity_curves(tree, [2])).lines[1]
    cosines = hf.build_frame(tree, gamma=2).similarity(0)[[0, 3, 2, 1]]  # cat to cat, dog, owl, fern
    assert marks.get_xdata().tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(marks.get_ydata(), cosines, atol=1e-6)


def test_the_matrix_is_in_tree_order():
    tree = hf.Taxonomy.from_paths([("$a^$", "x"), ("b", "y"), ("$a^$", "z"), ("b", "w")])
    frame = hf.build_frame(tree, gamma=1)
    ax, order = drawn(plots.similarity_matrix(frame)), [0, 2, 1, 3]
    np.testing.assert_allclose(ax.images[0].get_array(), frame.similarity()[order][:, order])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a^$", "b"]


def test_a_large_matrix_is_sampled_and_says_so():
    frame = hf.build_frame(synthetic.ranked_taxonomy(100_000), gamma=3)
    ax = drawn(plots.similarity_matrix(frame, max_classes=20))
    assert ax.images[0].get_array().shape == (20, 20)
    assert "20 of 100,000" in ax.get_xlabel()


def test_the_histogram_counts_mistakes_only():
    target = torch.zeros(5, dtype=torch.int64)
    predictions = {"some": torch.tensor([0, 3, 3, 1, 0]), "none": target}
    ax = drawn(plots.severity_histogram(predictions, target, small_tree()))
    assert [bars.datavalues.tolist() for bars in ax.containers] == [[2, 0, 1], [0, 0, 0]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["some: mean 1.67", "none: no mistakes"]


@pytest.mark.parametrize(
    "tree", [synthetic.chain_taxonomy(300), hf.Taxonomy.from_distances(NO_TREE)], ids=repr
)
def test_deep_trees_and_other_distances(tree):
    target = torch.arange(tree.num_classes)
    ax = drawn(plots.severity_histogram(target.roll(1), target, tree))
    assert ax.containers[0].datavalues.sum() == tree.num_classes
    assert drawn(plots.similarity_curves(tree, [3])).lines[0].get_xdata().max() == tree.height


def test_the_back_off_curves_mark_their_thresholds():
    curve = hf.metrics.back_off_curve(torch.randn(30, 5), torch.arange(30) % 5, small_tree(), 10)
    ax = drawn(plots.back_off_curve({"one": curve, "two": curve}))
    assert ax.lines[0].get_xydata().T.tolist() == [curve.specificity.tolist(), curve.correctness.tolist()]
    assert [text.get_text() for text in ax.texts] == ["0.3", "0.5", "0.7", "0.9", "1"]
    assert ax.texts[1].xy == (curve.specificity[4], curve.correctness[4])
    assert [text.get_text() for text in ax.get_legend().texts] == ["one", "two"]
    with pytest.raises(TypeError, match="back_off_curve gives, got Tensor"):
        plots.back_off_curve(torch.randn(30, 5))


def test_the_calibration_curve_marks_its_accuracies():
    logits, labels = 3 * torch.randn(60, 5), torch.arange(60) % 5
    calibration = hf.prediction.calibrate(logits, labels, small_tree())
    curve = hf.metrics.calibration_curve(calibration, logits, labels)
    assert curve.thresholds[-1] == 0.98  # 60 rows cannot back 0.99
    ax = drawn(plots.calibration_curve(curve))
    assert ax.lines[0].get_xydata().T.tolist() == [curve.correctness.tolist(), curve.specificity.tolist()]
    assert ax.texts[-1].get_text() == "0.95" and "specificity" in ax.get_ylabel()


def test_legends_show_names_as_they_are():
    logits, labels, names = torch.randn(30, 5), torch.arange(30) % 5, ["run_$1_$2", "_base", r"$\alpha$"]
    curves = dict.fromkeys(names, hf.metrics.back_off_curve(logits, labels, small_tree(), 10))
    for figure in (
        plots.back_off_curve(curves),
        plots.calibration_curve(curves),
        plots.severity_histogram(dict.fromkeys(names, logits), labels, small_tree()),
    ):
        texts = drawn(figure).get_legend().texts
        assert [text.get_text().split(":")[0] for text in texts] == names
        assert not any(text.get_parse_math() for text in texts)


def test_the_collapse_history_has_raw_and_centred_lines():
    stats, history = hf.CollapseStats(hf.build_frame(small_tree(), gamma=2)), []
    for _ in range(3):
        stats.update(torch.randn(5, 5), torch.arange(5))
        history.append(stats.compute())
    raw, centred = drawn(plots.collapse_history(history)).lines
    assert list(raw.get_ydata()) == [entry["angle_mean"] for entry in history]
    assert list(centred.get_ydata()) == [entry["centered_angle_mean"] for entry in history]


def test_the_extras_are_optional():
    code = """
import importlib, sys
sys.modules.update(matplotlib=None, torchmetrics=None)
import haframe_fast, haframe_fast.cli.fit
for name in ("plots", "torchmetrics"):
    try:
        importlib.import_module(f"haframe_fast.{name}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "pip install matplotlib" in output and "pip install torchmetrics" in output
