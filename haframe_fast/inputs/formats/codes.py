"""Codes that extend their parent's, as ``A1-2`` does ``A1``, or ``3112`` does ``311``."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ..forest import Forest, number_names
from ..reading import Reading
from ..table import Table
from .columns import take_ids, take_names

BREAK = re.compile(r"(?<=\w)[-._/](?=\w)")
CHECKED = re.compile(r"\d{8}-\d")  # with a check digit


def read(table: Table, reading: Reading) -> Forest:
    column = table.role(reading, "code") or table.used[0]
    codes, (numbers,) = number_names(table.names(column))
    forest, nodes = Forest.from_parents(codes, parents_of(list(map(str, codes)))), numbers.tolist()
    take_names(forest, table, table.role(reading, "name"), nodes)
    take_ids(forest, table, reading, [column, *table.used], nodes)
    return forest


def parents_of(codes: Sequence[str]) -> list[int]:
    """The top codes may be no starts of the others: spans such as 31-33, or letters above numbers."""
    spans, letters = _spans(codes), _letters(codes)
    parents = starts_of(["" if i in spans or i in letters else code for i, code in enumerate(codes)])[0]
    if spans:
        tops = {i: (code, code) for i, code in enumerate(codes) if parents[i] < 0 and i not in letters}
        _put_in_spans(parents, tops | spans)
    for letter, end in pairwise([*sorted(letters), len(codes)]):
        parents[letter + 1 : end] = [letter if parent < 0 else parent for parent in parents[letter + 1 : end]]
    return parents


def _spans(codes: Sequence[str]) -> dict[int, tuple[str, str]]:
    """The first and the last code of each. A dash means a span only if it always can."""
    spans = {i: code.partition("-")[::2] for i, code in enumerate(codes) if "-" in code}
    are_spans = all(1 < len(a) == len(b) and a < b and re.search(r"\d", b) for a, b in spans.values())
    return spans if are_spans and 2 * len(spans) < len(codes) else {}


def _letters(codes: Sequence[str]) -> set[int]:
    """Letters or Roman numerals that each stand above the codes that they hold."""
    letters = [i for i, code in enumerate(codes) if code.isalpha()]
    is_apart = "III" in codes or all(code[0].isdigit() or code.isalpha() for code in codes)
    has_members = letters[:1] == [0] and all(b - a > 1 for a, b in pairwise([*letters, len(codes)]))
    return set(letters) if is_apart and has_members else set()


def _put_in_spans(parents: list[int], ends: dict[int, tuple[str, str]]) -> None:
    stack: list[tuple[str, int]] = []  # the last code of each open span
    widest_first = sorted(ends, key=lambda node: ends[node][1], reverse=True)
    for node in sorted(widest_first, key=lambda node: ends[node][0]):
        first, last = ends[node]
        while stack and last[: len(stack[-1][0])] > stack[-1][0]:
            stack.pop()
        parents[node] = stack[-1][1] if stack else -1
        if first != last:
            stack.append((last, node))


def starts_of(codes: Sequence[str]) -> tuple[list[int], bool]:
    """The place of each code's longest start that is a code too, and whether marks part the levels."""
    bare = [re.sub(r"(?:\.-)+$", "", code.replace(" ", "")).strip("./") for code in codes]  # "1. 2. -.-"
    bare = [re.sub(r"(?i)-?xx+$", "", code) for code in bare]  # as "05Axx" stands above "05A15"
    if len(set(map(len, bare))) == 1 and re.fullmatch(r"\d\d[\d.-]{0,17}", bare[0]):
        bare = _without_filling(bare)
    places = {code: place for place, code in enumerate(bare) if code}

    def parent(code: str, ends: Sequence[int]) -> int:
        return next((places[code[:end]] for end in reversed(ends) if code[:end] in places), -1)

    marked = [parent(code, [found.start() for found in BREAK.finditer(code, 0, 1000)]) for code in bare]
    plain = [parent(code, range(1, min(len(code), 100))) for code in bare]
    # 1.11 follows 1.10 where there is one, and is under 1.1 where there is none. 1.01 is under 1.0.
    differ = [code for code, a, b in zip(bare, marked, plain) if a != b]
    nests = any(BREAK.split(c)[-1][0] == "0" or (c[-1] == "1" and c[:-1] + "0" not in places) for c in differ)
    has_marks = 3 * marked.count(-1) <= 2 * len(bare) and not nests
    return marked if has_marks else plain, has_marks


def _without_filling(codes: list[str]) -> list[str]:
    """1100 is under 1000, if nearly all codes have such a top. Ids that end in 0 by chance have none."""
    if all(map(CHECKED.fullmatch, codes)):
        codes = [code[:-2] for code in codes]
    bare = [code.rstrip(".0-") for code in codes]
    known = set(bare)
    for width in range(1, len(codes[0])):
        if sum(code[:width].rstrip(".0-") in known for code in codes) >= 0.95 * len(codes):
            break
    else:
        return codes
    bare = [code[: max(width, len(start))] for code, start in zip(codes, bare)]
    # Long codes with zeros inside, such as 10101500, have two digits for each level.
    if len(codes[0]) >= 8 and codes[0].isdigit() and 4 * sum("0" in code[1:] for code in bare) > len(bare):
        return [code + "0" * (len(code) % 2) for code in bare]
    return bare
