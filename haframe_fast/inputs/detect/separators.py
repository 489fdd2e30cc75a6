"""What parts the names on a path."""

import re
from collections import Counter
from collections.abc import Sequence

RANKED = re.compile(r"\w__[^;|]{0,200}([;|])\s*\w{0,4}__")
ARROWS = (" >> ", " -> ", " :: ", " > ", " \u203a ", " \u2192 ", " \u00bb ")
WEAK = (">", "::", "/", "\\", "--", "|", ";")  # also found inside names, or between fields


def strong_separator(values: Sequence[str]) -> str | None:
    """A separator that marks paths beyond doubt, and that a fair share of `values` has."""
    counts = Counter(found[1] for value in values if "__" in value and (found := RANKED.search(value)))
    counts.update({arrow.strip(): sum(arrow in value for value in values) for arrow in ARROWS})
    separator, count = counts.most_common(1)[0]
    return separator if count > len(values) / 4 else None


def likeliest_separator(values: Sequence[str]) -> str:
    sample = values[:: len(values) // 1000 + 1]
    return strong_separator(sample) or max(WEAK, key=lambda mark: sum(mark in value for value in sample))


def tops(paths: Sequence[str], separator: str) -> set[str]:
    return {path.lstrip(separator).partition(separator)[0].strip() for path in paths}


def branches(values: Sequence[str], separator: str) -> bool:
    """Whether half of `values` hold the separator, and different ones start alike."""
    is_common = 2 * sum(separator in value for value in values) >= len(values)
    return is_common and len(tops(values, separator)) < len(set(values))
