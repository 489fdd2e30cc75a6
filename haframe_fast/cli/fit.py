"""`haframe-fast fit`: train a head on stored embeddings, beside a cross-entropy baseline."""

from __future__ import annotations

import argparse
import importlib
import io
import json
import os
from pathlib import Path
from typing import Any

import torch

from .._core.files import write_atomically
from ..metrics.answers import ACCURACIES
from ..prediction.calibration import rows_needed
from ..training.examples import Examples
from ..training.temperature import HELD_SHARE
from .arguments import check_output, note
from .comparison import Comparison
from .embeddings import add_table_options, read_labelling, read_rows
from .report import TITLES, answer_title, format_report
from .taxonomy_options import add_taxonomy_options
from .training_options import add_training_options

ROLES = ("validation", "test", "calibration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("taxonomy", metavar="TAXONOMY", help="a taxonomy file")
    parser.add_argument("train", metavar="TRAIN", help="features and labels: .npz, CSV, Parquet or .npy")
    parser.add_argument("--test", metavar="TEST", help="the rows to score (default: the validation rows)")
    parser.add_argument(
        "--validation",
        "--val",  # a prefix that --validation-labels shares
        type=_file_or_share,
        default=HELD_SHARE,
        metavar="FILE|SHARE",
        help="the rows that settings are chosen on: a file, or a share of TRAIN (default: %(default)s)",
    )
    parser.add_argument(
        "--calibration",
        type=_file_or_share,
        metavar="FILE|SHARE",
        help="rows that no model trains on, from which `predict --accuracy` can answer",
    )
    parser.add_argument("--labels", metavar="LABELS", help="the labels of TRAIN: lines, a table or .npy")
    for role in ROLES:
        parser.add_argument(f"--{role}-labels", metavar="LABELS", help=f"those of the --{role} file")
    parser.add_argument(
        "--partial-labels",
        action="store_true",
        help="a label that has classes below it stands for an unknown one of them",
    )
    parser.add_argument("--save", metavar="MODEL", help="write the head and its frame here, as safetensors")
    parser.add_argument("--plots", metavar="FOLDER", help="write PNG pictures here; needs matplotlib")
    add_training_options(parser)
    add_table_options(parser)
    add_taxonomy_options(parser)


def run(args: argparse.Namespace) -> None:
    _check_paths(args)
    rows = read_rows(args.train, args, None, args.labels or args.train)
    assert rows.labels is not None
    labelling = read_labelling(rows.labels, args)
    taxonomy = labelling.taxonomy
    train = Examples(rows.features, torch.from_numpy(labelling.encode(rows.labels)))
    if args.partial_labels and train.labels.max() < taxonomy.num_classes:
        note(f"--partial-labels has no effect: no label of {args.train} names a group of the other classes")

    def read(path: Any, labels_from: str | None) -> Any:
        if not isinstance(path, str):
            return path  # a share, or None
        features, _, _, labels = read_rows(path, args, rows.columns, labels_from or path)
        if (width := features.shape[1]) != (expected := train.features.shape[1]):
            raise ValueError(
                f"{path}: expected features of width {expected}, as in {args.train}, got {width}"
            )
        assert labels is not None
        return Examples(features, torch.from_numpy(labelling.encode(labels)))

    others = {role: read(getattr(args, role), getattr(args, f"{role}_labels")) for role in ROLES}
    comparison = Comparison(taxonomy, args, train, **others, track_collapse=args.plots is not None)
    if args.plots is not None:
        _prepare_plots(Path(args.plots).expanduser())

    comparison.run()
    try:
        if args.save is not None:
            comparison.classifier.input_names = rows.columns
            comparison.classifier.save(args.save)
    finally:  # neither a full disk nor a closed pipe should cost the other result
        print(json.dumps(comparison.report, indent=2) if args.json else format_report(comparison.report))
    if args.plots is not None:
        _write_plots(Path(args.plots).expanduser(), comparison)


def _check_paths(args: argparse.Namespace) -> None:
    files, label_files = {"train": args.train}, [args.labels]
    for role in ROLES:
        label_files.append(labels := getattr(args, f"{role}_labels"))
        if isinstance(path := getattr(args, role), str):
            files[role] = path
        elif labels:
            raise ValueError(f"--{role}-labels needs --{role} with a file")
    if args.save is not None:
        check_output(args.save, [args.taxonomy, args.classes, *files.values(), *label_files])
    if "calibration" in files:
        calibration = os.path.expanduser(files.pop("calibration"))
        for role, path in files.items():
            if os.path.samefile(calibration, os.path.expanduser(path)):
                raise ValueError(
                    f"{path} is also the {role} file, and calibration needs rows of its own: give another "
                    "file, or a share of the training rows such as 0.1"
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


def _write_plots(folder: Path, comparison: Comparison) -> None:
    from .. import plots

    taxonomy, gammas = comparison.taxonomy, comparison.args.gamma
    if len(gammas) == 1 and taxonomy.is_tree:  # with no tree, other gammas may have no frame
        gammas = [gammas[0] * factor for factor in (0.5, 1, 2, 4)]
    predicted = {TITLES[name]: labels for name, labels in comparison.predicted.items()}
    figures = {
        "similarity_curves": plots.similarity_curves(taxonomy, sorted(gammas)),
        "similarity_matrix": plots.similarity_matrix(comparison.classifier.frame),
        "severity_histogram": plots.severity_histogram(predicted, comparison.scored.labels, taxonomy),
        "collapse_history": plots.collapse_history(comparison.collapse),
    }
    if rows := comparison.report["settings"]["calibration_rows"]:
        accuracies = [accuracy for accuracy in ACCURACIES if rows_needed(accuracy) <= rows]
        curves = {answer_title(size): curve for size, curve in comparison.answers(accuracies).items()}
        figures["calibration_curve"] = plots.calibration_curve(curves)
    for name, figure in figures.items():
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=130)
        write_atomically(folder / f"{name}.png", picture.getvalue())
