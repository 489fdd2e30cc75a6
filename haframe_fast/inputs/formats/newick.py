"""Newick: ``((a:0.1,b:0.2)inner,c);``. Branch lengths and comments are passed over."""

import re

from ..._core.names import Name, show
from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest
from ..reading import Reading
from ..source import Text, line_at

_GAP = r"\s*(?:\[[^\]]*\]\s*)*"
_LABEL = r"""(?:'([^']*(?:''[^']*)*)'|"([^"]*)"|([^\s()\[\],:;'"][^()\[\],:;\n]*))"""
_LENGTH = r":" + _GAP + r"(?:[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)"
NODE = re.compile(rf"{_GAP}(?:{_LABEL}{_GAP})?(?:{_LENGTH}{_GAP})?(.?)")
START = re.compile(r"^[ \t]*(?:\[[^\]\n]*\][ \t]*)*\(", re.MULTILINE)


def is_newick(content: Text) -> bool:
    text = content.text
    if not (start := START.search(text, 0, 1_000_000)):
        return False
    titles = [line for _, line in Text(text[: start.start()]).lines() if not line.lstrip().startswith("[")]
    is_closed = text[-1000:].rstrip().endswith(";")
    # "(root),animal" and "(none) > a" start other formats.
    is_name = re.match(r"[^(),\n]*\)[^\n;]*\n\s*[^\s,)]", text[start.end() : start.end() + 1000])
    return not is_name and (not titles or (is_closed and len(titles) < 4 and ";" not in "".join(titles)))


def read(content: Text, reading: Reading) -> Forest:
    text = content.text
    if text.count(",") + text.count("(") > limits.MAX_NODES:
        limits.check_nodes(len(re.sub(r"'[^']*'|\[[^]]*]|[^,('[]+", "", text)))
    if not (start := START.search(text)):
        raise TaxonomyError("expected a Newick tree, which starts with '('")
    text = text[: start.start()] + re.sub(r"(?m)^#.*", "", text[start.start() :])
    names: list[Name] = []
    parents: list[int] = []
    above, depth, closed = -1, 0, None  # a label after ")" names the node that was closed
    for found in NODE.finditer(text, start.end() - 1):  # with no gaps, as every part is optional
        single, double, bare, mark = found.groups()
        label = bare.strip() if bare else (double or single or "").replace("''", "'").strip()
        if mark == "(" and closed is None and not label:
            names.append("")
            parents.append(above)
            above, depth = len(names) - 1, depth + 1
            limits.check_nesting(depth)
            continue
        if mark not in ((",", ")") if depth else (";", "")):
            problem = f"has an unexpected {mark!r}; in Newick, a name with ( ) [ ] : ; or , needs quotes"
            if depth and mark in ("", ";"):
                problem = f"ends the Newick tree with {depth} '(' not closed"
            raise TaxonomyError(f"{_place(text, found.end() - 1)} {problem}")
        if closed is not None:
            names[closed] = label
        elif label:
            names.append(label)
            parents.append(above)
        else:
            raise TaxonomyError(f"{_place(text, found.end() - 1)} has a leaf with no name")
        if not depth:
            break
        closed = None
        if mark == ")":
            closed, above, depth = above, parents[above], depth - 1
    if re.sub(r"\[[^\[\]]*\]", "", text[found.end() :]).strip():
        raise TaxonomyError(f"{_place(text, found.end())} has more text after the tree: a file has one tree")
    return Forest.from_parents(names, parents)


def _place(text: str, position: int) -> str:
    return f"line {line_at(text, position)}, near {show(text[max(0, position - 20) : position + 10])},"
