"""Signs in a finished reading that the file has a slip, or holds marks that were taken for names."""

import re
from collections import Counter

import numpy as np

from ..._core.names import Name, fold, show
from .. import words
from ..forest import Forest, Matrix
from ..reading import EDGE_FORMATS, Proposal, Reading
from ..source import Text, line_at

MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N"}
MAYBE_MISSING = {"None", "none", "null", "-", "?"}
FOOTER = re.compile(r"(?i)^(?:sources?|notes?):|\u00a9|^copyright \d|\b(?:updated|exported|generated)\b.*\d")


def missing_marks(forest: Forest | Matrix, reading: Reading) -> list[Reading]:
    """The reading with each mark such as NA as a blank, or as a name too where nothing shows which it is."""
    if isinstance(forest, Matrix) or reading.format not in ("paths", "ranks") or reading.missing is not None:
        return [reading]
    counts, sure, unsure = Counter(filter((MISSING | MAYBE_MISSING).__contains__, forest.names)), [], []
    is_biological = any(words.has(rank, words.BIOLOGICAL) for rank in forest.ranks)
    for mark in sorted(str(mark) for mark, count in counts.items() if count > 1):
        nodes = [node for node, name in enumerate(forest.names) if name == mark]
        is_nested = np.isin(forest.above[np.isin(forest.below, nodes)], nodes).any()
        if is_nested or (mark in MISSING and (is_biological or forest.is_leaf()[nodes].any())):
            sure.append(mark)
        else:
            unsure.append(mark)
    if unsure:
        return [reading.but(missing=sure + unsure), reading.but(missing=sure or [""])]
    return [reading.but(missing=sure or None)]


def of_comments(proposals: list[Proposal], text: Text | None, given: Reading, mark: str) -> list[Proposal]:
    """A line such as ``#tag,animal`` below the top, if it has `mark` as the data does, may hold a name."""
    if given.format or text is None or "#" not in text.text:
        return proposals
    found = re.search(rf"\n[ \t]*(#[^\s#\d][^\n{re.escape(mark)}]*).*{re.escape(mark)}", text.text)
    if (
        not found
        or text.text.count(found[1]) > 1
        or not text.sample
        or text.text.find(text.sample[0]) > found.start()
    ):
        return proposals
    line = line_at(text.text, found.end())
    doubt = f"line {line} is taken for a comment, as a name that starts with # needs quotes"
    return [(reading.but(doubt=doubt), content) for reading, content in proposals]


def with_doubt(reading: Reading, result: Forest | Matrix) -> Reading:
    doubt = reading.doubt or result.doubt
    return reading.but(doubt=doubt if doubt or isinstance(result, Matrix) else _slip(result, reading.format))


def _slip(forest: Forest, format: str | None) -> str:
    names, roots = forest.names, forest.roots()
    if format in ("paths", "ranks", "outline", "nested"):
        # A slip in a group's name makes a second group, and so does a confidence, as in "Bacilli(98)".
        seen: dict[tuple[int, str], Name] = {}
        inner, above = np.flatnonzero(~forest.is_leaf()), np.full(len(names), -1)
        above[forest.below] = forest.above
        for parent, node in zip(above[inner].tolist(), inner.tolist()):
            name = str(names[node])
            key = re.sub(
                r"(?<=\S)\(\d+\)$", "", name if "__" in name else fold(name)
            )  # databases spell exactly
            if (first := seen.setdefault((parent, key), name)) != name:
                return f"{show(first)} and {show(name)} are two nodes, unless you mend the file"
    if format in (*EDGE_FORMATS, "children") and len(roots) > 1:
        # A slip in a parent's name, or a list of parents, splits off a root of its own.
        parents = dict(zip(forest.below.tolist(), forest.above.tolist()))
        folded = {fold(part): r for r in roots for part in [names[r], *re.split("[|;,]", str(names[r]))]}
        for node, other in enumerate(names):
            if (root := folded.get(fold(other), node)) not in (node, parents.get(node)):
                return f"{show(names[root])} and {show(other)} are two nodes, unless you mend the file"
    for root in np.intersect1d(roots, np.flatnonzero(forest.is_leaf())).tolist() if len(roots) > 1 else ():
        if FOOTER.search(str(names[root])):
            return f"{show(names[root])} is taken for a class, unless you put # before it"
    marks = [names[root] for root in roots if re.fullmatch(r"\W+", str(names[root]))]  # bullets or brackets
    return f"{show(marks[0])} is taken for a name" if marks and len(roots) > 1 else ""
