"""Taxonomy files. `read_file` tells the format from the content and hands it to that format's reader."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from ...errors import TaxonomyError
from .. import limits
from ..forest import Forest, Matrix
from ..names import clean, show
from . import delimited, json_shapes, json_text, matrix, ncbi, newick, paths, pickles, source
from .header import make_table
from .reading import EDGE_FORMATS, FORMATS, Reading
from .tabular import read_table

__all__ = ["FORMATS", "Reading", "read_file", "start_reading"]

UNREAD = {
    r"\s*<(?:\?xml|!DOCTYPE|!doctype|html|\w+[^<>\n]*>\s*<)": "XML or HTML",
    r"\s*#NEXUS": "NEXUS",
    r"(?:#.*\n|---\n|\n)*[^\n,;]+:[ \t]*\n[ \t]*(?:- |[^\n]+:)": "YAML",
}


def start_reading(format: str | None, ranks: Any, has_classes: bool) -> Reading:
    if format is not None and format not in FORMATS:
        raise TaxonomyError(f"expected format to be one of {', '.join(FORMATS)}, got {show(format)}")
    if ranks is not None:
        ranks = ranks.split(",") if isinstance(ranks, str) else ranks
        if not isinstance(ranks, Iterable) or not (ranks := [clean(rank) for rank in ranks]):
            raise TaxonomyError(f"expected ranks to be a list of column names, got {show(ranks)}")
        if len(set(ranks)) < len(ranks):
            raise TaxonomyError(f"ranks= names a column twice: {show(ranks)}")
        if format not in (None, "ranks"):
            raise TaxonomyError(f'ranks= is for tables of ranks, and does not go with format="{format}"')
    return Reading(format, ranks, has_classes)


def read_file(path: str | os.PathLike[str], reading: Reading) -> Forest | Matrix:
    content = _read(path, reading)
    if reading.ranks and reading.found != "ranks":
        raise TaxonomyError(f"ranks= is for tables of ranks, but the file's format is {reading.found}")
    if reading.format and reading.found == "nested" != reading.format:
        raise TaxonomyError(f'the file is nested JSON, which format="{reading.format}" does not fit')
    if isinstance(content, Forest):
        limits.check_nodes(len(content.names))
    return content


def _read(path: str | os.PathLike[str], reading: Reading) -> Forest | Matrix:
    asked = reading.format
    data = source.read_bytes(path, reading)
    if asked == "pickle" or (asked in (None, "distances") and pickles.is_pickle(data)):
        return pickles.read_pickle(data, reading)
    if asked in (None, "distances") and data.startswith(matrix.NPY):
        return matrix.read_npy(data, reading)
    text = source.decode(data, reading)
    del data

    if asked == "newick":
        return newick.read_newick(text, reading)
    if asked == "nested" or (asked != "ncbi" and json_text.is_json(text)):
        return json_shapes.read_json(json_text.parse_json(text), reading)
    sample = delimited.sample_lines(text)
    if not sample:
        raise TaxonomyError("the file has nothing but comments and separators")
    if asked is None:
        for pattern, kind in UNREAD.items():
            if re.match(pattern, text[:2000]):
                raise TaxonomyError(
                    f"this file is {kind}, which is not read: convert it to JSON, CSV or Newick"
                )
        if newick.is_newick(text):
            return newick.read_newick(text, reading)
        if _is_outline(sample):
            raise TaxonomyError(
                "this file is an indented outline, which is not read: write each line as A > B > C"
            )
    if asked == "ncbi" or (asked is None and ncbi.is_ncbi(sample)):
        return ncbi.read_ncbi(text, reading)
    has_arrows = asked in EDGE_FORMATS and paths.strong_separator(sample) is not None
    if (asked in (None, "paths") or has_arrows) and not reading.ranks and paths.are_path_lines(sample):
        return paths.read_path_lines(text, reading)

    delimiter = delimited.choose_delimiter(sample)
    if asked == "paths" and delimiter in (None, " "):
        return paths.read_path_lines(text, reading)
    rows = delimited.split_rows(text, delimiter or ",")
    del text
    if delimiter:
        reading.notes.append(f"fields separated by {delimited.DELIMITERS[delimiter]}")
    if asked == "distances" or (asked is None and not reading.ranks and matrix.is_matrix(rows)):
        return matrix.read_matrix(rows, reading)
    table = make_table(rows, reading)
    del rows
    return read_table(table, reading)


def _is_outline(sample: list[str]) -> bool:
    """Its lines could pass for edges, where names have two words or a bullet."""
    indents = [len(line) - len(line.lstrip()) for line in sample]
    if 3 * sum(indent > indents[0] for indent in indents) <= len(sample):
        return False
    fields = sum(bool(re.search(r"[\t,;>/|]", line.strip())) for line in sample)
    pairs = sum(len(line.split()) == 2 and line.split()[0] not in "-*+" for line in sample)
    return 2 * fields < len(sample) and pairs < len(sample)
