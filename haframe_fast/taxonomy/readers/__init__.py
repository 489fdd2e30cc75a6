"""Taxonomy files."""

from __future__ import annotations

import os
from pathlib import Path

FORMATS = ("edges",)


def read_edges(path: str | os.PathLike[str]) -> list[list[str]]:
    lines = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
    rows = [line.split("," if "," in lines[0] else None) for line in lines]
    return rows[1:] if rows[0] == ["parent", "child"] else rows
