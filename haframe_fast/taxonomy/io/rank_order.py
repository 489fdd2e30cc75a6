"""Which columns of a table are ranks, and in which order.

The values decide what can be a rank: one column *nests* in another if each of its values comes with one
value of the other. Titles only break ties, and a column that could be a rank is never left out in silence.
"""

from itertools import accumulate, combinations, pairwise

import numpy as np

from ..._core.names import show
from ...errors import TaxonomyError
from ..tree import Ints
from . import words
from .job import Job
from .table import Table

MOST_COLUMNS = 40
# Shares of a rank's values that have one parent. The others are namesakes, such as "Other".
LIKELY, SURE = 0.6, 0.95


def content_columns(table: Table) -> list[int]:
    """The columns likeliest to name nodes: not remarks, measurements or constants, nor ids beside names."""
    columns = [i for i in range(len(table.header)) if not (table.is_constant(i) or table.is_foreign(i))]
    plain = [i for i in columns if not words.is_remark(table.header[i])]
    texts = [i for i in plain if not table.is_numeric(i)]
    names = [i for i in texts if not words.is_id(table.header[i])]
    whole = [i for i in plain if i in texts or table.is_integer(i)]
    any_text = [i for i in columns if not table.is_numeric(i) and len(texts) < 2]
    repeats = any_text if any(len(set(table.columns[i])) < len(table) for i in any_text) else []
    return next((kept for kept in (names, texts, repeats, whole) if len(kept) > 1), plain or columns)


def named_ranks(table: Table) -> list[int]:
    """The longest ladder of columns whose titles give their order: kingdom to species, or level 1 to n."""
    found: list[list[int]] = [[]]
    for ladder in words.ladders(titles := table.header if table.has_header else ()):
        best = [min(step, key=lambda i: (table.is_code(i), len(words.tokens(titles[i])))) for step in ladder]
        # Numbers under the titles "order" and "class" are seldom those ranks.
        sure = [i for i in best if words.is_plain(titles[i]) and not words.has(titles[i], {"order", "class"})]
        kept = [i for i in best if not table.is_code(i) or (i in sure and not words.is_id(titles[i]))]
        best = kept if len(kept) > 1 else best
        codes = [] if all(words.is_plain(titles[i]) for i in best) else map(table.codes, best)
        if all(max(_nesting(a, b), _nesting(b, a)) >= LIKELY for a, b in pairwise(codes)):
            found.append(best)
    return max(found, key=lambda ranks: (len(ranks), not any(map(table.is_code, ranks))))


class RankOrder:
    def __init__(self, table: Table, job: Job) -> None:
        self.table, self.codes, self.titles = table, table.codes, table.header
        self.named, self.likely = named_ranks(table), content_columns(table)
        self.guesses: list[str] = []
        if len(set(self.likely).difference(self.named)) > MOST_COLUMNS or not (self.likely or self.named):
            raise self._ask("there are too many columns to compare" if self.likely else "no column varies")
        for upper, lower in pairwise(self.named):
            if self.named and self._is_upside_down(upper, lower):
                self._guess("the values put {} above {}, against their names", lower, upper)
                self.likely, self.named = sorted({*self.likely, *self.named}), []
        self.ranks = ranks = list(self.named) or self._by_values(self.likely)
        others = [i for i in range(len(self.titles)) if i not in ranks and not table.is_foreign(i)][:200]
        self.last, levels = ranks[-1], self._levels(ranks) if others else []
        is_loose = {i: _nesting(self.codes(i), levels[-1]) < LIKELY for i in others}
        others.sort(key=lambda i: (_distinct(self.codes(i)), not self._is_name(i)))
        for column in sorted(others, key=lambda i: (i not in self.likely, is_loose[i])):
            place, is_proven = self._place(column, levels)
            if not is_proven:
                self._guess("left out {}, a possible rank" if place < 0 else "took {} as a rank", column)
            if place >= 0:
                ranks.insert(place, column)
                levels = self._levels(ranks)
        if self.guesses or len(ranks) == 1:
            titles = [self.titles[i] if table.has_header else int(self.titles[i]) for i in ranks]
            what = "; ".join(self.guesses[:4]) or "found one rank only, so all classes are equally far apart"
            job.warnings.append(f"{what}: confirm that with ranks={titles}, or name other columns")

    def _by_values(self, columns: list[int]) -> list[int]:
        table, is_ladder = self.table, self._is_ladder
        if not table.has_header and len(columns) > 2 and columns[0] == 0 and table.has_ids(0):
            columns = columns[1:]
        orders = [words.name_order(title) for title in self.titles]
        merit = {i: (table.is_code(i), orders[i], table.has_ids(i), i) for i in columns}
        for a, b in combinations(columns, 2):
            if a in columns and b in columns and np.array_equal(self.codes(a), self.codes(b)):
                if table.has_header:  # keep the likelier names; `_place` reports the other
                    columns = [i for i in columns if i != max(a, b, key=merit.__getitem__)]
                else:
                    self._guess("took {} and {}, which group the rows alike, for two ranks", a, b)
        for i in columns:
            if words.is_remark(self.titles[i]) or (words.is_id(self.titles[i]) and table.is_numeric(i)):
                self._guess("took {} as a rank", i)
        if is_ladder(columns, SURE):
            return columns
        ranks = sorted(columns, key=lambda i: sum(is_ladder([j, i], SURE) for j in columns if j != i))
        is_strict = is_ladder(ranks, SURE) and not any(is_ladder([b, a], SURE) for a, b in pairwise(ranks))
        most = max(_distinct(self.codes(i)) for i in columns)
        blanks = [i for i in columns if not self.codes(i).all()]  # which can hide how the groups repeat
        is_in_order = not table.has_header or (bool(blanks) and columns[-1] not in blanks)
        are_paths = is_in_order and _distinct(self.codes(columns[-1])) == most
        if is_strict and not are_paths and not is_ladder(columns, LIKELY):
            if ranks != columns[::-1] and not (table.has_header and ranks == [*columns[1:], columns[0]]):
                self._guess("ordered the columns by their values")
            return ranks
        self._guess("took names that stand under several parents for namesakes")
        if not is_ladder(columns, LIKELY) and not are_paths:
            if is_ladder(columns[::-1], LIKELY):
                return columns[::-1]
            if not most < _distinct(self._levels(columns)[-1]) == len(table):  # all together name a row
                raise self._ask("the values do not settle how the columns nest")
        return columns

    def _place(self, column: int, levels: list[Ints]) -> tuple[int, bool]:
        """Where among the ranks a column goes, or -1, and whether that is proven. `levels` numbers paths."""
        table, ranks, values, title = self.table, self.ranks, self.codes(column), self.titles[column]
        is_likely, is_text = column in self.likely, not table.is_numeric(column)
        is_full = not words.is_id(title) and (is_text or table.is_integer(column))
        is_full &= bool(values.all()) or not words.is_remark(title)
        could_be = is_likely or (is_full and not self.named)
        spot = sum(rank < column for rank in ranks) if ranks == sorted(ranks) else -1
        is_between = 0 < spot < len(ranks)
        if table.is_constant(column):
            is_level = is_between and is_text and could_be
            return spot if is_level and len(ranks) > 2 and not table.has_header else -1, not is_level
        downs = [_nesting(values, level) for level in levels]
        ups = [_nesting(level * (self.codes(rank) > 0), values) for level, rank in zip(levels, ranks)]
        splits = _nesting(levels[-1], values) < 1  # it tells apart rows of one class
        step = words.step(self.titles[ranks[-1]], words.BIOLOGICAL) or 0 if self.named else 0
        is_complete, is_name = step >= words.BIOLOGICAL.index("species"), self._is_name(column)

        for twin in [rank for rank, down, up in zip(ranks, downs, ups) if down == up == 1 and not splits]:
            # Another name or an id of that rank, or else a rank whose nodes are only children.
            is_alias = words.step(title, words.BIOLOGICAL) == step if step else self._is_name(twin)
            if is_complete or (is_alias and is_name) or (self.named and twin != ranks[-1]):
                return -1, True
            if is_likely and is_name and step > words.BIOLOGICAL.index("infraclass"):
                return len(ranks), True
            is_id = not is_likely or table.is_code(column) or (column < twin and table.has_ids(column))
            is_group = is_between or (twin != ranks[-1] and words.is_plain(title) and not is_name)
            is_level = is_full and (is_group or not (table.has_header or table.has_ids(column)))
            return -1, is_id and not (is_level and title.lower() not in words.REMARKS)
        share = min(downs[spot - 1], ups[spot]) if is_between and could_be else 0
        if share >= (LIKELY if is_text and not self.named else 1):
            return spot, share == 1 and not words.is_remark(title)
        if splits:
            follows, nests = column > self.last, downs[-1] >= LIKELY
            is_key = _distinct(_pair(levels[-1], values)) == len(table)
            if is_complete or (table.has_ids(column) and not follows and not is_name):
                return -1, not (is_likely and follows and nests)
            if is_likely and not table.is_code(column):
                is_rank = (follows or is_name) and (nests or is_key)
                return len(ranks) if is_rank else -1, is_rank and downs[-1] >= SURE
            cells = table.sample(column)
            is_count = not is_text and (words.is_remark(title) or cells[:3] in ([*"012"], [*"123"]))
            is_remark = "".join(cells).count(" ") > 3 * len(cells) or (title in words.REMARKS and not nests)
            is_next = column == ranks[-1] + 1 and not self._is_name(ranks[-1])
            return len(ranks) if is_next and is_full and is_key and not (is_count or is_remark) else -1, False
        for place in range(len(ranks)) if is_likely or values.all() else ():
            if ups[place] == 1 and (not place or downs[place - 1] == 1):
                is_proven = is_likely and (not self.named or words.is_plain(title))
                return (0, is_proven) if place == spot == 0 and could_be else (-1, False)
        is_open = not self.named and title.lower() not in words.REMARKS  # no titles say what the ranks are
        return -1, not (is_full and (is_open or (is_text and (is_between or not self.named))))

    def _guess(self, message: str, *columns: int) -> None:
        self.guesses.append(message.format(*(f"column {show(self.titles[i])}" for i in columns)))

    def _ask(self, cause: str) -> TaxonomyError:
        return TaxonomyError(f"{cause}: pass ranks= from the root down; {self.table.listing()}")

    def _is_name(self, column: int) -> bool:
        return words.is_name(self.titles[column])

    def _levels(self, ranks: list[int]) -> list[Ints]:
        return list(accumulate(map(self.codes, ranks[1:]), _pair, initial=self.codes(ranks[0]) + 1))

    def _is_ladder(self, columns: list[int], share: float) -> bool:
        for upper, lower in pairwise(columns):
            above, below = self.codes(upper), self.codes(lower)
            down, up = _nesting(below, above), _nesting(above, below)
            more_blanks = np.count_nonzero(below) - np.count_nonzero(above)  # in the upper column
            is_reversed = down < up and (more_blanks >= 0 or self._is_upside_down(upper, lower))
            if down < share or (down == up and more_blanks > 0) or is_reversed:
                return False
        return True

    def _is_upside_down(self, upper: int, lower: int) -> bool:
        filled = (self.codes(upper) > 0) & (self.codes(lower) > 0)
        first, second = self.codes(upper)[filled], self.codes(lower)[filled]
        return _distinct(second) > 1 and _nesting(first, second) == 1 > _nesting(second, first)


def _nesting(lower: Ints, upper: Ints) -> float:
    """The share of the values of `lower` that always come with one value of `upper`. A 0 is a blank."""
    lower, upper = lower[lower > 0], upper[lower > 0]
    some = np.zeros(lower.max(initial=0) + 1, dtype=np.int64)
    some[lower] = upper
    return 1 - _distinct(lower[some[lower] != upper]) / max(1, _distinct(lower))


def _pair(first: Ints, second: Ints) -> Ints:
    return np.unique(first * (len(first) + 2) + second, return_inverse=True)[1] + 1


def _distinct(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))
