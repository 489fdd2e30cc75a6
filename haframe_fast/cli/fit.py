"""`haframe-fast fit`: train a head on stored embeddings, beside a cross-entropy baseline."""

from __future__ import annotations

import argparse
import importlib
import io
import json
from pathlib import Path

import torch

from .._core.files import write_atomically
from ..taxonomy import Taxonomy
from ..training.examples import Examples
from .arguments import check_output, note
from .comparison import Comparison, Outcome, add_training_options, format_report
from .embeddings import add_table_options, read_labelling, read_rows
from .taxonomy_options import add_taxonomy_options

DEFAULT_SHARE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("taxonomy", metavar="TAXONOMY", help="a taxonomy file")
    parser.add_argument("train", metavar="TRAIN", help="features and labels: .npz, CSV, Parquet or .npy")
    parser.add_argument("--test", metavar="TEST", help="the rows to score (default: the validation rows)")
    parser.add_argument(
        "--validation",
        "--val",  # a prefix that --validation-labels shares
        type=_file_or_share,
        default=DEFAULT_SHARE,
        metavar="FILE|SHARE",
        help="the rows that a sweep chooses on: a file, or a share of TRAIN (default: %(default)s)",
    )
    for option, rows in {"--labels": "TRAIN", "--test-labels": "TEST", "--validation-labels": "FILE"}.items():
        parser.add_argument(option, metavar="LABELS", help=f"the labels of {rows}: lines, a table or .npy")
    parser.add_argument(
        "--partial-labels",
        action="store_true",
        help="a label that has classes below it stands for an unknown one of them",
    )
    parser.add_argument("--save", metavar="MODEL", help="write the head and its frame here, as safetensors")
    parser.add_argument("--plots", metavar="FOLDER", help="write four PNG pictures here; needs matplotlib")
    add_training_options(parser)
    add_table_options(parser)
    add_taxonomy_options(parser)


def run(args: argparse.Namespace) -> None:
    validation_path = args.validation if isinstance(args.validation, str) else None
    paths = [args.train, validation_path, args.test]
    label_paths = [args.labels, args.validation_labels, args.test_labels]
    if any(labels and not path for path, labels in zip(paths, label_paths)):
        raise ValueError("--test-labels needs --test, and --validation-labels needs a --validation file")
    if args.save is not None:
        check_output(args.save, [args.taxonomy, args.classes, *paths, *label_paths])
    rows = read_rows(args.train, args, None, args.labels or args.train)
    assert rows.labels is not None
    labelling = read_labelling(rows.labels, args)
    taxonomy, train = (
        labelling.taxonomy,
        Examples(rows.features, torch.from_numpy(labelling.encode(rows.labels))),
    )
    if args.partial_labels and train.labels.max() < taxonomy.num_classes:
        note(f"--partial-labels has no effect: no label of {args.train} names a group of the other classes")

    def read(path: str, labels_from: str | None) -> Examples:
        features, _, _, labels = read_rows(path, args, rows.columns, labels_from or path)
        if (width := features.shape[1]) != (expected := train.features.shape[1]):
            raise ValueError(
                f"{path}: expected features of width {expected}, as in {args.train}, got {width}"
            )
        assert labels is not None
        return Examples(features, torch.from_numpy(labelling.encode(labels)))

    validation = read(validation_path, args.validation_labels) if validation_path else args.validation
    test = None if args.test is None else read(args.test, args.test_labels)
    comparison = Comparison(taxonomy, args, track_collapse=args.plots is not None)
    if args.plots is not None:
        _prepare_plots(Path(args.plots).expanduser())

    outcome = comparison.run(train, validation, test)
    try:
        if args.save is not None:
            outcome.classifier.input_names = rows.columns
            outcome.classifier.save(args.save)
    finally:  # neither a full disk nor a closed pipe should cost the other result
        print(json.dumps(outcome.report, indent=2) if args.json else format_report(outcome.report))
    if args.plots is not None:
        _write_plots(
            Path(args.plots).expanduser(), outcome, taxonomy, [gamma for gamma, _ in comparison.grid]
        )


def _file_or_share(text: str) -> str | float:
    try:
        share = float(text)
    except ValueError:
        return text
    if not 0 < share < 1:
        raise argparse.ArgumentTypeError(f"expected a file, or a share between 0 and 1, got {text}")
    return share


def _prepare_plots(folder: Path) -> None:
    try:
        importlib.import_module("..plots", __package__)
    except ImportError as error:
        raise ValueError(str(error)) from None
    folder.mkdir(parents=True, exist_ok=True)


def _write_plots(folder: Path, outcome: Outcome, taxonomy: Taxonomy, gammas: list[float]) -> None:
    from .. import plots

    if len(set(gammas)) == 1 and taxonomy.is_tree:  # with no tree, other gammas may have no frame
        gammas = [gammas[0] * factor for factor in (0.5, 1, 2, 4)]
    predicted = {"frame": outcome.frame.predicted, "cross-entropy": outcome.baseline.predicted}
    figures = {
        "similarity_curves": plots.similarity_curves(taxonomy, sorted(set(gammas))),
        "similarity_matrix": plots.similarity_matrix(outcome.classifier.frame),
        "severity_histogram": plots.severity_histogram(predicted, outcome.labels, taxonomy),
        "collapse_history": plots.collapse_history(outcome.frame.collapse),
    }
    for name, figure in figures.items():
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=130)
        write_atomically(folder / f"{name}.png", picture.getvalue())
