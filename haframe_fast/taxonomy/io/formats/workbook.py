"""Excel and OpenDocument workbooks, through python-calamine. A sheet becomes tab-separated text."""

import csv
import io
import zipfile
import zlib
from typing import Any

from ..text import read as read_text
from . import Job, TaxonomyError, Text, as_text, limits, show, show_some

ZIP, OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read(data: bytes, job: Job) -> Text | None:
    if not data.startswith((ZIP, OLD_EXCEL)):
        if job.sheet is not None:
            raise TaxonomyError("sheet= is for workbooks, and this file is none")
        return None
    try:
        import python_calamine as calamine
    except ImportError:
        raise TaxonomyError("a workbook needs python-calamine: pip install 'haframe-fast[excel]'") from None
    try:
        if data.startswith(ZIP):
            archive = zipfile.ZipFile(io.BytesIO(data))
            limits.check_size(sum(member.file_size for member in archive.infolist()))
            if archive.testzip():  # which also finds a size that is stated too low
                raise zipfile.BadZipFile("a checksum does not match")
        sheet = _choose(calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)), job)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise TaxonomyError(f"this file is no readable spreadsheet ({error}): unpack an archive") from None
    limits.check_nodes(sheet.height, "rows")
    limits.check_cells(sheet.height * sheet.width)
    (top, left), values = sheet.start, sheet.to_python()
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():  # a group's name beside its rows
        if first >= top and 0 <= column - left < sheet.width:
            for row in values[first - top + 1 : last - top + 1]:
                row[column - left] = values[first - top][column - left]
    job.notes.append(f"sheet {show(sheet.name)}")
    text = io.StringIO()
    cells = ([cell if type(cell) is str else as_text(cell) for cell in r] for r in values)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(row if any(row) else () for row in cells)
    job.delimiter = job.delimiter if sheet.width == 1 else None
    return read_text(("\n" * top + text.getvalue()).encode(), Job(encoding="utf-8"))


def _choose(book: Any, job: Job) -> Any:
    names = book.sheet_names
    if job.sheet is not None:
        if job.sheet not in (*names, *range(len(names))):
            raise TaxonomyError(f"there is no sheet {show(job.sheet)}: the sheets are {show_some(names, 40)}")
        names = [job.sheet if isinstance(job.sheet, str) else names[job.sheet]]
    sizes = {sheet.name: sheet.height * min(2, sheet.width) for sheet in map(book.get_sheet_by_name, names)}
    if not (filled := [name for name in names if sizes[name]]):
        raise TaxonomyError("the sheet is empty")
    name = max(filled, key=sizes.__getitem__)
    if len(filled) > 1:
        job.guess(f"read the longest of the sheets {show_some(filled)}", f"sheet={name!r}")
    return book.get_sheet_by_name(name)
