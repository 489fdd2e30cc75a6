"""Cutting rows into chunks, to bound the memory of a step."""

from __future__ import annotations

CHUNK_ELEMENTS = 2**21


def row_chunks(rows: int, width: int, elements: int | None = None) -> list[slice]:
    """Runs of rows with at most `elements` values each, or of one row where a row holds more.

    No rows give one empty run, so that the chunks' results can always be joined.
    """
    step = max(1, (elements or CHUNK_ELEMENTS) // max(1, width))
    return [slice(start, min(start + step, rows)) for start in range(0, max(1, rows), step)]
