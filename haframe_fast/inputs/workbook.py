"""Excel and OpenDocument workbooks, through python-calamine. A sheet becomes tab-separated text."""

import csv
import io
import zipfile
import zlib
from typing import Any

from .._core.names import as_text, show, show_some
from ..errors import TaxonomyError
from . import limits
from .source import Text, decode

SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def sheets(data: bytes, wanted: str | int | None) -> dict[str, Text]:
    """The `wanted` sheet, or all that have cells."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise TaxonomyError("a workbook needs python-calamine: pip install 'haframe-fast[excel]'") from None
    try:
        has_merges = True  # which calamine cannot load from OpenDocument
        if data.startswith(SIGNATURES[0]):
            archive = zipfile.ZipFile(io.BytesIO(data))
            limits.check_size(sum(member.file_size for member in archive.infolist()))
            if archive.testzip():  # which also finds a size that is stated too low
                raise zipfile.BadZipFile("a checksum does not match")
            has_merges = "content.xml" not in archive.namelist()
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [name for place, name in enumerate(book.sheet_names) if wanted in (None, name, place)]
        loaded = (book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names)
        found = {sheet.name: _as_text(sheet, has_merges) for sheet in loaded if sheet.height}
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise TaxonomyError(f"this file is no readable spreadsheet ({error}): unpack an archive") from None
    if not found:
        which, known = "" if wanted is None else f" {show(wanted)}", show_some(book.sheet_names, 40)
        raise TaxonomyError(f"there is no sheet{which} with cells: the sheets are {known}")
    return found


def _as_text(sheet: Any, has_merges: bool) -> Text:
    limits.check_nodes(sheet.height, "rows")
    limits.check_cells(sheet.height * sheet.width)
    (top, left), values = sheet.start, sheet.to_python()
    merged = sheet.merged_cell_ranges if has_merges else None
    for (first, column), (last, _) in merged or ():  # a group's name beside its rows
        if first >= top and 0 <= column - left < sheet.width:
            for row in values[first - top + 1 : last - top + 1]:
                row[column - left] = values[first - top][column - left]
    text = io.StringIO()
    cells = ([cell if type(cell) is str else as_text(cell) for cell in row] for row in values)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(row if any(row) else () for row in cells)
    return decode(("\n" * top + text.getvalue()).encode(), "utf-8")
