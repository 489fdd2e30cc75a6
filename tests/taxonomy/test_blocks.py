"""Even blocks of a table are split at once, and must give what splitting line by line gives."""

import random

import pytest

from haframe_fast.taxonomy.io import delimited

ODD_LINES = [
    "",
    " ",
    "# a,b",
    "% a,b",
    "// a,b",
    "a,",
    ",b",
    "a,b,c",
    "a",
    " a ,b ",
    "a\tb,c",
    '"a\nb\nc",d',
    "/a,%b",
]


@pytest.mark.parametrize("delimiter", delimited.DELIMITERS)
def test_blocks_make_no_difference(delimiter, monkeypatch):
    chance = random.Random(0)
    lines = [chance.choice(ODD_LINES) if chance.random() < 0.1 else f"p{i % 7},c{i}" for i in range(3000)]
    text = "\n".join(lines).replace(",", delimiter)
    by_line = delimited.split_rows(text, delimiter)  # one block, which starts with the file's head
    for size in (1, 10, 50):
        monkeypatch.setattr(delimited, "BLOCK", size)
        assert delimited.split_rows(text, delimiter) == by_line
