"""The readings that could explain a file. A signature outranks titles, and titles outrank structure."""

import contextlib
import re
from typing import Any

from ...errors import TaxonomyError
from .. import json_text, limits, workbook, yaml_text
from ..forest import Forest, Matrix
from ..formats import follow, matrix, newick, obo
from ..reading import EDGE_FORMATS, Proposal, Reading, sound
from ..rows import delimiters, sample_rows, split
from ..source import Text, decode, read_bytes
from ..table import Table
from . import documents, doubts, foreign, layout, lines, outlines, paths, records, tables

Result = tuple[Reading, Forest | Matrix]
BY_LINES = (
    (lines.ncbi, ("ncbi",)),
    (lines.codes, ("codes",)),
    (outlines.propose, ("outline",)),
    (paths.propose, ("paths", *EDGE_FORMATS)),
    (lines.children, ("children",)),
)


def readings(source: Any, given: Reading) -> list[Result]:
    """Each sound reading of a path or a `Table` that agrees with the `given` options, and what it gives."""
    if isinstance(source, Table):
        return _followed(tables.propose(source, given), given)
    data = read_bytes(source)
    if data.startswith(workbook.SIGNATURES):
        return _of_sheets(workbook.sheets(data, given.sheet), given)
    if given.sheet is not None:
        raise TaxonomyError("sheet= is for workbooks, and this file is none")
    if given.format == "pickle" or re.match(rb"\x80[\x02-\x05]", data):
        return _followed([(given.settle("pickle"), data)], given)
    if data.startswith(matrix.NPY):
        return _followed([(given.settle("distances"), data)], given)
    foreign.refuse_binary(data)
    text = decode(data, given.encoding)
    del data
    return _followed(_of_text(text, given), given)


def _of_text(text: Text, given: Reading) -> list[Proposal]:
    limits.check_nodes(text.text.count("\n"), "lines")
    text = text.after(given.skip) if given.skip else text
    is_open = given.format is None and given.delimiter is None
    if is_open:
        foreign.refuse_text(text.text)
    for format, has_signature in (("obo", obo.is_obo), ("newick", newick.is_newick)):
        if given.format == format or (is_open and has_signature(text)):
            return [(given.settle(format), text)]
    if given.delimiter is None and (given.format != "outline" or given.columns or given.ranks):
        if given.format == "yaml":
            return documents.propose(yaml_text.parse(text), given.but(format=None))
        if yaml_text.is_yaml(text):
            return documents.propose(yaml_text.parse(text), given)
        if given.format == "nested" or json_text.is_json(text):
            return documents.propose(json_text.parse(text), given)
    found = _of_lines_or_rows(text, given)
    return found if given.format else [(doubts.of_comments(reading, text), rest) for reading, rest in found]


def _of_lines_or_rows(text: Text, given: Reading) -> list[Proposal]:
    marks = [given.delimiter] if given.delimiter else delimiters(text.sample) or [","]
    # A quoted cell that runs over lines is one cell, before anything looks at lines.
    is_table = not given.format and any("\n" in "".join(row) for row in sample_rows(text.sample, marks[0][0]))
    if not (is_table or given.ranks or given.columns):
        for detect, formats in BY_LINES:
            is_wanted = given.format in (None, *formats) and (not given.delimiter or "paths" in formats)
            if is_wanted and (found := detect(text, given)):
                return found
    return sound(marks, lambda mark: layout.propose(split(text.text, mark), given.but(delimiter=mark)))


def _of_sheets(sheets: dict[str, Text], given: Reading) -> list[Result]:
    """Unless ids join the sheets, the longest must hold a taxonomy. Another competes if it plainly does."""
    levels = {name: _as_records(text) for name, text in sheets.items() if len(sheets) > 1}
    if rows := records.joined_levels(levels):
        return _followed(tables.propose(Table.from_records(rows), given), given)
    longest, *others = sorted(sheets, key=lambda name: -len(sheets[name].sample))
    found = _followed(_of_text(sheets[longest], given.but(sheet=longest)), given)
    for name in others:
        with contextlib.suppress(TaxonomyError):
            rivals = _followed(_of_text(sheets[name], given.but(sheet=name)), given)
            found += [rival for rival in rivals if not rival[0].doubt]
    return found


def _as_records(sheet: Text) -> list[dict[str, str]]:
    header, *rows = split(sheet.text, "\t").cells if sheet.sample else [()]
    return [dict(zip(header, row)) for row in rows]


def _followed(proposals: list[Proposal], given: Reading) -> list[Result]:
    def with_blanks(proposal: Proposal) -> list[Result]:
        reading, content = proposal
        result = follow(reading, content)
        limits.check_nodes(len(result.names or ()))
        marks = doubts.missing_marks(result, reading)
        return [(each, result if each == reading else follow(each, content)) for each in marks]

    found = sound([each for each in proposals if not each[0].is_rival], with_blanks)
    with contextlib.suppress(TaxonomyError):
        found += sound([each for each in proposals if each[0].is_rival], with_blanks)
    return found if given.format else [(doubts.with_doubt(*pair), pair[1]) for pair in found]
