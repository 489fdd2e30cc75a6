"""The options for one file, and what the readers decided about it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._core.names import clean, show
from ...errors import TaxonomyError

EDGE_FORMATS = ("edges", "parent-child", "child-parent")


@dataclass
class Job:
    format: str | None = None  # the options, as `Taxonomy.read` describes them
    ranks: Any = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    missing: Any = None
    classes: Any = None
    is_bare: bool = False  # names stand without quotes, so one such as NA may mark a blank
    found: str = ""  # the format that was read
    notes: list[str] = field(default_factory=list)  # decisions that the content proves
    warnings: list[str] = field(default_factory=list)  # all others

    def __post_init__(self) -> None:
        if self.header is not None and not isinstance(self.header, bool):
            raise TaxonomyError(f"expected header to be True or False, got {show(self.header)}")
        if not isinstance(self.delimiter, str | None) or self.delimiter in ("", '"', "\r", "\n"):
            raise TaxonomyError(f"expected delimiter to be text such as ';', got {show(self.delimiter)}")
        self.delimiter = "\t" if self.delimiter in ("\\t", "tab") else self.delimiter
        if self.missing is not None:
            is_one = isinstance(self.missing, str) or not isinstance(self.missing, Iterable)
            self.missing = set(map(clean, [self.missing] if is_one else self.missing))
        if self.ranks is not None:
            ranks = self.ranks.split(",") if isinstance(self.ranks, str) else self.ranks
            if not isinstance(ranks, Iterable) or not (ranks := [clean(rank) for rank in ranks]):
                raise TaxonomyError(f"expected ranks to be a list of column names, got {show(ranks)}")
            if len(set(ranks)) < len(ranks):
                raise TaxonomyError(f"ranks= names a column twice: {show(ranks)}")
            if self.format not in (None, "ranks"):
                raise TaxonomyError(f'ranks= is for tables, and does not go with format="{self.format}"')
            self.ranks, self.format = ranks, "ranks"

    def guess(self, what: str, option: str, advice: str = "") -> None:
        """Warn of a choice that the content does not prove, unless the `option` that confirms it is set."""
        message = f"{what}: confirm that with {option}{advice and ', or '}{advice}"
        if getattr(self, option.partition("=")[0]) is None and message not in self.warnings:
            self.warnings += [message] * (len(self.warnings) < 10)

    def guess_header(self, line: int, content: Any, is_header: bool, what: str = "a header") -> bool:
        """Whether to set a first line apart from the data, where only header= can prove it."""
        took, other = (what, "data") if is_header else ("data", what)
        advice = f"pass header={not is_header} if it is {other}"
        self.guess(f"took line {line}, {show(content)}, for {took}", f"header={is_header}", advice)
        return is_header if self.header is None else self.header
