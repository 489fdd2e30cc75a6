"""A tree frame's tables, arranged for the Triton kernels.

The kernels read a row in chunks of `CHUNK` features. A *piece* is a run of sibling leaves within one
chunk. A pass over the row stores the chunk's running sum at the end of each piece; those are the
inputs of the circuit, whose outputs are the values at the leaves' parents.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from haframe_fast.tables.tree import TreeTables
from haframe_fast.taxonomy.tree import Floats, Ints, path_sums

from . import circuit
from .launch import INTERPRETED, Block

CHUNK = 32  # short, since a piece's sum is a difference of two running sums
LOGITS, TRANSPOSE, SIMILARITY = range(3)  # the circuit's maps: W, its transpose and S

SHORT_ROWS = Block(rows=1, columns=128, warps=1)
LONG_ROWS = Block(rows=1, columns=1024, warps=8)
LONGEST_SHORT_ROW = 512
LONGEST_WHOLE_ROW = 32768  # a longer row is shared among programs, so that few rows fill the device
SHORTEST_PART = 8192


class Tables(NamedTuple):
    """int32 and float32. Those by position are padded to whole blocks, so that loads need no mask."""

    coefficient: Tensor  # by position: sign * theta
    inverse: Tensor  # by position: sign * rho, which is 1 / coefficient
    piece: Tensor  # by position: 2 * piece, plus 1 at the piece's last leaf
    output: Tensor  # by position: the slot of the leaf's parent
    label: Tensor  # by position
    energy: Tensor  # by position: |S[k]|^2
    position: Tensor  # by label
    piece_output: Tensor  # by piece: the slot of the leaves' parent
    levels: Tensor  # [log2(pieces) + 1, pieces], see `_level_table`
    segments: Tensor  # these four are the circuit's `Schedule`
    stages: Tensor
    sources: Tensor
    factors: Tensor


@dataclass(frozen=True)
class Layout:
    tables: Tables
    block: Block
    classes: int
    part_size: int
    parts: int
    pieces: int
    slots: int
    terms: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.part_size, self.pieces, self.slots, self.terms


def plan(classes: int) -> tuple[Block, int]:
    """The block for rows of this length, and the features that one program takes of a row."""
    block = SHORT_ROWS if classes <= LONGEST_SHORT_ROW else LONG_ROWS
    if INTERPRETED:
        block = block._replace(columns=min(max(triton.next_power_of_2(classes), block.columns), 8192))
    # The parts' sums are merged as one vector, with a lane for every four columns.
    size = classes if classes <= LONGEST_WHOLE_ROW else max(SHORTEST_PART, -(-classes * 4 // block.columns))
    return block, triton.cdiv(size, block.columns) * block.columns


def arrange(tables: TreeTables, device: torch.device) -> Layout:
    classes, parent = tables.num_classes, tables.leaf_parent
    block, part_size = plan(classes)
    is_last = (np.diff(parent, append=-1) != 0) | (np.arange(classes) % CHUNK == CHUNK - 1)
    ends, piece = np.flatnonzero(is_last), np.cumsum(is_last) - is_last
    wiring = _wiring(tables, ends, part_size)
    coefficient = tables.signs * np.sqrt(tables.leaf_weight[parent])
    padded = triton.cdiv(classes, block.columns) * block.columns

    def on_device(values: np.ndarray) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else torch.int32
        return torch.from_numpy(np.ascontiguousarray(values)).to(dtype).to(device)

    def by_position(values: np.ndarray, padding: int = 0) -> Tensor:
        return on_device(np.pad(values, (0, padded - classes), constant_values=padding))

    with torch.inference_mode(False):
        arranged = Tables(
            coefficient=by_position(coefficient),
            inverse=by_position(1 / coefficient),
            piece=by_position(2 * piece + is_last, 2 * int(piece[-1])),
            output=by_position(wiring.outputs[piece], int(wiring.outputs[-1])),
            label=by_position(tables.labels),
            energy=by_position(_energy(tables)[parent]),
            position=on_device(tables.positions),
            piece_output=on_device(wiring.outputs),
            levels=on_device(_level_table(tables, parent[ends])),
            segments=on_device(wiring.segments),
            stages=on_device(wiring.stages),
            sources=on_device(wiring.sources),
            factors=on_device(wiring.factors),
        )
    parts = triton.cdiv(classes, part_size)
    return Layout(arranged, block, classes, part_size, parts, len(ends), wiring.slots, len(wiring.sources))


def _wiring(tables: TreeTables, ends: Ints, part_size: int) -> circuit.Schedule:
    """The circuit from the running sums at positions `ends` to the parents of the leaves there."""
    one, owner = np.ones_like(tables.rho), tables.leaf_parent[ends]
    # For each map: the factor of a node's own leaves, of a child, of the node's sum and of its parent.
    from_leaves = np.stack([tables.leaf_weight**-0.5, one, one], axis=1)
    from_child = np.stack([tables.rho, one, one], axis=1)
    from_sum = np.stack([tables.theta, tables.theta, tables.weight], axis=1)
    from_parent = np.stack([one, tables.rho, one], axis=1)

    continues = np.flatnonzero(ends[1:] // CHUNK == ends[:-1] // CHUNK)  # the next piece starts from these
    following = owner[continues + 1]
    own = circuit.Terms(owner, np.arange(len(ends)), from_leaves[owner]).join(
        circuit.Terms(following, continues, -from_leaves[following])
    )
    gates, removals = circuit.Circuit(len(ends)), circuit.contract(tables.nodes.parent)
    sums = circuit.sweep_up(gates, removals, own, from_child)
    values = circuit.sweep_down(gates, removals, sums, from_sum, from_parent)
    return circuit.schedule(gates, ends // part_size, values[owner], ends // part_size)


def _energy(tables: TreeTables) -> Floats:
    """|S[k]|^2 for a leaf child of each node."""
    nodes, square = tables.nodes, tables.similarity**2
    rise = square - np.where(nodes.parent < 0, 0, square[nodes.parent])
    return path_sums(nodes.parent, rise * (nodes.end - nodes.begin)) + 1 - square


def _level_table(tables: TreeTables, owner: Ints) -> Floats:
    """S of two leaves in pieces i and j is ``min(table[h, i], table[h, j])``, h the bit length of i ^ j.

    S of two leaves is the least S of neighbours between them. Row h holds that least value from each
    piece to just across the middle of its aligned group of 2^h pieces.
    """
    count, level = len(owner), tables.similarity
    # From one node to a later one in depth-first order, the highest parent passed is where they meet.
    passed = np.append(level[tables.nodes.parent[1:]], np.inf)
    gaps = np.minimum.reduceat(passed, owner)
    gaps[:-1] = np.where(owner[1:] == owner[:-1], level[owner[1:]], gaps[:-1])
    bits = (count - 1).bit_length()
    gaps = np.pad(gaps.astype(np.float32), (0, 2**bits - count))
    rows = [level[owner].astype(np.float32)]
    for height in range(1, bits + 1):
        groups, half = gaps.reshape(-1, 2**height), 2 ** (height - 1)
        left = np.minimum.accumulate(groups[:, half - 1 :: -1], axis=1)[:, ::-1]
        right = np.minimum.accumulate(groups[:, half - 1 : -1], axis=1)
        rows.append(np.concatenate([left, right], axis=1).ravel()[:count])
    return np.stack(rows)
