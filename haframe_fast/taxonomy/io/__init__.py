"""Taxonomy files. Content goes down `STEPS` until one of them makes a `Forest` or a `Matrix` of it."""

from importlib import import_module
from typing import Any

from . import slips
from .formats import EDGE_FORMATS, Document, Forest, Job, Matrix, Rows, Table, TaxonomyError, Text, limits
from .text import read_bytes

# What a step takes, its function, and the values of format= that it serves (with none, it serves all).
# A step returns None for content that is not its own, and else the result or content for a later step.
STEPS: tuple[tuple[Any, ...], ...] = (
    (bytes, "formats.pickles.read", "pickle", "distances"),
    (bytes, "formats.matrix.read_npy", "distances"),
    (bytes, "formats.workbook.read"),
    (bytes, "text.read"),
    (Text, "formats.saved.read_text"),
    (Text, "formats.obo.read", "obo"),
    (Text, "formats.yaml_text.read"),
    (Text, "formats.json_text.read"),
    (Text, "formats.newick.read", "newick"),
    (Text, "formats.ncbi.read", "ncbi"),
    (Text, "formats.coded.read_lines", "codes"),
    (Text, "formats.outline.read_lines", "outline"),
    (Text, "formats.paths.read_lines", "paths", *EDGE_FORMATS),
    (Text, "formats.children.read_lines", "children"),
    (Text, "rows.read"),
    (Document, "formats.saved.read_document"),
    (Document, "formats.documents.read"),
    (Document, "formats.nested.read", "nested"),
    (Rows, "formats.children.read_rows", "children"),
    (Rows, "formats.matrix.read_rows", "distances"),
    (Rows, "header.read"),
    (Table, "table.prepare"),
    (Table, "formats.saved.read_table", "parents"),
    (Table, "formats.darwin_core.read", "darwin-core", "parents", "ranks"),
    (Table, "formats.parent_rows.read", "parent-rows"),
    (Table, "formats.parents.read", "parents", "edges"),
    (Table, "formats.coded.read", "codes"),
    (Table, "formats.outline.read_table", "outline"),
    (Table, "formats.edges.read", *EDGE_FORMATS),
    (Table, "formats.paths.read_column", "paths"),
    (Table, "formats.ranks.read", "ranks", "paths"),
)
FORMATS = (*sorted({name for step in STEPS for name in step[2:]}), "yaml")


def read(source: Any, job: Job) -> Forest | Matrix:
    """From a path, or from a `Table`."""
    if job.format not in (None, *FORMATS):
        raise TaxonomyError(f"expected format to be one of {', '.join(FORMATS)}, got {job.format!r}")
    content: Any = source if isinstance(source, Table) else read_bytes(source)
    for kind, step, *formats in STEPS:
        if isinstance(content, kind) and (not formats or job.format in (None, *formats)):
            job.found = formats[0] if formats else ""
            module, _, function = step.rpartition(".")
            content = getattr(import_module(f"{__name__}.{module}"), function)(content, job) or content
    if not isinstance(content, (Forest, Matrix)):
        found = f"a table; {content.listing()}" if isinstance(content, Table) else "nested JSON or YAML"
        raise TaxonomyError(f'format="{job.format}" does not fit {found}')
    limits.check_nodes(len(content.names or ()))
    if isinstance(content, Forest) and not job.format and (slip := next(slips.find(content, job), None)):
        job.guess(slip, f'format="{job.found}"', "mend the file")
    return content
