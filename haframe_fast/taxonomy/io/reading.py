"""What one reading of a file was asked for, and what it decided."""

from __future__ import annotations

from dataclasses import dataclass, field

FORMATS = (
    "edges",
    "parent-child",
    "child-parent",
    "paths",
    "ranks",
    "parents",
    "nested",
    "newick",
    "ncbi",
    "distances",
    "pickle",
)
EDGE_FORMATS = FORMATS[:3]


@dataclass
class Reading:
    format: str | None = None  # as asked for
    ranks: list[str] | None = None
    has_classes: bool = False
    found: str = ""  # the format that was read
    notes: list[str] = field(default_factory=list)  # decisions that the file leaves no doubt about
    doubts: list[str] = field(default_factory=list)  # likely but unproven ones, which become warnings

    def doubt_labels(self, doubt: str) -> None:
        """A doubt that `classes=` settles."""
        if not self.has_classes:
            self.doubts.append(doubt)
