"""`haframe-fast predict`: a fitted model's named predictions, as CSV."""

from __future__ import annotations

import argparse
import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from .. import prediction
from .._core.files import write_atomically
from ..classifier import Classifier, load_classifier
from ..taxonomy import Name, Taxonomy
from ..training.recipe import blocks_of
from .arguments import check_output, device, number
from .embeddings import read_features

COLUMNS = ("row", "rank", "name", "probability", "label", "level")
# Where a formula could start: at a cell's start, also after blanks, and after the separators that
# spreadsheets in other locales split on. The last four signs are the full-width forms.
FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"\0\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r\n])""")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file from `fit --save`")
    add("features", metavar="FEATURES", help="an .npz file with `features`, or an .npy file")
    add("-o", "--output", metavar="CSV", help="write here (default: standard output)")
    add("-k", "--top", type=number(int, 1), default=1, metavar="K", help="predictions a row (default: 1)")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--rerank", action="store_true", help="rank by least expected distance")
    choose("--level", type=number(int, 1), help="predict nodes at this level; 1 is the root's children")
    choose("--threshold", type=float, help="back off to the deepest node with at least this probability")
    add(
        "--subtree",
        action="append",
        metavar="NAME",
        help="predict only under this node; repeat it to give a path",
    )
    add("--only", metavar="FILE", help="predict only the classes in this file, one name a line")
    add("--device", type=device, default="cpu", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    if args.threshold is not None and args.top != 1:
        raise ValueError("--threshold gives one node a row, and does not go with --top")
    if args.output is not None:
        check_output(args.output, [args.model, args.features, args.only])
    model, features = load_classifier(args.model, device=args.device), read_features(args.features)
    if (width := features.shape[1]) != model.head.in_features:
        raise ValueError(
            f"{args.features}: the model takes features of width {model.head.in_features}, got {width}"
        )
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    text.write(",".join(COLUMNS) + "\n")
    writer.writerows(_records(model, features, args))
    if args.output is not None:
        write_atomically(args.output, text.getvalue().encode())
        return
    try:
        print(text.getvalue(), end="", flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has what it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def spreadsheet_safe(name: Name) -> str:
    """`name` with an apostrophe before anything that a spreadsheet would run."""
    return FORMULA.sub(r"\1'", str(name))


@torch.no_grad()
def _records(model: Classifier, features: Tensor, args: argparse.Namespace) -> Iterator[tuple]:
    frame, taxonomy = model.frame, model.frame.taxonomy
    if taxonomy is None:
        raise ValueError(f"{args.model} has a frame of bare vectors, with no class names to predict")
    mask, start = _mask(taxonomy, args).to(frame.device), 0
    for block in blocks_of(features, taxonomy.num_classes):
        logits = model(block.to(frame.device, frame.dtype))
        if not (finite := logits.isfinite().all(1)).all():
            raise ValueError(
                f"{args.features}: row {start + int(finite.int().argmin())} gives logits that are not finite"
            )
        found = _predict(logits + mask, taxonomy, args)
        columns = (found.nodes.tolist(), found.names, found.probabilities.tolist(), found.labels.tolist())
        for row, places in enumerate(zip(*columns), start):  # type: ignore[arg-type]
            for rank, (node, name, probability, label) in enumerate(zip(*places), 1):
                if node >= 0:
                    level = int(taxonomy.tree.depths[node]) if taxonomy.is_tree else 1
                    yield (
                        row,
                        rank,
                        spreadsheet_safe(name),
                        float(f"{probability:.6g}"),
                        "" if label < 0 else label,
                        level,
                    )
        start += len(block)


def _predict(logits: Tensor, taxonomy: Taxonomy, args: argparse.Namespace) -> prediction.Prediction:
    if args.threshold is not None:
        return prediction.back_off(logits[:, None], taxonomy, args.threshold)
    if args.rerank:
        return prediction.rerank(logits, taxonomy, args.top)
    return prediction.top_k(logits, taxonomy, args.top, level=args.level)


def _mask(taxonomy: Taxonomy, args: argparse.Namespace) -> Tensor:
    """0 for each class that may be predicted, and -inf for the others."""
    mask = torch.zeros(taxonomy.num_classes)
    if args.subtree is None and args.only is None:
        return mask
    subtree = classes = None
    if args.subtree is not None:
        subtree = _as_named(args.subtree, taxonomy.tree.names)
    if args.only is not None:
        lines = Path(args.only).read_text(encoding="utf-8-sig").splitlines()
        classes = _as_named([line.strip() for line in lines if line.strip()], taxonomy.classes)
    return prediction.restrict(mask, taxonomy, subtree=subtree, classes=classes)


def _as_named(texts: list[str], known: Iterable[Name]) -> list[Name]:
    """Names may be integers, which arrive here as text."""
    names = {str(name): name for name in known}
    return [names.get(text, text) for text in texts]
