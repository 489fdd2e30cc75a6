"""Calls that reach every variant of the Triton kernels, and a way to see their launches with no GPU."""

import functools
import itertools
from typing import NamedTuple
from unittest import mock

import torch
from haframe_fast.kernels.launch import Block, Kernel

import haframe_fast as hf
from haframe_fast import synthetic
from haframe_fast.backends import triton as backend
from haframe_fast.interface.backend import Call, Coefficients, LossOptions, RowFacts, Summary, TopInput
from haframe_fast.ops import drawn_trial
from haframe_fast.tables.dense import DenseTables
from haframe_fast.tables.shard import ShardTables

CPU = torch.device("cpu")
TYPES = (torch.bfloat16, torch.float32, torch.float16)
# Short rows; long ones, aligned or not; and rows in tiles, which must need no binary of their own.
CLASS_COUNTS = (100, 10_000, 1_030, 40_000)


class Variant(NamedTuple):
    kernel: Kernel
    block: Block
    arguments: tuple

    def __str__(self):
        _, *rest = self.kernel.variant(self.block, self.arguments)
        constants = len(self.arguments) - self.kernel.first_constant
        names = self.kernel.function.arg_names[self.kernel.first_constant :]
        settings = [
            f"{name}={int(value) if isinstance(value, bool) else value}"
            for name, value in zip(names, rest[:constants])
        ]
        types = [str(dtype).removeprefix("torch.") for dtype in rest[constants : constants + 1]]
        return " ".join([self.kernel.name, *types, *settings, f"{self.block.rows}x{self.block.columns}"])


def variants_of(*calls):
    """The variants that the calls launch, in order. No kernel runs."""
    found = {}

    def record(kernel, grid, block, *arguments):
        found.setdefault((kernel, kernel.variant(block, arguments)), Variant(kernel, block, arguments))

    with mock.patch.object(Kernel, "launch", record):
        for call in calls:
            call()
    return list(found.values())


@functools.cache
def tables(classes):
    return hf.build_frame(synthetic.ranked_taxonomy(classes), gamma=2.0).tables


@functools.cache
def layout(classes):
    return backend.prepare_tree(tables(classes), CPU)


def loss_arguments(frame, dim, dtype, soft=False, rows=2, weight=None, **options):
    target = torch.zeros(rows, frame.num_classes) if soft else torch.zeros(rows, dtype=torch.int64)
    options = LossOptions(**{"need_grad": True, **options})
    call = Call(frame, target, weight, torch.ones(2, dtype=torch.float64), options)
    return torch.zeros(rows, dim, dtype=dtype), call


def tree_loss(classes=10_000, dtype=torch.bfloat16, **options):
    backend.tree_loss(layout(classes), *loss_arguments(tables(classes), classes, dtype, **options))


def tree(classes, dtype):
    for soft in (False, True):
        tree_loss(classes, dtype, soft=soft)
    for transpose in (False, True):
        backend.tree_product(layout(classes), torch.zeros(2, classes, dtype=dtype), transpose)


def shard(classes, dtype, soft):
    own = backend.prepare_shard(ShardTables(tables(max(CLASS_COUNTS)), 0, classes), CPU)
    features, call = loss_arguments(tables(classes), classes, dtype, soft)
    coefficients = torch.zeros(2, own.parts.total, len(Coefficients._fields), dtype=torch.float64)
    backend.shard_pass(own, features, call)
    backend.shard_pass(own, features, call, coefficients)


def dense(classes, dim, dtype, soft):
    frame = DenseTables.of(torch.ones(classes, dim))
    backend.dense_loss(frame, *loss_arguments(frame, dim, dtype, soft))


def backward(dtype):
    backend.scale_grad(torch.ones(3, 17, dtype=dtype), torch.ones(3), torch.ones(3), False)


def drawn(dtype, width):
    drawn_trial.try_draws("triton", CPU, dtype, width)
    drawn_trial.try_links("triton", CPU, dtype, width)


def shard_top():
    shapes = (3, 2, len(Summary._fields)), (3, 2), (3, 2), (3,), (2, len(RowFacts._fields)), (2,)
    backend.shard_top(TopInput(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes)), False)


def every_variant():
    kinds = (False, True)
    for dtype, classes in itertools.product(TYPES, CLASS_COUNTS):
        tree(classes, dtype)
    for dtype, classes, soft in itertools.product(TYPES[:2], CLASS_COUNTS, kinds):  # no shard is float16
        shard(classes, dtype, soft)
    for dtype, shape, soft in itertools.product(TYPES, [(100, 128), (100, 129), (1010, 1024)], kinds):
        dense(*shape, dtype, soft)
    for dtype in TYPES:
        backward(dtype)
    for dtype, width in itertools.product(TYPES, (20, 512)):
        drawn(dtype, width)
    with mock.patch.object(torch.backends.cuda, "matmul", mock.Mock(fp32_precision="tf32")):
        drawn(torch.float32, 512)
    shard_top()
