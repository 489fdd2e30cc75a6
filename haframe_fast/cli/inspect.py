"""`haframe-fast inspect`: show how a taxonomy file is read."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._core.names import show_some
from ..errors import TaxonomyError
from ..frame import build_frame
from ..taxonomy import Name, Taxonomy, Tree
from .frame_options import add_similarity_options, describe_mapping
from .taxonomy_options import add_taxonomy_options, as_flags, read_with_reading

SHOWN_CLASSES = 10
SHOWN_CHILDREN = 5
SHOWN_LEVELS = 10
NAME_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("taxonomy", metavar="FILE", type=Path, help="a taxonomy file")
    add_similarity_options(parser, "also show s_min and the frame bounds for this gamma")
    parser.add_argument("--nodes", type=int, default=30, help="the most nodes to draw (default: 30)")
    add_taxonomy_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.s_min is not None and args.gamma is None and args.mapping == "exponential":
        raise ValueError("--s-min needs --gamma")
    taxonomy, reading = read_with_reading(args.taxonomy, args, needs_order=False)
    facts = [("reading", as_flags(str(reading))), ("classes", f"{taxonomy.num_classes:,}")]
    try:
        facts.append(("nodes", f"{taxonomy.tree.num_nodes:,}"))
    except TaxonomyError as error:
        facts += [("nodes", f"none: {error}"), ("", "its frame needs --method eigen")]
    if taxonomy.num_extra_parents:
        facts.append(
            ("parents", f"{taxonomy.num_extra_parents:,} more lie outside the tree, and count for 'is a'")
        )
    facts.append(("height", f"{taxonomy.height:g}"))
    facts.append(("labels", show_some(taxonomy.classes, SHOWN_CLASSES)))
    if not taxonomy.has_order:
        facts.append(("", "sorted by name: --classes gives another order"))
    _print_facts(facts)
    if taxonomy.is_tree and args.nodes > 0:
        _print("\n" + "\n".join(draw(taxonomy.tree, args.nodes)))
    if args.gamma is not None or args.mapping == "linear":
        _print_frame(taxonomy, args)


def draw(tree: Tree, most: int) -> Iterator[str]:
    """The top of the tree, level by level until `most` nodes are taken, the largest groups first."""
    sizes = tree.ends - tree.begins
    order = np.lexsort((-sizes, tree.parents))
    starts = np.searchsorted(tree.parents[order], np.arange(tree.num_nodes + 1))
    shown: dict[int, list[int]] = {}
    taken = [0]
    for node in taken:
        children = order[starts[node] : starts[node + 1]]
        room = most - len(taken) if tree.depths[node] < SHOWN_LEVELS else 0
        is_flat = tree.num_nodes <= most or (node == 0 and len(children) == len(tree.class_nodes))
        shown[node] = children[: room if is_flat else min(room, SHOWN_CHILDREN)].tolist()
        taken += shown[node]

    pending: list[tuple[int | str, str, str]] = [(0, "", "")]
    while pending:
        item, branch, indent = pending.pop()
        if isinstance(item, str):
            yield branch + item
            continue
        count = starts[item + 1] - starts[item]
        size = "(1 class)" if sizes[item] == 1 else f"({sizes[item]:,} classes)"
        yield f"{branch}{_clip(tree.names[item])}  {size if count else f'[{tree.labels[tree.begins[item]]}]'}"
        hidden = count - len(shown[item]) if shown[item] else 0
        below: list[int | str] = [*shown[item], *([f"... {hidden:,} more"] if hidden else [])]
        for place, child in enumerate(reversed(below)):
            pending.append(
                (child, indent + ("|-- " if place else "`-- "), indent + ("|   " if place else "    "))
            )


def _print_frame(taxonomy: Taxonomy, args: argparse.Namespace) -> None:
    method = "tree" if taxonomy.is_tree else "eigen"
    frame = build_frame(taxonomy, gamma=args.gamma, s_min=args.s_min, mapping=args.mapping, method=method)
    low, high = frame.bounds()
    print()
    _print_facts(
        [
            ("frame", f"{describe_mapping(frame)}, method {method}"),
            ("s_min", f"{frame.s_min:.7g}"),
            ("bounds", f"A = {low:.7g}, B = {high:.7g}"),
        ]
    )


def _clip(name: Name) -> str:
    text = str(name) or "(no name)"
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= NAME_WIDTH else text[: NAME_WIDTH - 3] + "..."


def _print_facts(facts: list[tuple[str, str]]) -> None:
    _print("\n".join(f"{name:<9}{value}" for name, value in facts))


def _print(text: str) -> None:
    """Names in any script, on a terminal in any encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
