"""The options of every command that reads a taxonomy file."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterable

from ..errors import TaxonomyError
from ..taxonomy import Name, Taxonomy
from ..taxonomy.io import FORMATS, Reading
from ..taxonomy.loading import load_file
from ..taxonomy.parents import RULES


def add_taxonomy_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the taxonomy")
    group.add_argument(
        "--format",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"one of {', '.join(FORMATS)} (default: told from the file's content)",
    )
    group.add_argument("--ranks", metavar="A,B,C", help="a table's rank columns, from the root down")
    group.add_argument(
        "--multiple-parents",
        choices=RULES,
        default="error",
        help="which parent a node with several keeps (default: error)",
    )
    group.add_argument("--classes", metavar="FILE", help="a file that lists the classes in label order")


def read_taxonomy(
    path: str | os.PathLike[str], args: argparse.Namespace, classes: Iterable[Name] | None = None
) -> Taxonomy:
    """Read `path` as the options say. `classes` is the label order where --classes gives none."""
    return read_with_notes(path, args, classes)[0]


def read_with_notes(
    path: str | os.PathLike[str], args: argparse.Namespace, classes: Iterable[Name] | None = None
) -> tuple[Taxonomy, Reading]:
    listed = classes if args.classes is None else args.classes
    try:
        source, names, reading = load_file(path, listed, args.format, args.ranks, args.multiple_parents)
    except TaxonomyError as error:
        raise TaxonomyError(as_flags(str(error))) from None
    for doubt in reading.doubts:
        print(f"haframe-fast: warning: {os.fspath(path)}: {as_flags(doubt)}", file=sys.stderr)
    return Taxonomy(source, names), reading


def as_flags(message: str) -> str:
    """Spell the arguments that a message advises as the command line takes them."""
    return re.sub(
        r"""(?<= )(format|ranks|classes|multiple_parents|method)=(?:["']([\w-]+)["'])?""",
        lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".rstrip(),
        message,
    )
