"""Excel workbooks."""

import io
import sys
import zipfile

import openpyxl
import pytest

from haframe_fast import TaxonomyError
from haframe_fast.inputs import limits
from tests.taxonomy.helpers import EDGES, PATHS, assert_sample, lineages
from tests.taxonomy.samples import RANKS, RECORDS, SAMPLES


def workbook(merged=(), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "rows",
    [
        EDGES,
        [["Our tree"], [], [None, *RANKS], *([None, *path] for path in PATHS)],
        [RECORDS[0], *(record.values() for record in RECORDS)],
        [[" > ".join(path)] for path in PATHS],
        [line.split("  ") for line in SAMPLES["indented.txt"].splitlines()],
        [[line] for line in SAMPLES["indented.txt"].splitlines()],
    ],
)
def test_a_sheet_is_read_as_text_would_be(read, rows):
    assert_sample(read(workbook(tree=rows)))


def test_a_merged_cell_stands_on_each_of_its_rows(read):
    rows = [("genus", "species"), ("a", 7), (None, 8), ("b", 9.5)]
    assert lineages(read(workbook(["A2:A3"], tree=rows))) == ["a/7", "a/8", "b/9.5"]


def test_an_opendocument_sheet(read):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    rows = "".join(f"<table:table-row>{cell(a)}{cell(b)}</table:table-row>" for a, b in EDGES)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="tree">{rows}</table:table>')
    assert_sample(read(file.getvalue()))


def test_several_sheets(read):
    data = workbook(small=[("r", "x"), ("r", "y")], tree=EDGES)
    with pytest.raises(TaxonomyError, match="(?s)sheet='tree'.*sheet='small'"):
        read(data)
    assert_sample(
        read(workbook(about=[("Made by", "us"), ("Date", "today")], notes=[["Read me"]], tree=EDGES))
    )
    assert_sample(read(data, sheet=2))
    assert read(data, sheet="small").classes == ["x", "y"]
    with pytest.raises(TaxonomyError, match="no sheet 'Tree'.*'small', 'tree'"):
        read(data, sheet="Tree")


def test_limits_and_the_extra(read, monkeypatch):
    data = workbook(tree=[("parent", f"child {number}") for number in range(2000)])
    with pytest.raises(TaxonomyError, match="no readable spreadsheet"):
        read(data[:-100])
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    with pytest.raises(TaxonomyError, match="more rows than the limit"):
        read(data)
    monkeypatch.setattr(limits, "MAX_BYTES", len(data))
    with pytest.raises(TaxonomyError, match="unpacked size"):
        read(data)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(TaxonomyError, match=r"haframe-fast\[excel\]"):
        read(data)


def test_sheets_that_ids_join_are_levels(read):
    groups = [("id", "name"), (1, "a"), (2, "b")]
    kinds = [("id", "name", "group_id"), (1, "x", 1), (2, "y", 1), (3, "z", 2)]
    assert lineages(read(workbook(groups=groups, kinds=kinds))) == ["a/x", "a/y", "b/z"]
