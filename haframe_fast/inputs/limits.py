"""The most that a taxonomy file may hold. docs/taxonomies.md states the same figures."""

from ..errors import TaxonomyError

MAX_BYTES = 2**30  # unpacked
MAX_NODES = 20_000_000  # also the most lines
MAX_NESTING = 100_000
MAX_YAML_NESTING = 1_000  # its parser takes quadratic time in the depth
MAX_CELLS = 200_000_000
MAX_COLUMNS = 1_000  # of a table whose ranks are not given


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TaxonomyError(f"the file's unpacked size is above the limit of {MAX_BYTES:,} bytes")


def check_nodes(count: int, unit: str = "nodes") -> None:
    if count > MAX_NODES:
        raise TaxonomyError(f"the file has more {unit} than the limit of {MAX_NODES:,}")


def check_nesting(depth: int, most: int | None = None) -> None:
    if depth > (most or MAX_NESTING):
        raise TaxonomyError(f"the nesting is deeper than the limit of {most or MAX_NESTING:,} levels")


def check_cells(cells: int, filled: int | None = None) -> None:
    """Padding a few very wide rows into a table would take memory out of all proportion."""
    if filled is not None and cells > 50 * filled + 1_000_000:
        raise TaxonomyError(f"the rows differ too much in their fields to be one table ({cells:,} cells)")
    if cells > MAX_CELLS:
        raise TaxonomyError(f"the table has more cells than the limit of {MAX_CELLS:,}")
