"""A tree frame's tables, arranged for the Triton kernels.

A thread takes a *vector* of eight features. A piece is a run of sibling leaves within one vector, so the
top is all inner nodes. docs/internals/passes.md has the other names.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from haframe_fast.tables.shard import ShardTables
from haframe_fast.tables.tree import TreeTables
from haframe_fast.taxonomy.contraction import contract
from haframe_fast.taxonomy.tree import Floats, Ints, path_sums

from . import circuit
from .launch import INTERPRETED, Block, Scratch

VECTOR = 8
LOGITS, TRANSPOSE, SIMILARITY = range(3)  # the circuit's maps: W, its transpose and S

SHORT_ROWS = Block(rows=4, columns=VECTOR * 32, warps=1, registers=255)
LONG_ROWS = Block(rows=4, columns=VECTOR * 256, warps=8, registers=255)
LONGEST_SHORT_ROW = 1024
LONGEST_WHOLE_ROW = 32768  # a longer row has several tiles, so that few rows fill the device
SHORTEST_TILE = 8192


class Tables(NamedTuple):
    """int32 and float32. Those by position are padded to whole blocks, so that loads need no mask."""

    classes: int
    tile_size: int
    tiles: int
    pieces: int
    gates: int
    theta: Scratch  # by position, with the feature's sign
    rho: Scratch  # by position: 1 / theta
    parent: Scratch  # by position: the slot of the leaf's parent
    piece: Scratch  # by position
    closes: Scratch  # by position: the piece whose last leaf this is, or -1
    label: Scratch  # by position
    spans: Scratch  # [labels, 2]: the positions that each label names
    starts: Scratch  # [pieces + 1], the first position of each
    weight: Scratch  # by piece: its leaves' c, which is theta^2
    norms: Scratch  # by piece: |S[k]|^2
    output: Scratch  # by piece: the slot of the leaves' parent
    similarity: Scratch  # [log2(pieces) + 1, pieces], see `_similarity_table`
    segments: Scratch  # these four are the circuit's `Schedule`
    stages: Scratch
    sources: Scratch
    factors: Scratch


class Parts(NamedTuple):
    """What a shard has besides."""

    total: int
    starts: Scratch  # [parts + 1], the first piece of each
    part: Scratch  # by piece
    upward: Scratch  # by piece: the derivative of `Summary.upward` in the sum of theta * x


class Layout(NamedTuple):
    tables: Tables
    ones: Tensor  # by position: the class weights where there are none
    block: Block
    labels: int  # the classes and the ancestor labels
    total_classes: int
    parts: Parts | None


def plan(classes: int, is_shard: bool = False) -> tuple[Block, int]:
    """The block for rows of this length, and the size of a tile. Short shards are too rare for a binary."""
    block = SHORT_ROWS if classes <= LONGEST_SHORT_ROW and not is_shard else LONG_ROWS
    if INTERPRETED:
        block = block._replace(columns=min(max(triton.next_power_of_2(8 * classes), block.columns), 2**15))
    # The tiles' sums are merged in one step, each by a thread.
    threads = block.columns // VECTOR
    size = classes if classes <= LONGEST_WHOLE_ROW else max(SHORTEST_TILE, triton.cdiv(classes, threads))
    return block, triton.cdiv(size, block.columns) * block.columns


def prepare_tree(tables: TreeTables | ShardTables, device: torch.device) -> Layout:
    classes, parent = tables.num_classes, tables.leaf_parent
    block, tile_size = plan(classes, isinstance(tables, ShardTables))
    is_last = (np.diff(parent, append=-1) != 0) | (np.arange(classes) % VECTOR == VECTOR - 1)
    starts, piece = np.append(0, np.flatnonzero(is_last) + 1), np.cumsum(is_last) - is_last
    owner = parent[starts[:-1]]
    wiring = _wiring(tables, owner, piece, starts[:-1] // tile_size)
    weight = tables.leaf_weight[owner]
    theta = tables.signs * np.sqrt(weight[piece])

    def on_device(values: np.ndarray) -> Tensor:
        dtype = torch.float32 if values.dtype.kind == "f" else torch.int32
        return torch.from_numpy(np.ascontiguousarray(values)).to(dtype).to(device)

    def by_position(values: np.ndarray, padding: int) -> Tensor:
        return on_device(np.pad(values, (0, -classes % block.columns), constant_values=padding))

    if isinstance(tables, TreeTables):
        spans, norms = tables.label_spans, tables.similarity_norms[starts[:-1]]
        total_classes, parts = classes, None
    else:
        first = piece[tables.nodes.begin[tables.parts]]
        part = np.searchsorted(first, np.arange(len(owner)), side="right") - 1
        upward = np.exp(path_sums(tables.nodes.parent, np.log(tables.rho)))[owner] / weight
        total_classes, spans, norms = tables.total_classes, np.zeros((1, 2), int), np.zeros(1)  # never read
        parts = Parts(len(first), *map(on_device, (np.append(first, len(owner)), part, upward)))
    arranged = Tables(
        classes=classes,
        tile_size=tile_size,
        tiles=triton.cdiv(classes, tile_size),
        pieces=len(owner),
        gates=len(wiring.sources),
        theta=by_position(theta, 0),
        rho=by_position(1 / theta, 0),
        parent=by_position(wiring.outputs[piece], wiring.outputs[-1]),
        piece=by_position(piece, piece[-1]),
        closes=by_position(np.where(is_last, piece, -1), -1),
        label=by_position(tables.labels, 0),
        spans=on_device(spans),
        starts=on_device(starts),
        weight=on_device(weight),
        norms=on_device(norms),
        output=on_device(wiring.outputs),
        similarity=on_device(_similarity_table(tables, owner)),
        segments=on_device(wiring.segments),
        stages=on_device(wiring.stages),
        sources=on_device(wiring.sources),
        factors=on_device(wiring.factors),
    )
    return Layout(arranged, torch.ones_like(arranged.theta), block, len(spans), total_classes, parts)


prepare_shard = prepare_tree


def _wiring(tables: TreeTables | ShardTables, owner: Ints, piece: Ints, tiles: Ints) -> circuit.Schedule:
    """The circuit from a sum over each piece to a value at its `owner`, the parent of its leaves."""
    nodes, one = tables.nodes, np.ones_like(tables.rho)
    # For each map: the factor of a node's own pieces, of a child, of the node's sum and of its parent.
    from_pieces = np.stack([1 / tables.leaf_weight, one, one], axis=1)
    from_child = np.stack([tables.rho, one, one], axis=1)
    from_sum = np.stack([tables.theta, tables.theta, tables.weight], axis=1)
    from_parent = np.stack([one, tables.rho, one], axis=1)

    # A shard's node may have a single child and no leaf. It gets a term of 0, so that no sum is empty.
    bare = np.flatnonzero(nodes.leaves + np.bincount(nodes.parent[1:], minlength=len(one)) == 1)
    own = circuit.Terms(owner, np.arange(len(owner)), from_pieces[owner])
    own = own.join(circuit.Terms(bare, piece[nodes.begin[bare]], np.zeros((len(bare), 3))))
    gates, removals = circuit.Circuit(len(owner)), contract(nodes.parent)
    sums, scale = circuit.sweep_up(gates, removals, own, from_child)
    values = circuit.sweep_down(gates, removals, sums, from_sum * scale, from_parent)
    return circuit.schedule(gates, tiles, values[owner])


def _similarity_table(tables: TreeTables | ShardTables, owner: Ints) -> Floats:
    """S of two leaves in pieces i and j is ``min(table[h, i], table[h, j])``, h the bit length of i ^ j.

    S of two leaves is the least S of neighbours between them. Row h holds that least value from each
    piece to just across the middle of its aligned group of 2^h pieces.
    """
    count, meet = len(owner), path_sums(tables.nodes.parent, tables.weight)
    # From one node to a later one in depth-first order, the highest parent passed is where they meet.
    passed = np.append(meet[tables.nodes.parent[1:]], np.inf)
    gaps = np.minimum.reduceat(passed, owner)
    gaps[:-1] = np.where(owner[1:] == owner[:-1], meet[owner[1:]], gaps[:-1])
    bits = (count - 1).bit_length()
    gaps = np.pad(gaps.astype(np.float32), (0, 2**bits - count))
    rows = [meet[owner].astype(np.float32)]
    for height in range(1, bits + 1):
        groups, half = gaps.reshape(-1, 2**height), 2 ** (height - 1)
        left = np.minimum.accumulate(groups[:, half - 1 :: -1], axis=1)[:, ::-1]
        right = np.minimum.accumulate(groups[:, half - 1 : -1], axis=1)
        rows.append(np.concatenate([left, right], axis=1).ravel()[:count])
    return np.stack(rows)
