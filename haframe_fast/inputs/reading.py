"""A reading of a file: its format and the role of each column, as the options of `Taxonomy.read`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .._core.names import clean, is_index, show
from ..errors import TaxonomyError

EDGE_FORMATS = ("edges", "parent-child", "child-parent")
FORMATS = (
    *EDGE_FORMATS,
    *("children", "paths", "outline", "ranks", "parents", "parent-rows", "codes", "darwin-core", "nested"),
    *("yaml", "obo", "newick", "ncbi", "distances", "pickle", "saved"),
)
ROLES = ("id", "parent", "name", "label", "code", "path", "depth", "children")


@dataclass(frozen=True)
class Reading:
    """The user's options are a reading with gaps. Detection fills them, in one way or in several."""

    format: str | None = None
    ranks: Any = None  # titles, or numbers from 1
    columns: Mapping[str, Any] = field(default_factory=dict)  # role -> title or number
    separator: str | None = None
    missing: Any = None
    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None
    skip_lines: Any = None
    sheet: str | int | None = None
    key: str | None = None
    encoding: str | None = None
    doubt: str = field(default="", compare=False)  # why it is not taken unless the user states it
    is_open: bool = field(default=False, compare=False)  # a less likely reading may contest it
    is_rival: bool = field(default=False, compare=False)  # it contests a likelier one, and needs it

    def but(self, **changes: Any) -> Reading:
        return replace(self, **changes)

    def settle(self, format: str, doubt: str = "", is_open: bool = False, **roles: Any) -> Reading:
        """With a format, and a `Column` or None for each role. To state a format is to end its doubts."""
        columns = {role: column.key for role, column in roles.items() if column is not None}
        doubt = self.doubt or ("" if self.format else doubt)
        return self.but(format=format, columns={**columns, **self.columns}, doubt=doubt, is_open=is_open)

    def options(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return {name: value for name, value in values.items() if value not in (None, {})}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options().items())


Proposal = tuple[Reading, Any]  # and the bytes, text, rows, table or document that it applies to


def sound(choices: Sequence[Any], attempt: Callable[[Any], list[Any]]) -> list[Any]:
    """All that the attempts give. If every one stumbles, the error of the first."""
    found, errors = [], []
    for choice in choices:
        try:
            found += attempt(choice)
        except TaxonomyError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return found


def checked(**options: Any) -> Reading:
    """The reading that a user's options state."""
    given = {name: value for name, value in options.items() if value is not None}
    expected = {"header": (bool, "True or False"), "skip": (int, "a number of lines"), "key": (str, "text")}
    expected |= {"columns": (Mapping, "a mapping such as {'parent': 'up'}"), "ranks": (Iterable, "a list")}
    expected["skip_lines"] = Iterable, "a list of line numbers"
    for name, (kind, what) in expected.items():
        if name in given and (not isinstance(given[name], kind) or (name == "skip" and given[name] < 0)):
            raise TaxonomyError(f"expected {name} to be {what}, got {show(given[name])}")
    if given.get("format") not in (None, *FORMATS):
        raise TaxonomyError(f"expected format to be one of {', '.join(FORMATS)}, got {given['format']!r}")
    for name in {"delimiter", "separator"}.intersection(given):
        if not isinstance(mark := given[name], str) or mark in ("", '"', "\r", "\n"):
            raise TaxonomyError(f"expected {name} to be text such as ';', got {show(mark)}")
        given[name] = "\t" if mark in ("\\t", "tab") else mark
    if (lines := given.get("skip_lines")) is not None:
        lines = re.findall("[^, ]+", lines) if isinstance(lines, str) else list(map(str, lines))
        if not all(map(is_index, lines)):
            raise TaxonomyError(f"expected skip_lines to be a list of line numbers, got {show(lines)}")
        given["skip_lines"] = sorted(set(map(int, lines)))
    if (missing := given.get("missing")) is not None:
        is_one = isinstance(missing, str) or not isinstance(missing, Iterable)
        given["missing"] = sorted(set(map(clean, [missing] if is_one else missing)))
    roles = {"id" if role == "child" else role: title for role, title in given.get("columns", {}).items()}
    if not roles.keys() <= set(ROLES):
        raise TaxonomyError(f"expected the keys of columns to be among {ROLES}, got {show(list(roles))}")
    if (ranks := given.get("ranks")) is not None:
        ranks = given["ranks"] = ranks.split(",") if isinstance(ranks, str) else list(ranks)
        if not 0 < len(ranks) == len(set(map(clean, ranks))):
            raise TaxonomyError(f"expected ranks to be a list of column names, none twice, got {show(ranks)}")
        if given.setdefault("format", "ranks") not in ("ranks", "outline"):
            raise TaxonomyError(f"ranks= is for tables, and does not go with format={given['format']!r}")
    for role, format in {"parent": "parents", "code": "codes", "path": "paths", "depth": "outline"}.items():
        if role in roles:
            given.setdefault("format", format if role != "parent" or "name" in roles else "edges")
    given["columns"] = roles
    return Reading(**given)
