"""The options of every command that reads a taxonomy file."""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator

from ..errors import TaxonomyError
from ..taxonomy import Name, Taxonomy
from ..taxonomy.io import FORMATS, Job
from ..taxonomy.loading import load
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
        default="all",
        help="which parents a node with several keeps (default: all)",
    )
    group.add_argument("--classes", metavar="FILE", help="a file that lists the classes in label order")
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether the first row is a header, not data"
    )
    group.add_argument("--delimiter", metavar="TEXT", help="what separates fields, or the names of a path")
    group.add_argument("--encoding", metavar="NAME", help="the text's encoding, such as cp1250")
    group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")
    group.add_argument(
        "--missing",
        metavar="TEXT",
        action="append",
        help="text that stands for a blank rank; may be repeated",
    )


def read_taxonomy(
    path: str | os.PathLike[str], args: argparse.Namespace, classes: Iterable[Name] | None = None
) -> Taxonomy:
    """Read `path` as the options say. `classes` is the label order where --classes gives none."""
    return read_with_notes(path, args, classes)[0]


def read_with_notes(
    path: str | os.PathLike[str], args: argparse.Namespace, classes: Iterable[Name] | None = None
) -> tuple[Taxonomy, Job]:
    listed = classes if args.classes is None else args.classes
    try:
        job = Job(
            args.format, args.ranks, args.header, args.delimiter, args.encoding, args.sheet, args.missing
        )
        taxonomy = Taxonomy(*load(path, listed, args.multiple_parents, job))
    except TaxonomyError as error:
        raise TaxonomyError(as_flags(str(error))) from None
    for warning in job.warnings:
        print(f"haframe-fast: warning: {as_flags(warning)}", file=sys.stderr)
    return taxonomy, job


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Show each warning as one line, with flags in place of the options that it advises."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print(f"haframe-fast: warning: {as_flags(str(warning.message))}", file=sys.stderr)


def as_flags(message: str) -> str:
    """Spell the arguments that a message advises as the command line takes them."""

    def flag(found: re.Match[str]) -> str:
        name = f"--{found[1].replace('_', '-')}"
        if not found[2] or found[2] in ("True", "False"):
            return f"--no-{found[1]}" if found[2] == "False" else name
        value = ast.literal_eval(found[2])
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        return f"{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text.replace(chr(9), 'tab'))}"

    names = "format|ranks|classes|multiple_parents|method|header|delimiter|encoding|sheet|missing"
    quoted = r"""(?:"[^"\\\n]*"|'(?:[^'\\\n]|\\[t\\'])*')"""
    return re.sub(
        rf"(?<= )({names})=({quoted}|\[(?:(?:{quoted}|[1-9]\d*)(?:, |(?=\])))+\]|True|False)?", flag, message
    )
