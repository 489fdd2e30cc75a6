"""Newick: ``((a:0.1,b:0.2)inner,c);``. Branch lengths and comments are passed over."""

from __future__ import annotations

import re
from typing import NoReturn

from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest
from ..names import show
from ..tree import Name
from .delimited import COMMENTS
from .reading import Reading
from .source import line_at

_GAP = r"\s*(?:\[[^\]]*\]\s*)*"
_LABEL = r"""(?:'([^']*(?:''[^']*)*)'|"([^"]*)"|([^\s()\[\],:;'"][^()\[\],:;\n]*))"""
_LENGTH = r":" + _GAP + r"(?:[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)"
NODE = re.compile(f"{_GAP}(?:{_LABEL}{_GAP})?(?:{_LENGTH}{_GAP})?")
START = re.compile(r"^[ \t]*(?:\[[^\]\n]*\][ \t]*)*\(", re.MULTILINE)


def is_newick(text: str) -> bool:
    start = START.search(text, 0, 1_000_000)
    if not start:
        return False
    before = [line for line in text[: start.start()].split("\n") if line.strip()]
    titles = [line for line in before if not line.lstrip().startswith((*COMMENTS, "["))]
    is_closed = text[-1000:].rstrip().endswith(";")
    # "(root),animal" and "(none) > a" start other formats.
    is_name = re.match(r"[^(),\n]*\)[^\n;]*\n\s*[^\s,)]", text[start.end() : start.end() + 1000])
    return not is_name and (not titles or (is_closed and len(titles) < 4 and ";" not in "".join(titles)))


def read_newick(text: str, reading: Reading) -> Forest:
    start = START.search(text)
    if not start:
        raise TaxonomyError("expected a Newick tree, which starts with '('")
    text = text[: start.start()] + re.sub(r"(?m)^#.*", "", text[start.start() :])
    names: list[Name] = []
    parents: list[int] = []
    position, above, depth, closed = start.end() - 1, -1, 0, None
    while True:
        found = NODE.match(text, position)
        assert found is not None  # every part is optional
        single, double, bare = found.groups()
        label = (bare or double or (single or "").replace("''", "'")).strip()
        position = found.end() + 1
        mark = text[position - 1 : position]
        if mark == "(" and closed is None and not found.group().strip()[:1].strip("["):
            names.append("")
            parents.append(above)
            above, depth = len(names) - 1, depth + 1
            limits.check_nesting(depth)
            continue
        if mark not in ((",", ")") if depth else (";", "")):
            _refuse(text, position - 1, mark, depth)
        if closed is not None:
            names[closed] = label
        elif label:
            names.append(label)
            parents.append(above)
            limits.check_nodes(len(names))
        else:
            raise TaxonomyError(f"{_place(text, position - 1)} has a leaf with no name")
        if not depth:
            break
        closed = None
        if mark == ")":
            closed, above, depth = above, parents[above], depth - 1
    if re.sub(r"\[[^\[\]]*\]", "", text[position:]).strip():
        raise TaxonomyError(f"{_place(text, position)} has more text after the tree; a file holds one tree")
    reading.found = "newick"
    if re.search(r":\s*[\d.]", text):
        reading.notes.append("branch lengths are not used")
    return Forest.from_parents(names, parents)


def _place(text: str, position: int) -> str:
    return f"line {line_at(text, position)}, near {show(text[max(0, position - 20) : position + 10])},"


def _refuse(text: str, position: int, mark: str, depth: int) -> NoReturn:
    if depth and mark in ("", ";"):
        raise TaxonomyError(f"{_place(text, position)} ends the Newick tree with {depth} '(' not closed")
    raise TaxonomyError(
        f"{_place(text, position)} has an unexpected {mark!r}; in Newick, a name with ( ) [ ] : ; or , "
        "needs single quotes"
    )
