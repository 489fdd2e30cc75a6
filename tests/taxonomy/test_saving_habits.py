"""The ways in which people save a file, applied to a sample of each text format."""

import re
import unicodedata

import pytest

from haframe_fast import TaxonomyError
from tests.taxonomy.helpers import assert_same, offered
from tests.taxonomy.samples import LINE_SAMPLES, OTHER_SAMPLES, SAMPLES

ALL = SAMPLES | OTHER_SAMPLES
LINES = LINE_SAMPLES | OTHER_SAMPLES
TABLES = {name: text for name, text in LINES.items() if name.endswith(("csv", "tsv"))}


def delimiter(text):
    return next(mark for mark in "\t,;" if mark in text)


def each_line(change):
    return lambda text: "".join(change(line, delimiter(text)) + "\n" for line in text.splitlines())


def inserted(line, at=3):
    return lambda text: "\n".join([*text.split("\n")[:at], line, *text.split("\n")[at:]])


ANY_TEXT = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "UTF-16, big-endian": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "a row of spaces": inserted("   "),
    "a gap after the first row": inserted("", 1),
    "a comment on top": inserted("# made by hand, (v2); a > b", 0),
    "a comment inside": inserted("# so far, so good"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "leading spaces": lambda text: " " + text.replace("\n", "\n "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "a long comment on top": lambda text: "#\n" * 150 + text,
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "decomposed once": lambda text: text.replace("é", "e\u0301", 1),
    "a code fence": lambda text: f"```text\n{text}```\n",
}
ANY_TABLE = {
    "all quoted": each_line(lambda line, mark: mark.join(f'"{cell}"' for cell in line.split(mark))),
    "spaces around cells": each_line(lambda line, mark: line.replace(mark, f" {mark} ")),
    "a last empty column": each_line(lambda line, mark: line + mark),
    "a first empty column": each_line(lambda line, mark: mark + line),
    "rows of separators": lambda text: inserted(delimiter(text) * 2)(text) + delimiter(text),
    "Excel's hint": lambda text: f"sep={delimiter(text)}\n{text}",
    "semicolons": each_line(lambda line, mark: line if ";" in line else line.replace(mark, ";")),
    "tabs": each_line(lambda line, mark: line.replace(mark, "\t")),
}
TITLES = [
    "Taxonomy\n",
    "My little tree\n\n",
    "Our tree, version 2\n",
    "Tree of life,,,\n,,,\n",
    "Exported,2024-01-05\nBy,someone\n\n",
    "Export of 1/5/2024\n\n",
]


@pytest.mark.parametrize("habit", ANY_TEXT)
def test_any_text(read, habit):
    for name, text in ALL.items():
        print(name)
        assert_same(read(ANY_TEXT[habit](text)), read(text))


def test_a_legacy_encoding_is_read_once_it_is_named(read):
    for text in SAMPLES.values():
        with pytest.raises(TaxonomyError, match="encoding='cp1252'"):
            read(text.encode("cp1252"))
        assert_same(read(text.encode("cp1252"), encoding="cp1252"), read(text))


@pytest.mark.parametrize("habit", ANY_TABLE)
def test_any_table(read, habit):
    for name, text in TABLES.items():
        print(name)
        assert_same(read(ANY_TABLE[habit](text)), read(text))


@pytest.mark.parametrize("name", ["edges.csv", "paths-column.csv", "ranks.csv", "parents.csv"])
def test_headers_in_any_case_and_under_any_title(read, name):
    header, body = ALL[name].split("\n", 1)
    for top in (header.upper(), header.title(), f"#{header}", *(title + header for title in TITLES)):
        assert_same(read(f"{top}\n{body}"), read(ALL[name]))


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize("name", ALL)
def test_a_title_is_skipped_or_refused_by_its_line(read, name, title):
    try:
        taxonomy = read(title + ALL[name])
    except TaxonomyError as error:
        found = [read(title + ALL[name], **options) for options in offered(error)]
        assert read(ALL[name]) in found or re.search(r"line [12]\b", str(error))
    else:
        assert_same(taxonomy, read(ALL[name]))
