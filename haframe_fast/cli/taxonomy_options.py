"""The options of every command that reads a taxonomy file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable

from ..taxonomy import Name, Taxonomy
from ..taxonomy.readers import FORMATS


def add_taxonomy_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the taxonomy")
    group.add_argument("--format", choices=FORMATS, help="the file's format (default: told from its content)")
    group.add_argument("--ranks", metavar="A,B,C", help="a table's rank columns, from the root down")
    group.add_argument(
        "--multiple-parents",
        choices=("error", "first", "deepest"),
        default="error",
        help="which parent a node with several keeps (default: error)",
    )
    group.add_argument("--classes", metavar="FILE", help="a file that lists the classes in label order")


def read_taxonomy(
    path: str | os.PathLike[str], args: argparse.Namespace, classes: Iterable[Name] | None = None
) -> Taxonomy:
    """Read `path` as the options say. `classes` is the label order where --classes gives none."""
    return Taxonomy.read(
        path,
        classes=classes if args.classes is None else args.classes,
        format=args.format,
        ranks=None if args.ranks is None else args.ranks.split(","),
        multiple_parents=args.multiple_parents,
    )
