"""From a file's readings to its one taxonomy, or to a refusal that lists them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core.names import PATH_JOINER, Name, show
from ..errors import TaxonomyError
from ..inputs import detect
from ..inputs.class_list import class_choices
from ..inputs.forest import Forest, Matrix
from ..inputs.reading import Reading, sound
from ..inputs.table import Table
from .assemble import assemble_matrix, assemble_tree
from .parents import check_rule

if TYPE_CHECKING:
    from .taxonomy import Taxonomy


class _Candidate(NamedTuple):
    taxonomy: Taxonomy
    reading: Reading
    numbered: int = 0  # as `Forest.numbered`


def load(
    make: Callable[..., Taxonomy],
    source: Any,
    classes: Any,
    multiple_parents: str,
    given: Reading,
    needs_order: bool = True,
) -> tuple[Taxonomy, Reading]:
    """From a path or a `Table`. Readings that lack the `classes` drop out, and equal ones count once.

    A caller that matches its labels by name has no use for the label order, which may then be in doubt.
    """
    if not isinstance(source, (str, os.PathLike, Table)):
        raise TypeError(f"expected the path of a taxonomy file, got {type(source).__name__}")
    check_rule(multiple_parents)
    choices = class_choices(classes, given.encoding)

    def assemble(found: tuple[Reading, Forest | Matrix]) -> list[_Candidate]:
        reading, content = found
        if isinstance(content, Matrix):
            taxonomy = make(*assemble_matrix(content, choices))
            return [_Candidate(taxonomy, reading.but(doubt="") if choices else reading)]
        tree = assemble_tree(content, choices, multiple_parents)
        has_order = choices is not None or content.class_nodes is not None
        return [_Candidate(make(tree, (), has_order), reading, content.numbered)]

    try:
        every = sound(detect.readings(source, given), assemble)
        candidates: list[_Candidate] = []
        for found in sorted(every, key=lambda each: bool(each.reading.doubt)):
            if all(found.taxonomy != other.taxonomy for other in candidates):
                candidates.append(found)
        taxonomy, reading, numbered = candidates[0]
        if len(candidates) > 1 or reading.doubt or (reading.is_rival and not choices):
            raise TaxonomyError(_refusal(candidates))
        if needs_order and not taxonomy.has_order:
            _check_order(taxonomy.classes, numbered)
    except TaxonomyError as error:
        if isinstance(source, Table):
            raise
        raise TaxonomyError(f"{os.fspath(source)}: {error}") from None
    return taxonomy, reading


def _check_order(classes: list[Name], numbered: int) -> None:
    """Refuse the order by name where the file's numbers suggest another."""
    count = len(classes)
    if numbered:
        raise TaxonomyError(
            f"a column runs from 0 to {numbered - 1}, but there are {count} leaves, so the label order "
            f"is open: list the classes with classes=, such as classes=range({numbered})"
        )
    if classes[2:3] == ["10"] and set(classes) == set(map(str, range(count))):
        raise TaxonomyError(
            f"the classes are named 0 to {count - 1}, so the label order is open: list them with "
            f"classes=, such as classes=range({count}), or for ImageFolder's order "
            f"classes=sorted(map(str, range({count})))"
        )


def _refusal(candidates: list[_Candidate]) -> str:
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
