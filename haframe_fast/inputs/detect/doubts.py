"""Signs in a finished reading that the file has a slip, or holds marks that were taken for names."""

import re
from collections import Counter

import numpy as np

from ..._core.names import Name, fold, show
from .. import words
from ..forest import Forest, Matrix
from ..reading import EDGE_FORMATS, Reading
from ..source import COMMENT, Text, line_at

MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N", "(blank)", "-"}
MAYBE_MISSING = {"None", "none", "null", "?", "Subtotal", "Total"}
CONFIDENCE = re.compile(r"(?<=\S)\(\d+\)$")
TIME = re.compile(r"\d\d:\d\d:\d\d")
PICTURE = re.compile(r"(?i)\.(?:jpe?g|png|wav)\b")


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


def of_comments(reading: Reading, text: Text) -> Reading:
    """A line such as ``#tag,animal`` below the top may hold a name, if it has the delimiter as data does."""
    if "#" not in text.text or not text.sample:
        return reading
    mark = re.escape((reading.format == "paths" and reading.separator) or reading.delimiter or "")
    found = re.search(rf"\n[ \t]*(?={COMMENT})(#[^\s#][^\n{mark}]*).*{mark}", text.text)
    if not found or text.text.count(found[1]) > 1 or text.text.find(text.sample[0]) > found.start():
        return reading
    line = line_at(text.text, found.end())
    return reading.but(doubt=f"line {line} is taken for a comment, as a name that starts with # needs quotes")


def with_doubt(reading: Reading, result: Forest | Matrix) -> Reading:
    doubt = reading.doubt or result.doubt
    for check, formats in CHECKS:
        if not doubt and reading.format in formats and isinstance(result, Forest):
            doubt = check(result)
    return reading.but(doubt=doubt)


def _twin_groups(forest: Forest) -> str:
    """A slip in a group's name makes a second group, and so does a confidence, as in "Bacilli(98)"."""
    seen: dict[tuple[int, str], Name] = {}
    inner, above = np.flatnonzero(~forest.is_leaf()), np.full(len(forest.names), -1)
    above[forest.below] = forest.above
    for parent, node in zip(above[inner].tolist(), inner.tolist()):
        name = str(forest.names[node])
        key = name if "__" in name else fold(name)  # databases spell exactly
        if (first := seen.setdefault((parent, CONFIDENCE.sub("", key)), name)) != name:
            return f"{show(first)} and {show(name)} are two nodes, unless you mend the file"
    return ""


def _twin_roots(forest: Forest) -> str:
    """A slip in a parent's name, or a list of parents, splits off a root of its own."""
    names, roots = forest.names, forest.roots()
    if len(roots) < 2:
        return ""
    parents = dict(zip(forest.below.tolist(), forest.above.tolist()))
    folded = {fold(part): r for r in roots for part in [names[r], *re.split("[|;,]", str(names[r]))]}
    for node, name in enumerate(names):
        if (root := folded.get(fold(name), node)) not in (node, parents.get(node)):
            return f"{show(names[root])} and {show(name)} are two nodes, unless you mend the file"
    return ""


def _odd_names(forest: Forest) -> str:
    """A name that the delimiter has split, or a bullet or a bracket alone."""
    names, roots = list(map(str, forest.names[:1000])), forest.roots()[:1000]
    opened = [name for name in names if name.count("(") > name.count(")")]
    closed = [name for name in names if name.count("(") < name.count(")")]
    if opened and closed:
        return f"{show(opened[0])} and {show(closed[0])} look like parts of one name, which needs quotes"
    marks = [forest.names[root] for root in roots if re.fullmatch(r"\W+", str(forest.names[root]))]
    return f"{show(marks[0])} is taken for a name" if marks and len(roots) > 1 else ""


def _odd_paths(forest: Forest) -> str:
    leaves = [str(forest.names[leaf]) for leaf in np.flatnonzero(forest.is_leaf())[:1000]]
    if min(len(forest.roots()), 1000) == len(leaves) > len(set(leaves)) > 1:
        return "no two paths start alike, but some end alike, so they seem to run from the class upwards"
    if leaves and all(map(PICTURE.search, leaves)):
        return f"the paths end in files such as {show(leaves[0])}, which are examples and no classes"
    if time := next(filter(TIME.search, map(str, forest.names[:1000])), None):
        return f"{show(time)} has a time of day, as the lines of a log have"
    return ""


def _measures(forest: Forest) -> str:
    names = list(map(str, forest.names[:1000]))
    if not forest.ranks and 2 * sum(bool(re.fullmatch(r"-?\d+\.\d+", name)) for name in names) > len(names):
        return "the columns seem to hold measurements, and no names"
    return ""


def _flat(forest: Forest) -> str:
    return "" if len(forest.above) else "no row lies under another, so all classes are equally far apart"


CHECKS = (
    (_twin_groups, ("paths", "ranks", "outline", "nested")),
    (_twin_roots, (*EDGE_FORMATS, "children")),
    (_odd_names, (*EDGE_FORMATS, "children", "paths", "ranks", "outline")),
    (_odd_paths, ("paths",)),
    (_measures, ("ranks",)),
    (_flat, ("ranks", "outline", "codes")),
)
