"""Which column holds codes that extend their parents' codes."""

import heapq
import re

from ..._core.names import show
from .. import words
from ..formats.codes import parents_of, starts_of
from ..formats.outline import depths
from ..reading import Reading
from ..table import Column, Table
from . import ranks
from .roles import name_column, stated

CODE = re.compile(r"[A-Z]{1,3}|[IVX]{4,5}|/?[A-Za-z]{0,8}[-_:.]?\d(?:[\w.:/-]|(?<=\.) +){0,60}")


def propose(table: Table, given: Reading) -> list[Reading]:
    for column in stated(table, given, "code", [c for c in table.used if not words.is_remark(c.title)]):
        if "code" in given.columns or are_codes(column):
            name = name_column(table, given, column)
            groups = [c for c in ranks.likely(table) if 2 * len(c.values) <= len(table) and not depths(c)]
            is_filled = len(set(map(len, column.sample))) == 1  # as postal codes seem to be
            is_open = any(is_filled or c is name or ranks.is_level(c) or not table.has_header for c in groups)
            return [given.settle("codes", stray_codes(column), is_open, code=column, name=name)]
    return []


def are_codes(column: Column) -> bool:
    """Whether most cells extend another. In sorted order, the first of them show it."""
    if not all(map(CODE.fullmatch, column.sample)) or 2 * len(column.values) <= len(column.cells):
        return False
    if all(re.fullmatch(r"(?:19|20)\d\d", cell) for cell in column.sample):
        return False  # years look like codes that are filled with zeros
    if "III" in column.values and all(map(str.isalpha, column.sample)):
        return False  # and Roman numerals like letters that extend one another
    codes = heapq.nsmallest(2000, column.values) if len(column.values) > 2000 else _distinct(column)
    if starts_of(codes)[1]:
        return True
    if 2 * parents_of(codes).count(-1) > len(codes):
        return False
    numbers = {int(re.sub(r"\D", "", code)[:18] or 0) for code in column.values}
    return not len(column.values) == len(numbers) > (max(numbers) - min(numbers)) / 2  # 1 to 99 nest too


def stray_codes(column: Column) -> str:
    """A doubt where the codes nest by chance, or where the top ones differ in their form."""
    if column.is_integer and words.joined(column.title) == "id":
        return "ids may extend one another by chance"
    codes = _distinct(column)
    roots = [code for code, parent in zip(codes, parents_of(codes)) if parent < 0]
    digits = r"\d+" if starts_of(sorted(codes)[:2000])[1] else r"\d"
    forms = {re.sub(digits, "0", re.sub("[A-Za-z]+", "A", code.partition("-")[0])): code for code in roots}
    return f"codes of several forms, {show(list(forms.values()))}, have no parent" if len(forms) > 1 else ""


def _distinct(column: Column) -> list[str]:
    return list(dict.fromkeys(filter(None, column.cells)))
