"""The pivots of a probability target. All tiles of a row need its pivot, so this is a launch of its own."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton.language as tl

from .launch import Block, Kernel, Pointer, Untyped
from .rows import Call, class_weight, typed

PIVOT_BLOCK = Block(rows=1, columns=1024, warps=8, registers=64)


class Pivots(NamedTuple):
    labels: Untyped  # int32: each row's class with the greatest mass
    rests: Pointer  # the sum of the other masses, found with no subtraction


@Kernel
def find_pivots(
    labels: Pointer, rests: Pointer, call: Call, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    probabilities = typed(call.target, tl.float32) + row * call.classes
    most, rest = tl.full((COLUMNS,), 0, tl.float32), tl.full((COLUMNS,), 0, tl.float32)
    pivot, start = tl.full((COLUMNS,), 0, tl.int32), 0
    while start < call.classes:
        label = start + lane
        valid = label < call.classes
        mass = tl.load(probabilities + label, valid, 0.0) * class_weight(call, label, valid)
        greater = tl.abs(mass) > tl.abs(most)
        rest += tl.where(greater, most, mass)
        most, pivot = tl.where(greater, mass, most), tl.where(greater, label, pivot)
        start += COLUMNS
    winner = lane == tl.min(tl.where(tl.abs(most) == tl.max(tl.abs(most)), lane, COLUMNS))
    tl.store(labels + row, tl.sum(tl.where(winner, pivot, 0)))
    tl.store(rests + row, tl.sum(rest + tl.where(winner, 0.0, most)))


def pivots_of(call: Call) -> Pivots:
    if not call.soft:
        return Pivots(call.factor, call.factor)  # never read
    labels, rests = call.target.new_empty(call.rows, dtype=torch.int32), call.target.new_empty(call.rows)
    find_pivots.launch((call.rows, 1), PIVOT_BLOCK, labels, rests, call)
    return Pivots(labels, rests)
