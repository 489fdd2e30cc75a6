"""`haframe-fast predict`: a fitted model's named predictions, as CSV."""

from __future__ import annotations

import argparse
import csv
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import prediction
from .._core.files import escape_cell, write_atomically
from ..classifier import MAX_NODES, Classifier, load_classifier, logits_in_chunks
from ..inputs.features import read_names
from ..inputs.rows import NUMBER
from ..taxonomy import Taxonomy
from .arguments import check_output, device, number
from .embeddings import add_table_options, read_rows

COLUMNS = ("row", "rank", "name", "probability", "label", "level")
SIZES = {str(size or "classes"): size for size in MAX_NODES}
CONTROL = re.compile(r"[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # and the marks that reorder text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file from `fit --save`")
    add("features", metavar="FEATURES", help="an .npz file with `features`, .npy, CSV or Parquet")
    add("-o", "--output", metavar="CSV", help="write here (default: standard output)")
    add("-k", "--top", type=number(int, 1), default=1, metavar="K", help="predictions a row (default: 1)")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--rerank", action="store_true", help="rank by least expected distance")
    choose(
        "--level", type=_level, help="predict nodes of this rank, or at this depth: 1 is the root's children"
    )
    choose("--threshold", type=float, help="back off to the deepest node with at least this probability")
    choose("--accuracy", type=float, help="give answers that are right this often; needs `fit --calibration`")
    add(
        "--max-nodes", choices=SIZES, help="in such an answer (default: 1), or a set of any number of classes"
    )
    add(
        "--subtree",
        action="append",
        metavar="NAME",
        help="predict only under this node; repeat it to give a path",
    )
    add("--subtrees", nargs="+", action="extend", metavar="PATH", help="predict under any of these nodes")
    add("--only", metavar="FILE", help="predict only the classes in this file, one name a line")
    add("--device", type=device, default="cpu", help="(default: %(default)s)")
    add_table_options(parser)


def _level(text: str) -> int | str:
    return number(int, 1)(text) if NUMBER.fullmatch(text) else text


def run(args: argparse.Namespace) -> None:
    if args.threshold is not None and args.top != 1:
        raise ValueError("--threshold gives one node a row, and does not go with --top")
    if args.accuracy is None and args.max_nodes is not None:
        raise ValueError("--max-nodes needs --accuracy")
    if args.accuracy is not None and args.top != 1:
        raise ValueError("--accuracy does not go with --top: --max-nodes allows several nodes in an answer")
    if args.accuracy is not None and _is_restricted(args):
        raise ValueError("--accuracy holds for all classes, and not with --subtree, --subtrees or --only")
    if args.output is not None:
        check_output(args.output, [args.model, args.features, args.only])
    model = load_classifier(args.model, device=args.device)
    features, _, ids, _ = read_rows(args.features, args, model.input_names)
    if (width := features.shape[1]) != model.body.in_features:
        raise ValueError(
            f"{args.features}: the model takes features of width {model.body.in_features}, got {width}"
        )
    on_terminal = args.output is None and sys.stdout.isatty()

    def cell(value: Any) -> Any:
        """Text that a spreadsheet will not run, and a terminal will not obey."""
        safe = escape_cell(str(value))
        return CONTROL.sub(lambda found: ascii(found[0])[1:-1], safe) if on_terminal else safe

    text, header = io.StringIO(), list(COLUMNS)
    if ids is not None:
        header.append(cell(f"input_{ids[0]}" if ids[0] in COLUMNS else ids[0]))
    csv.writer(text, lineterminator="\n").writerow(header)
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row, rank, name, *rest in _records(model, features, args):
        if ids is not None:
            value = ids[1][row]
            rest.append(value if value is None or NUMBER.fullmatch(str(value)) else cell(value))
        writer.writerow((row, rank, cell(name), *rest))
    if args.output is None:
        print(text.getvalue(), end="")
    else:
        write_atomically(args.output, text.getvalue().encode())


def _records(model: Classifier, features: Tensor, args: argparse.Namespace) -> Iterator[tuple]:
    if (taxonomy := model.frame.taxonomy) is None:
        raise ValueError(f"{args.model} has a frame of bare vectors, with no class names to predict")
    mask, predict = _mask(taxonomy, args).to(model.frame.device), _predictor(model, taxonomy, args)
    levels = taxonomy._node_tables(model.frame.device).levels.tolist() if taxonomy.is_tree else None
    for chunk, logits in logits_in_chunks(model, features, taxonomy.num_classes):
        found = predict(logits + mask)
        columns = (found.nodes.tolist(), found.names, found.probabilities.tolist(), found.labels.tolist())
        for row, places in enumerate(zip(*columns), chunk.start):  # type: ignore[arg-type]
            for rank, (node, name, probability, label) in enumerate(zip(*places), 1):
                if node >= 0:
                    level = 1 if levels is None else levels[node]
                    yield row, rank, name, float(f"{probability:.6g}"), "" if label < 0 else label, level


def _predictor(
    model: Classifier, taxonomy: Taxonomy, args: argparse.Namespace
) -> Callable[[Tensor], prediction.Prediction]:
    """From logits to nodes of shape (rows, places)."""
    if args.accuracy is not None:
        calibration = model.calibration(args.accuracy, SIZES[args.max_nodes or "1"])
        if calibration.max_nodes == 1:
            return lambda logits: calibration.predict(logits[:, None], class_dim=-1)
        return calibration.predict
    if args.threshold is not None:
        return lambda logits: prediction.back_off(logits[:, None], taxonomy, args.threshold, class_dim=-1)
    if args.rerank:
        return lambda logits: prediction.rerank(logits, taxonomy, args.top)
    return lambda logits: prediction.top_k(logits, taxonomy, args.top, level=args.level)


def _is_restricted(args: argparse.Namespace) -> bool:
    return args.subtree is not None or args.subtrees is not None or args.only is not None


def _mask(taxonomy: Taxonomy, args: argparse.Namespace) -> Tensor:
    """0 for each class that may be predicted, and -inf for the others."""
    mask = torch.zeros(taxonomy.num_classes)
    if not _is_restricted(args):
        return mask
    subtree = args.subtree
    if subtree is not None and len(subtree) == 1:  # one name may be a whole path
        subtree = subtree[0]
    classes = None if args.only is None else list(filter(None, read_names(args.only)))
    return prediction.restrict(mask, taxonomy, subtree=subtree, subtrees=args.subtrees, classes=classes)
