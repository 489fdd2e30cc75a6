"""The options of every command that reads a taxonomy file."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator

from ..errors import TaxonomyError
from ..inputs.reading import FORMATS, Reading, checked
from ..taxonomy import Name, Taxonomy
from ..taxonomy.loading import load
from ..taxonomy.parents import RULES

OPTIONS = [field.name for field in dataclasses.fields(Reading) if field.compare]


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
        "--columns",
        type=_roles,
        metavar="ROLE=A,ROLE=B",
        help="a table's id, parent, name, label, code, path, depth or children column, by title or number",
    )
    group.add_argument("--separator", metavar="TEXT", help="what separates the names in one cell")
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
    group.add_argument("--skip", type=int, metavar="N", help="the lines above the header or the data")
    group.add_argument("--skip-lines", metavar="2,80", help="the numbers of other lines that hold no data")
    group.add_argument("--delimiter", metavar="TEXT", help="what separates fields, or the names of a path")
    group.add_argument("--encoding", metavar="NAME", help="the text's encoding, such as cp1250")
    group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")
    group.add_argument(
        "--key", metavar="NAME", help="the key of a JSON or YAML object that holds the hierarchy"
    )
    group.add_argument(
        "--missing",
        metavar="TEXT",
        action="append",
        help="text that stands for a blank rank; may be repeated",
    )


def _roles(text: str) -> dict[str, str]:
    return dict(part.partition("=")[::2] for part in re.split(r",(?=\w+=)", text))


def read_taxonomy(
    path: str | os.PathLike[str], args: argparse.Namespace, classes: Iterable[Name] | None = None
) -> Taxonomy:
    """Read `path` as the options say. `classes` is the label order where --classes gives none."""
    return read_with_reading(path, args, classes)[0]


def read_with_reading(
    path: str | os.PathLike[str],
    args: argparse.Namespace,
    classes: Iterable[Name] | None = None,
    needs_order: bool = True,
) -> tuple[Taxonomy, Reading]:
    listed = classes if args.classes is None else args.classes
    try:
        with warnings_as_lines():
            given = checked(**{name: getattr(args, name) for name in OPTIONS})
            return load(Taxonomy, path, listed, args.multiple_parents, given, needs_order)
    except TaxonomyError as error:
        raise TaxonomyError(as_flags(str(error))) from None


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
    text = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\d+)"""
    value = rf"{text}|\[(?:{text}(?:, )?)*\]|\{{(?:{text}: {text}(?:, )?)+\}}|True|False"
    names = "|".join([*OPTIONS, "classes", "multiple_parents", "method"])
    return re.sub(
        rf"(?<![^ ])({names})=(?![a-z])({value})?(?:,(?= (?:{names})=(?:{value})))?", _flag, message
    )


def _flag(found: re.Match[str]) -> str:
    name = found[1].replace("_", "-")
    try:
        value = ast.literal_eval(found[2] or "True")
    except SyntaxError:  # a name that only looks like an option
        return found[0]
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, dict):
        value = [f"{role}={title}" for role, title in value.items()]
    if not isinstance(value, list):
        value = [value]
    texts = value if name == "missing" else [",".join(map(str, value)).replace("\t", "tab")]
    return " ".join(f"--{name}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}" for text in texts)
