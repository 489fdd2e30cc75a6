"""Names of nodes: taking them from Python values, comparing them, and showing them in messages."""

from __future__ import annotations

import datetime
import reprlib
import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

from ..errors import TaxonomyError

Name = str | int
PATH_JOINER = " > "

_clipped = reprlib.Repr()
_clipped.maxstring = _clipped.maxother = 80
_clipped.maxlevel = 2


def as_name(value: Any) -> Name:
    """A plain string or integer from a Python, NumPy or torch scalar."""
    if isinstance(value, str):
        return str.__str__(value)  # the text itself, also of an enum member
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if is_whole and not isinstance(value, bool):
        return int(value)
    raise TaxonomyError(f"a name must be a string or an integer, got {show(value)}")


def as_names(values: list[Any]) -> list[Name]:
    return values if set(map(type, values)) <= {str, int} else [as_name(value) for value in values]


def is_blank(value: Any) -> bool:
    """Empty text, None, NaN, or a data frame's missing value."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, Real):
        return value != value
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def as_text(value: Any) -> str:
    """A table cell as a file would hold it. A missing value is empty, and 12.0 is 12."""
    if isinstance(value, str):
        return clean(value)
    if is_blank(value):
        return ""
    try:
        return clean(as_name(value))
    except TaxonomyError:
        return str(value) if isinstance(value, (Real, datetime.date, datetime.time)) else ""


def clean(name: Name) -> str:
    """Without stray or no-break spaces, in Unicode's composed form."""
    return unicodedata.normalize("NFC", str(name)).replace("\xa0", " ").strip()


def fold(name: Name) -> str:
    """Equal for names that differ only as a slip of the hand would make them."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split()).rstrip(".")


def is_index(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def show(value: Any) -> str:
    return _clipped.repr(value)


def show_some(values: Sequence[Any], most: int = 8) -> str:
    return join_some(map(show, values[:most]), len(values))


def join_some(shown: Iterable[str], total: int, joiner: str = ", ") -> str:
    parts = list(shown)
    return joiner.join(parts) + (f" and {total - len(parts):,} more" if total > len(parts) else "")
