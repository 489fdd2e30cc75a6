"""Which columns of a table are ranks, and in which order.

One column *nests* in another if each of its values comes with one value of the other. Columns join the
ranks one by one, those with the most telling titles first. Each that may be a rank or not adds readings.
"""

from itertools import accumulate, pairwise

import numpy as np

from ...errors import TaxonomyError
from .. import words
from ..forest import Ints
from ..reading import Reading
from ..table import Column, Table

Ranks = list[Column]
LIKELY, SURE = 0.6, 0.95  # shares of a rank's values that nest; the others are namesakes, such as "Other"
MOST_COLUMNS, MOST_READINGS = 40, 8
KINDS = ("name", "level", "text", "number", "remark")
# Whether a column of each kind is a rank (+), is none (-) or may be (?), by how it stands to the ranks so
# far. The second verdicts hold where titles name the ranks, and the third where one names the classes.
VERDICTS = {
    "above": ("+++??", "++?--", None),  # it nests where it stands
    "between": ("+++?+", "+++--", None),
    "below": ("+++?-", "+++?-", "-+?--"),
    "moved up": ("+++--", "??---", None),  # it nests, but stands elsewhere
    "moved down": ("+++--", "++?--", "-?---"),
    "across": ("???--", "-?---", None),  # it cuts across the ranks, and stands before or among them
    "beside": ("-?---", "-----", None),  # it does so after them, with one value for each class
    "splits": ("++?--", "++?--", "-?---"),  # or with several
    "outside": ("-----", "-----", None),  # it is the same in all rows, and stands before or after them
    "twin": ("-+?--", "-?---", None),  # it groups the rows as a rank does
    "twin of the last": ("-??--", "??---", "-?---"),
    "name of a genus": ("+??--", "+?---", None),  # such a twin, where the last rank is seldom the classes
}


def propose(table: Table, given: Reading) -> list[Reading]:
    ladder, kinds = titled(table), _kinds(table)
    steps = [column for column in kinds if kinds[column] != "remark" and not all(column.cells)]
    levels = steps if _are_stairs(steps) else [column for column in kinds if kinds[column] in KINDS[:3]]
    found = _filled_down(table, given, ladder or levels)
    if given.format == "outline" or (found and _are_stairs([table.find(key) for key in found[0].ranks])):
        return found
    others = [column for column in kinds if column not in ladder]
    others.sort(key=lambda c: (c.is_constant, KINDS.index(kinds[c]), words.name_order(c.title), c.is_coded))
    if sum(kinds[column] == "text" for column in others) > MOST_COLUMNS or not (ladder or others):
        raise TaxonomyError(f"no columns stand out as ranks: pass ranks= from the top; {table.listing()}")
    chains = [ladder or [others.pop(0)]]
    if ladder and all(_is_upside_down(*pair) for pair in pairwise(ladder)):
        chains.append(ladder[::-1])
    for column in others:
        chains = [each for ranks in chains for each in _joined(column, kinds, ranks, ladder)][:MOST_READINGS]
    *upper, last = chains[0]
    has_gaps = upper and kinds.get(last) == "name" and not all(upper[-1].cells)
    if has_gaps and _count(_levels(upper)[-1]) == len(table):
        chains.append(upper)  # groups have rows too, whose names may be their titles and no classes
    deep = [ranks for ranks in chains if ladder or _count(ranks[0].codes + 1) < _count(_levels(ranks)[-1])]
    for ranks in deep or [max(chains, key=len)]:
        doubt = "" if deep else "no column groups the rows, so all classes are equally far apart"
        is_number = table.has_header and not ladder and ranks[0].is_numeric and not is_level(ranks[0])
        if len(deep) == 1 and (len(chains) > 1 or is_number):
            doubt = "nothing shows that the columns are ranks"
        missing = [""] if found and found[0].format == "outline" else given.missing
        found.append(given.but(ranks=[rank.key for rank in ranks], missing=missing).settle("ranks", doubt))
    return found


def titled(table: Table) -> Ranks:
    """The longest ladder of columns whose titles give their order: kingdom to species, or level 1 to n."""
    found: list[Ranks] = [[]]
    for ladder in words.ladders([column.title for column in table.used]):
        steps = [[table.used[place] for place in step] for step in ladder]
        best = [min(step, key=lambda c: (c.is_id, len(words.tokens(c.title)))) for step in steps]
        # Numbers under the titles "order" and "class" are seldom those ranks.
        kept = [c for c in best if not (c.is_id and words.has(c.title, {"order", "class", *words.IDS}))]
        best = kept if len(kept) > 1 else best
        if len(best) == 2 and words.has(best[0].title, words.BIOLOGICAL) and _is_upside_down(*best):
            continue  # in a catalogue of products, a family holds classes
        codes = [] if all(words.is_plain(c.title) for c in best) else [column.codes for column in best]
        if all(max(nesting(a, b), nesting(b, a)) >= LIKELY for a, b in pairwise(codes)):
            found.append(best)
    return max(found, key=lambda ranks: (len(ranks), not any(column.is_id for column in ranks)))


def likely(table: Table) -> Ranks:
    """The columns of text that could name nodes."""
    return [column for column, kind in _kinds(table).items() if kind in KINDS[:3] and column.is_text]


def is_level(column: Column) -> bool:
    return words.has(column.title, words.GROUPINGS) and not words.is_remark(column.title)


def _kinds(table: Table) -> dict[Column, str]:
    """Of each column that could be a rank. Ids count as text where there is no hierarchy without them."""
    columns = [c for c in table.used[:200] if c.is_text or c.is_integer or (c.is_id and len(table.used) == 2)]
    columns = [column for column in columns if not words.is_aside(column.title)]
    has_words = sum(not column.is_coded for column in columns) > 1
    kinds = {}
    for column in columns:
        is_inside = not table.has_header and column not in (table.used[0], table.used[-1])
        is_sparse = column.cells.count("") > len(table) * (0.5 if table.has_header else 0.75)
        if column.is_constant and not is_inside:
            continue
        if words.is_remark(column.title) or _holds_examples(column):
            kinds[column] = "remark"
        elif table.has_header and {cell.lower() for cell in column.sample} <= words.FLAGS:
            kinds[column] = "number"
        elif words.is_id(column.title) or (column.is_integer and words.has(column.title, {"order"})):
            kinds[column] = "number" if is_level(column) else "id"
        elif words.is_name(column.title) and column.is_text:  # "genus_name" may be the title of a group
            is_finest = all(len(c.values) <= len(column.values) for c in columns if c.is_text and not c.is_id)
            kinds[column] = "name" if is_finest or words.joined(column.title) in words.NAMES else "level"
        elif is_level(column) or is_inside:
            kinds[column] = "level"
        elif column.is_numeric or is_sparse or (has_words and column.is_coded and column.is_unique):
            kinds[column] = "number"
        else:
            kinds[column] = "text" if table.has_header else "level"
    for column in sorted(kinds, key=lambda column: (kinds[column] == "id", not column.is_text)):
        if kinds[column] in ("id", "number") and sum(kind in KINDS[:3] for kind in kinds.values()) < 2:
            kinds[column] = "text"
    return {column: kind for column, kind in kinds.items() if kind != "id"}


def _holds_examples(column: Column) -> bool:
    """Whether its title is "text" and it holds sentences, as in a data set of labelled texts."""
    sentences = [cell for cell in column.sample if cell.count(" ") > 5 or cell.endswith((".", "!", "?"))]
    return words.joined(column.title) == "text" and 2 * len(sentences) > len(column.sample)


def _joined(column: Column, kinds: dict[Column, str], ranks: Ranks, ladder: Ranks) -> list[Ranks]:
    """The ranks with the column or without it. Where that is open, also with it in the place of others."""
    kind, last = kinds[column], ranks[-1]
    relation, place = _relation(column, ranks, LIKELY if kind in KINDS[:2] else SURE)
    if relation == "twin":
        twin = ranks[place]
        place += 1 if twin.number < column.number else 0
        if _is_alias(column, twin):
            return [ranks]
        if twin is last and all(len(c.values) <= len(column.values) for c in kinds if kinds[c] in KINDS[:3]):
            relation = "name of a genus" if words.has(last.title, {"family", "genus"}) else "twin of the last"
    plain, by_titles, by_classes = VERDICTS[relation]
    has_classes = words.has(last.title, {"species", "subspecies"}) or kinds.get(last) == "name"
    verdicts = by_classes if has_classes and by_classes else by_titles if ladder else plain
    verdict = verdicts[KINDS.index(kind)]
    if place == len(ranks) and words.joined(last.title) == "label" and len(ranks) > 1:
        verdict = "?" if kind == "level" else "-"
    elif relation == "below" and kind == "text" and len(ranks) > 1 and words.has(last.title, words.LEAVES):
        verdict = "?"
    elif relation == "below" and kind == kinds.get(last) == "name":
        verdict = "?"  # as "class name" above "commodity name"
    elif relation == "below" and kind == "number" and nesting(_levels(ranks)[-1], column.codes) == 1:
        verdict = "-"  # a note on some classes
    elif len(ladder) > 3 and relation in ("moved up", "across"):  # so long a ladder is whole
        verdict = "-"
    joined = [*ranks[:place], column, *ranks[place:]]
    if verdict != "?":
        return [joined if verdict == "+" else ranks]
    nests = {c: (nesting(c.codes, column.codes) == 1, nesting(column.codes, c.codes) == 1) for c in ranks}
    rival = [c for c in joined if c is column or sum(nests[c]) == 1]  # without its twins and what it cuts
    return [ranks, joined] if ladder or rival == joined else [ranks, joined, rival]


def _is_alias(column: Column, twin: Column) -> bool:
    """Whether it holds codes for its twin, repeats its names, or has a word of its title."""
    is_akin = not set(words.tokens(column.title)).isdisjoint(words.tokens(twin.title))
    return is_akin or (column.is_coded and not twin.is_coded) or column.values >= twin.values


def _relation(column: Column, ranks: Ranks, least: float) -> tuple[str, int]:
    """How a column stands to the ranks, and its place among them. `least` must nest where it stands."""
    values, levels, numbers = column.codes, _levels(ranks), [rank.number for rank in ranks]
    spot = sum(number < column.number for number in numbers)
    if column.is_constant:
        return "across" if 0 < spot < len(ranks) else "outside", spot
    for place, level in enumerate(levels):
        if _count(level) == _count(values + 1) == _count(_pair(level, values)):
            return "twin", place
    for place in [spot, *range(len(ranks) + 1)]:
        is_there = place == spot and numbers == sorted(numbers)
        chain = [*ranks[:place], column, *ranks[place:]][max(0, place - 1) : place + 2]
        down = nesting(values, levels[place - 1]) if place else 1
        up = nesting(ranks[place].codes, values) if place < len(ranks) else 1
        if min(down, up) >= (least if is_there else SURE) and not any(
            _is_upside_down(*p) for p in pairwise(chain)
        ):
            if is_there:
                return "below" if place == len(ranks) else "between" if place else "above", place
            return "moved down" if place == len(ranks) else "moved up", place
    if spot < len(ranks):
        return "across", spot
    return "splits" if nesting(levels[-1], values) < 1 else "beside", spot


def _filled_down(table: Table, given: Reading, columns: Ranks) -> list[Reading]:
    """A sheet may name each group once, and leave the cells below it blank to mean "the same"."""
    if (
        len(columns) < 2
        or given.missing is not None
        or given.format == "ranks"
        or all(top := columns[0].cells)
    ):
        return []
    is_once = top[0] and len(columns[0].values) == len(top) - top.count("")
    if not (is_once or given.format) or not any(
        any(row) for row in zip(*(c.cells for c in columns)) if not row[0]
    ):
        return []
    name = next((c for c in table.used if c not in columns and words.is_name(c.title)), None)
    return [given.but(ranks=[column.key for column in columns]).settle("outline", name=name)]


def _are_stairs(columns: Ranks) -> bool:
    """Whether each row fills one of them."""
    return bool(columns) and all(sum(map(bool, row)) == 1 for row in zip(*(c.cells for c in columns)))


def nesting(lower: Ints, upper: Ints) -> float:
    """The share of the values of `lower` that always come with one value of `upper`. A 0 is a blank."""
    lower, upper = lower[lower > 0], upper[lower > 0]
    some = np.zeros(lower.max(initial=0) + 1, dtype=np.int64)
    some[lower] = upper
    return 1 - _count(lower[some[lower] != upper]) / max(1, _count(lower))


def _is_upside_down(upper: Column, lower: Column) -> bool:
    if len(set(upper.sample)) <= len(set(lower.sample)):
        return False
    filled = (upper.codes > 0) & (lower.codes > 0)
    first, second = upper.codes[filled], lower.codes[filled]
    return _count(second) > 1 and nesting(first, second) >= SURE > nesting(second, first)


def _levels(ranks: Ranks) -> list[Ints]:
    """For each rank, a number for the path down to it."""
    return list(accumulate((rank.codes for rank in ranks[1:]), _pair, initial=ranks[0].codes + 1))


def _pair(first: Ints, second: Ints) -> Ints:
    return np.unique(first * (len(first) + 2) + second, return_inverse=True)[1] + 1


def _count(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))
