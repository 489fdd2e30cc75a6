"""Which columns of a table are ranks, and in which order.

One column *nests* in another if each of its values comes with one value of the other. Columns join the
ranks one by one, those with the most telling titles first. Each that may be a rank or not adds readings.
"""

from itertools import accumulate, pairwise, starmap

import numpy as np

from ..._core.names import show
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
    "below": ("+++?-", "+++?-", "?+?--"),
    "moved up": ("+++--", "??---", None),  # it nests, but stands elsewhere
    "moved down": ("+++--", "++?--", "??---"),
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
    others = [column for column in kinds if column not in ladder]
    others.sort(key=lambda c: (c.is_constant, KINDS.index(kinds[c]), words.name_order(c.title), c.is_coded))
    if sum(kinds[column] == "text" for column in others) > MOST_COLUMNS or not (ladder or others):
        raise TaxonomyError(f"no columns stand out as ranks: pass ranks= from the top; {table.listing()}")
    chains = [ladder or [others.pop(0)]]
    if ladder and all(starmap(_is_upside_down, pairwise(ladder))):
        chains.append(ladder[::-1])
    for column in others:
        chains = [each for ranks in chains for each in _joined(column, kinds, ranks, ladder)][:MOST_READINGS]
    *upper, last = chains[0]
    has_gaps = upper and kinds.get(last) == "name" and not all(upper[-1].cells)
    if has_gaps and _count(_levels(upper)[-1]) == len(table):
        chains.append(upper)  # groups have rows too, whose names may be their titles and no classes
    in_order = sorted(chains[0], key=lambda column: column.number)
    if not table.has_header and chains[0] not in (in_order, in_order[::-1]):
        chains.append(in_order)
    deep = [ranks for ranks in chains if ladder or _count(ranks[0].codes + 1) < _count(_levels(ranks)[-1])]
    doubt = "" if deep else "no column groups the rows, so all classes are equally far apart"
    if len(deep) == 1:
        top = deep[0][0]
        if len(chains) > 1 or (table.has_header and not ladder and top.is_numeric and not is_level(top)):
            doubt = "nothing shows that the columns are ranks"
        elif 2 * top.cells.count("") > len(table):
            doubt = f"most rows have no {show(top.key)}"
    keys = [[rank.key for rank in ranks] for ranks in deep or [max(chains, key=len)]]
    return [given.but(ranks=each).settle("ranks", doubt) for each in keys]


def titled(table: Table) -> Ranks:
    """The longest ladder of columns whose titles give their order: kingdom to species, or level 1 to n."""
    found: list[Ranks] = [[]]
    for ladder in words.ladders([column.title for column in table.used]):
        steps = [[table.used[place] for place in step] for step in ladder]
        best = [min(step, key=lambda c: (c.is_id, len(words.tokens(c.title)))) for step in steps]
        # Numbers under the titles "order" and "class" are seldom those ranks, unless all ranks are numbers.
        kept = [c for c in best if not (c.is_id and words.has(c.title, {"order", "class", *words.IDS}))]
        if len(kept) > 1 and not all(column.is_id for column in kept):
            best = kept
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
    columns = [column for column in columns if not (words.is_aside(column.title) or _holds_ranks(column))]
    kinds = {column: _kind(column, columns, table) for column in columns}
    for column in sorted(kinds, key=lambda column: (kinds[column] == "id", not column.is_text)):
        if kinds[column] in ("id", "number") and sum(kind in KINDS[:3] for kind in kinds.values()) < 2:
            kinds[column] = "text"
    return {column: kind for column, kind in kinds.items() if kind in KINDS}


def _kind(column: Column, columns: list[Column], table: Table) -> str:
    is_inside = not table.has_header and column not in (table.used[0], table.used[-1])
    if column.is_constant and not is_inside:
        return "constant"
    if words.is_remark(column.title) or _holds_examples(column):
        return "remark"
    if table.has_header and set(map(str.lower, column.sample)) <= words.FLAGS:
        return "id"
    if words.is_id(column.title) or (column.is_integer and words.has(column.title, {"order"})):
        return "number" if is_level(column) else "id"
    if words.is_name(column.title) and column.is_text and not words.is_translation(column.title):
        # "genus_name" may be the title of a group.
        is_finest = all(len(c.values) <= len(column.values) for c in columns if c.is_text and not c.is_id)
        return "name" if is_finest or words.joined(column.title) in words.NAMES else "level"
    if is_level(column) or is_inside:
        return "level"
    is_sparse = column.cells.count("") > len(table) * (0.5 if table.has_header else 0.75)
    is_key = column.is_coded and column.is_unique and sum(not other.is_coded for other in columns) > 1
    if column.is_numeric or is_sparse or is_key or words.joined(column.title) in words.FACTS:
        return "number"
    return "text" if table.has_header else "level"


def _holds_ranks(column: Column) -> bool:
    return words.has(column.title, {"rank"}) and set(map(str.lower, column.sample)) <= set(words.BIOLOGICAL)


def _holds_examples(column: Column) -> bool:
    """Whether its title is "text" and it holds sentences, as in a data set of labelled texts."""
    sentences = (cell.count(" ") > 5 or cell.endswith((".", "!", "?")) for cell in column.sample)
    return words.joined(column.title) == "text" and 2 * sum(sentences) > len(column.sample)


def _joined(column: Column, kinds: dict[Column, str], ranks: Ranks, ladder: Ranks) -> list[Ranks]:
    """The ranks with the column or without it. Where that is open, also with it in the place of others."""
    last = ranks[-1]
    relation, place = _relation(column, ranks, LIKELY if kinds[column] in KINDS[:2] else SURE)
    if relation == "twin":
        twin = ranks[place]
        place += 1 if twin.number < column.number else 0
        if _is_alias(column, twin):
            return [ranks]
        if twin is last and all(len(c.values) <= len(column.values) for c in kinds if kinds[c] in KINDS[:3]):
            relation = "name of a genus" if words.has(last.title, {"family", "genus"}) else "twin of the last"
    verdict = _verdict(column, relation, kinds, ranks, ladder)
    joined = [*ranks[:place], column, *ranks[place:]]
    if verdict != "?":
        return [joined if verdict == "+" else ranks]
    nests = {c: (nesting(c.codes, column.codes) == 1, nesting(column.codes, c.codes) == 1) for c in ranks}
    rival = [c for c in joined if c is column or sum(nests[c]) == 1]  # without its twins and what it cuts
    return [ranks, joined] if ladder or rival == joined else [ranks, joined, rival]


def _verdict(column: Column, relation: str, kinds: dict[Column, str], ranks: Ranks, ladder: Ranks) -> str:
    kind, last = kinds[column], ranks[-1]
    is_last = relation in ("below", "moved down", "beside", "splits", "twin of the last")
    if is_last and words.joined(last.title) == "label" and len(ranks) > 1:
        return "?" if kind == "level" else "-"
    if relation == "twin of the last" and not column.title and all(column.cells) and not all(last.cells):
        # With ids, each row is a class, and some are known only to a higher rank. Or each row is a node.
        has_ids = any(other.number == 1 and other.is_coded and other.is_unique for other in kinds)
        nodes = sum(_count(level[rank.codes > 0]) for rank, level in zip(ranks, _levels(ranks)))
        return "+" if has_ids and nodes > len(column.cells) else "?"
    if relation == "below" and kind == "text" and len(ranks) > 1 and words.has(last.title, words.LEAVES):
        return "?"
    if relation == "below" and kind == kinds.get(last) == "name":
        return "?"  # as "class name" above "commodity name"
    if relation == "below" and kind in KINDS[2:4] and nesting(_levels(ranks)[-1], column.codes) == 1:
        return "-" if kind == "number" else "?"  # a note on some classes
    if relation == "beside" and kind == "text" and not ladder and "text" in map(kinds.get, ranks[:-1]):
        return "?"  # what it cuts is no likelier
    if relation in ("moved up", "across") and len(ladder) > 3:
        return "-"  # so long a ladder is whole
    plain, by_titles, by_classes = VERDICTS[relation]
    if by_classes and (words.has(last.title, {"species", "subspecies"}) or kinds.get(last) == "name"):
        return by_classes[KINDS.index(kind)]
    return (by_titles if ladder else plain)[KINDS.index(kind)]


def _is_alias(column: Column, twin: Column) -> bool:
    """Whether it holds codes for its twin, translates or repeats its names, or has a word of its title."""
    is_akin = not set(words.tokens(column.title)).isdisjoint(words.tokens(twin.title))
    has_codes = column.is_coded and not twin.is_coded
    return is_akin or has_codes or words.is_translation(column.title) or column.values >= twin.values


def _relation(column: Column, ranks: Ranks, least: float) -> tuple[str, int]:
    """How a column stands to the ranks, and its place among them. `least` must nest where it stands."""
    sign = -1 if ranks[0].number > ranks[-1].number else 1  # the classes may stand first
    values, levels, numbers = column.codes, _levels(ranks), [sign * rank.number for rank in ranks]
    spot = sum(number < sign * column.number for number in numbers)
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
        if min(down, up) < (least if is_there else SURE) or any(starmap(_is_upside_down, pairwise(chain))):
            continue
        if place == len(ranks):
            return "below" if is_there else "moved down", place
        return ("between" if place else "above") if is_there else "moved up", place
    if spot < len(ranks):
        return "across", spot
    return "splits" if nesting(levels[-1], values) < 1 else "beside", spot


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
