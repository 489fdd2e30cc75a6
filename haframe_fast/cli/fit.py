"""`haframe-fast fit`: train a head on stored embeddings, beside a cross-entropy baseline."""

from __future__ import annotations

import argparse
import importlib
import io
import json
import sys
from pathlib import Path

from .._core.files import write_atomically
from ..taxonomy import Taxonomy
from ..training.recipe import Examples
from .arguments import check_output
from .comparison import Comparison, Outcome, add_training_options, format_report
from .embeddings import read_labelled
from .taxonomy_options import add_taxonomy_options, read_taxonomy

DEFAULT_SHARE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("taxonomy", metavar="TAXONOMY", help="a taxonomy file")
    parser.add_argument("train", metavar="TRAIN.npz", help="holds `features`, `labels` and, best, `classes`")
    parser.add_argument("--test", metavar="TEST.npz", help="the rows to score (default: the validation rows)")
    parser.add_argument(
        "--validation",
        type=_file_or_share,
        default=DEFAULT_SHARE,
        metavar="FILE|SHARE",
        help="the rows that a sweep chooses on: a file, or a share of TRAIN (default: %(default)s)",
    )
    parser.add_argument("--save", metavar="MODEL", help="write the head and its frame here, as safetensors")
    parser.add_argument("--plots", metavar="FOLDER", help="write four PNG pictures here; needs matplotlib")
    add_training_options(parser)
    add_taxonomy_options(parser)


def run(args: argparse.Namespace) -> None:
    validation_path = args.validation if isinstance(args.validation, str) else None
    if args.save is not None:
        check_output(args.save, [args.taxonomy, args.train, args.test, validation_path, args.classes])
    train = read_labelled(args.train)
    taxonomy = read_taxonomy(args.taxonomy, args, train.classes)
    classes = train.classes if train.classes is not None and args.classes is None else taxonomy.classes
    if train.classes is None and args.classes is None:
        first = ", ".join(f"{label} is {name!r}" for label, name in enumerate(classes[:3]))
        print(
            f"note: {args.train} has no `classes`, so labels follow the taxonomy: {first}, ...",
            file=sys.stderr,
        )

    def read(path: str) -> Examples:
        examples = read_labelled(path).in_order(classes)
        if (width := examples.features.shape[1]) != (expected := train.features.shape[1]):
            raise ValueError(
                f"{path}: expected features of width {expected}, as in {args.train}, got {width}"
            )
        return examples

    validation = read(validation_path) if validation_path else args.validation
    splits = train.in_order(classes), validation, None if args.test is None else read(args.test)
    comparison = Comparison(taxonomy, args, track_collapse=args.plots is not None)
    if args.plots is not None:
        _prepare_plots(Path(args.plots))

    outcome = comparison.run(*splits)
    try:
        if args.save is not None:
            outcome.classifier.save(args.save)
    finally:  # neither a full disk nor a closed pipe should cost the other result
        print(json.dumps(outcome.report, indent=2) if args.json else format_report(outcome.report))
    if args.plots is not None:
        _write_plots(Path(args.plots), outcome, taxonomy, [gamma for gamma, _ in comparison.grid])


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
