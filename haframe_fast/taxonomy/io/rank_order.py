"""Which columns of a table are ranks, and in which order."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from itertools import combinations, pairwise
from typing import Any, NoReturn

import numpy as np

from ...errors import TaxonomyError
from ..names import show
from ..tree import Ints
from . import words
from .reading import Reading
from .table import Table

MOST_COLUMNS = 40
# The share of a rank's values that must have one parent. The others are namesakes, such as "Other".
IN_ORDER, OUT_OF_ORDER = 0.6, 0.95
PATH = -1  # stands for all the named ranks together


def content_columns(table: Table) -> list[int]:
    """The columns that could name nodes: not remarks, measurements or constants, nor ids beside names."""
    columns = [
        i for i, name in enumerate(table.header) if not words.is_remark(name) and not table.is_constant(i)
    ]
    texts = [i for i in columns if not table.is_numeric(i)]
    names = [i for i in texts if not words.is_id(table.header[i])]
    whole = [i for i in columns if i in texts or table.is_integer(i)]
    return next((kept for kept in (names, texts, whole) if len(kept) > 1), columns)


def named_ranks(table: Table) -> list[int]:
    """The longest ladder of columns whose names give their order: kingdom to species, or level 1 to n."""
    ladders: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for column, name in enumerate(table.header if table.has_header else ()):
        for ladder in words.LADDERS:
            if (step := words.step(name, ladder)) is not None:
                ladders[ladder][step].append(column)
        if level := words.numbered(name):
            ladders[level[0]][level[1]].append(column)

    def is_code(column: int) -> bool:
        return words.is_id(table.header[column]) or table.is_numeric(column)

    found: list[list[int]] = [[]]
    for steps in ladders.values():
        best = [
            min(steps[s], key=lambda i: (is_code(i), len(words.tokens(table.header[i]))))
            for s in sorted(steps)
        ]
        texts = [column for column in best if not is_code(column)]
        found.append(texts if len(texts) > 1 else best if len(best) > 1 else [])
    return max(found, key=lambda ranks: (len(ranks), not any(map(is_code, ranks))))


class RankOrder:
    def __init__(self, table: Table, reading: Reading) -> None:
        self.table, self.reading = table, reading
        self.path_codes = np.zeros(0, dtype=np.int64)
        self.nesting = cache(self._nesting)

    def find(self) -> list[int]:
        named, columns = named_ranks(self.table), content_columns(self.table)
        others = [column for column in columns if column not in named]
        if len(others) > MOST_COLUMNS:
            self._ask("there are too many columns to compare")
        if not named:
            return self._with_numbered_ranks(self._by_data(columns))
        for upper, lower in pairwise(named):
            if self._is_upside_down(upper, lower):
                self.reading.doubts.append(
                    f"the values put {self._name(lower)} above {self._name(upper)}, against their names; "
                    "ranks= sets the order"
                )
                return self._by_data(sorted({*columns, *named}))
        return self._around(named, others)

    def _with_numbered_ranks(self, ranks: list[int]) -> list[int]:
        """Numbers beside names are mostly ids or measurements, but a rank such as 737 lies between two."""
        for column in range(ranks[0], min(ranks[-1], MOST_COLUMNS)):
            place = sum(rank < column for rank in ranks)
            name = self.table.header[column]
            if column in ranks or ranks != sorted(ranks) or words.is_id(name) or words.is_remark(name):
                continue
            if self._is_inside(ranks[place], column) and self._is_inside(column, ranks[place - 1]):
                ranks.insert(place, column)
        return ranks

    def _around(self, named: list[int], others: list[int]) -> list[int]:
        """Add to the named ranks the columns that lie between or below them."""
        header = self.table.header
        self.path_codes = np.zeros(len(self.table.columns[0]), dtype=np.int64)
        for column in named:
            combined = self.path_codes * (len(self.path_codes) + 1) + self.table.codes(column)
            self.path_codes = np.unique(combined, return_inverse=True)[1] + 1
        last = words.step(header[named[-1]], words.BIOLOGICAL)
        is_complete = last is not None and last >= words.BIOLOGICAL.index("species")
        needs_name = last is not None and last > words.BIOLOGICAL.index("infraclass")

        ranks, below, splitting = list(named), [], []
        for column in others:
            if words.is_id(header[column]) or self.table.is_numeric(column):
                continue
            down, up = self.nesting(column, PATH), self.nesting(PATH, column)
            if down >= max(IN_ORDER, up):
                is_name = words.name_preference(header[column]) is not None
                is_alias = words.step(header[column], words.BIOLOGICAL) == last and last is not None
                if not is_complete and (up < 1 or (is_name and needs_name and not is_alias)):
                    below.append(column)
                continue
            for place, (upper, lower) in enumerate(pairwise([-1, *ranks])):
                if self._is_inside(lower, column) and (not place or self._is_inside(column, upper)):
                    if not upper < column < lower:
                        self._ask(
                            f"{self._name(column)} could be a rank above {self._name(lower)}, or not one"
                        )
                    ranks.insert(place, column)
                    break
            if up < 1 and not is_complete:
                splitting.append(column)
        if splitting and not below:
            self._ask(f"{self._name(splitting[0])} could be a rank below {self._name(named[-1])}, or not one")
        below = self._by_data(below) if below else []
        for column in below:
            if column < named[-1] and words.name_preference(header[column]) is None:
                self._ask(f"{self._name(column)} could be an id, or a rank below {self._name(named[-1])}")
        return ranks + below

    def _by_data(self, columns: list[int]) -> list[int]:
        table = self.table
        if not columns:
            raise TaxonomyError(
                f"a taxonomy needs at least two classes, but no column varies: {table.listing()}"
            )
        if table.has_header:
            columns = self._without_synonyms(columns)
        elif len(columns) > 2 and self._is_leading_id(columns[0]):
            columns = columns[1:]
        if self._is_ladder(columns, IN_ORDER):
            return columns
        ranks = sorted(
            columns, key=lambda i: sum(self._is_ladder([j, i], OUT_OF_ORDER) for j in columns if j != i)
        )
        if self._is_ladder(ranks, OUT_OF_ORDER) and not any(
            self._is_ladder([lower, upper], OUT_OF_ORDER) for upper, lower in pairwise(ranks)
        ):
            return ranks
        if self._is_ladder(columns[::-1], IN_ORDER):
            return columns[::-1]
        upper, lower = next((p for p in pairwise(ranks) if not self._is_ladder(list(p), 1)), ranks[:2])
        self._ask(f"the values do not settle how {self._name(upper)} and {self._name(lower)} nest")

    def _without_synonyms(self, columns: list[int]) -> list[int]:
        """Of columns that group the rows alike, keep the one that says it holds the names."""
        dropped: set[int] = set()
        codes = self.table.codes
        for pair in combinations(columns, 2):
            if dropped.isdisjoint(pair) and np.array_equal(codes(pair[0]), codes(pair[1])):
                first, second = (words.name_preference(self.table.header[column]) for column in pair)
                if self._is_code(pair[0]) != self._is_code(pair[1]):
                    dropped.add(pair[0] if self._is_code(pair[0]) else pair[1])
                elif first is None:
                    self._ask(f"{self._name(pair[0])} and {self._name(pair[1])} could be two ranks or one")
                else:
                    dropped.add(pair[0] if second is not None and second < first else pair[1])
        return [column for column in columns if column not in dropped]

    def _is_code(self, column: int) -> bool:
        return words.is_id(self.table.header[column]) or self.table.is_numeric(column)

    def _is_leading_id(self, column: int) -> bool:
        values = self.table.columns[column]
        has_digits = all(any(map(str.isdigit, value)) for value in self.table.sample(column))
        is_word = not any(" " in value for value in self.table.sample(column))
        return column == 0 and has_digits and is_word and len(set(values)) == len(values)

    def _is_ladder(self, columns: list[int], share: float) -> bool:
        for upper, lower in pairwise(columns):
            down, up = self.nesting(lower, upper), self.nesting(upper, lower)
            blanks = [self.table.columns[column].count("") for column in (upper, lower)]
            if (
                down < share
                or (down < up and blanks[0] >= blanks[1])
                or (down == up and blanks[0] > blanks[1])
            ):
                return False
            if down < up and self._is_upside_down(upper, lower):
                return False
        return True

    def _is_inside(self, lower: int, upper: int) -> bool:
        return self.nesting(lower, upper) == 1 > self.nesting(upper, lower)

    def _is_upside_down(self, upper: int, lower: int) -> bool:
        first, second = self.table.codes(upper), self.table.codes(lower)
        filled = (first > 0) & (second > 0)
        first, second = first[filled], second[filled]
        return _distinct(second) > 1 and _nesting(first, second) == 1 > _nesting(second, first)

    def _nesting(self, lower: int, upper: int) -> float:
        return _nesting(*(self.path_codes if i == PATH else self.table.codes(i) for i in (lower, upper)))

    def _name(self, column: int) -> str:
        return f"column {show(self.table.header[column])}"

    def _ask(self, cause: str) -> NoReturn:
        raise TaxonomyError(
            f"{cause}: pass ranks= with the rank columns from the root down; {self.table.listing()}"
        )


def _nesting(lower: Ints, upper: Ints) -> float:
    """The share of the values of `lower` that always come with one value of `upper`."""
    lower, upper = lower[lower > 0], upper[lower > 0]
    some = np.zeros(lower.max(initial=0) + 1, dtype=np.int64)
    some[lower] = upper
    return 1 - _distinct(lower[some[lower] != upper]) / max(1, _distinct(lower))


def _distinct(codes: Ints) -> int:
    return int(np.count_nonzero(np.bincount(codes)))
