"""From a file's readings to its one taxonomy, or to a refusal that lists them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._core.names import PATH_JOINER, show
from ..errors import TaxonomyError, TaxonomyWarning
from ..inputs import detect
from ..inputs.class_list import class_choices
from ..inputs.forest import Forest, Matrix
from ..inputs.reading import Reading, sound
from ..inputs.table import Table
from .assemble import assemble_matrix, assemble_tree
from .parents import check_rule

if TYPE_CHECKING:
    from .taxonomy import Taxonomy


def load(
    make: Callable[..., Taxonomy], source: Any, classes: Any, multiple_parents: str, given: Reading
) -> tuple[Taxonomy, Reading]:
    """From a path or a `Table`. Readings that lack the `classes` drop out, and equal ones count once."""
    if not isinstance(source, (str, os.PathLike, Table)):
        raise TypeError(f"expected the path of a taxonomy file, got {type(source).__name__}")
    check_rule(multiple_parents)
    choices = class_choices(classes, given.encoding)
    prefix = "" if isinstance(source, Table) else f"{os.fspath(source)}: "

    def assemble(found: tuple[Reading, Forest | Matrix]) -> list[tuple[Taxonomy, Reading, str]]:
        reading, content = found
        if isinstance(content, Matrix):
            return [
                (make(*assemble_matrix(content, choices)), reading.but(doubt="") if choices else reading, "")
            ]
        has_order = choices is not None or content.class_nodes is not None
        return [
            (make(assemble_tree(content, choices, multiple_parents), (), has_order), reading, content.caveat)
        ]

    try:
        candidates: list[tuple[Taxonomy, Reading, str]] = []
        for found in sorted(
            sound(detect.readings(source, given), assemble), key=lambda each: bool(each[1].doubt)
        ):
            if all(found[0] != other[0] for other in candidates):
                candidates.append(found)
        taxonomy, reading, caveat = candidates[0]
        if len(candidates) > 1 or reading.doubt or (reading.is_rival and not choices):
            raise TaxonomyError(_refusal(candidates))
    except TaxonomyError as error:
        raise TaxonomyError(f"{prefix}{error}") from None
    if not taxonomy.has_order:
        if taxonomy.classes[2:3] == ["10"] and set(taxonomy.classes) == set(
            map(str, range(taxonomy.num_classes))
        ):
            caveat = "the classes are named by numbers but sorted as text, so label 2 is '10'"
        if caveat:
            warnings.warn(
                f"{prefix}{caveat}: give the label order with classes=", TaxonomyWarning, stacklevel=3
            )
    return taxonomy, reading


def _refusal(candidates: list[tuple[Taxonomy, Reading, str]]) -> str:
    doubt = next((reading.doubt for _, reading, _ in candidates if reading.doubt), "")
    if len(candidates) > 1:
        cause = f" ({doubt})" if doubt else ""
        lines = [f"the file has {len(candidates)} readings that differ{cause}. Choose one by its options:"]
    else:
        lines = [
            f"{doubt or 'the likeliest reading gives no tree'}. If this reading is right, pass its options:"
        ]
    for taxonomy, reading, _ in candidates:
        path = [str(taxonomy.classes[0])]
        node = taxonomy.tree.parents[taxonomy.tree.class_nodes[0]] if taxonomy.is_tree else 0
        while node > 0 and len(path) < 6:
            path.append(str(taxonomy.tree.names[node]))
            node = taxonomy.tree.parents[node]
        example = show(PATH_JOINER.join(reversed(path)))
        lines.append(
            f"  {taxonomy.num_classes:,} classes, height {taxonomy.height:g}, such as {example}: {reading}"
        )
    return "\n".join(lines)
