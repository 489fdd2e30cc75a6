"""The loop over chunks of rows: a product for the features, their loss, and two products back."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._core import private
from .._core.tensors import no_autocast, packed, sum_type
from ..backends import load
from ..interface.backend import LossResult
from ..interface.common import grad_factor, mean_divisor
from ..tables.tree import TreeTables
from .ancestors import label_weights
from .loss import Call, launch

# Each chunk reads the weight twice and rewrites its gradient, so chunks of few rows wait for memory.
CHUNK_BYTES = 2**26
LEAST_BYTES_A_FEATURE = 384
# A GPU needs about a thousand rows to hide that. The features of a chunk get a share of its memory.
GPU_ROWS = 4096
GPU_MEMORY_SHARE = 1 / 32


class Linear(NamedTuple):
    hidden: Tensor  # [rows, width]
    matrix: Tensor  # [features, width]
    bias: Tensor | None


class Wanted(NamedTuple):
    """Which parts of a `Linear` get a gradient."""

    hidden: bool = False
    matrix: bool = False
    bias: bool = False


class Team(Protocol):
    """The ranks among which the features are split. It stands where the loop would launch a kernel."""

    def chunk_loss(self, features: Tensor, rows: slice, out: Tensor | None) -> LossResult:
        """The losses of these rows, and in `out` the gradient in this rank's features."""

    def reduce(self, losses: Tensor) -> tuple[Tensor, Tensor]:
        """`Totals.loss` and `Totals.factor` for the rows of all ranks."""

    def join_upstream(self, upstream: Tensor) -> Tensor:
        """The sum over the ranks; for "none", of the rows that the loop ran on."""


class Job(NamedTuple):
    call: Call
    dtype: torch.dtype  # of the matrix products
    chunk_size: int
    team: Team | None = None


class Totals(NamedTuple):
    """The gradients are those of the sum of the rows' losses, in float32 or wider, or empty."""

    loss: Tensor
    factor: Tensor  # what the gradients still lack: 1, or the reciprocal of the mean's divisor
    hidden_grad: Tensor
    matrix_grad: Tensor
    bias_grad: Tensor

    @property
    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden_grad, self.matrix_grad, self.bias_grad


def default_chunk_size(dim: int, dtype: torch.dtype, device: torch.device) -> int:
    """The most rows of `dim` features to hold at once. Free memory has no say, so that results repeat."""
    rows = max(CHUNK_BYTES // dim, LEAST_BYTES_A_FEATURE) // dtype.itemsize
    if device.type != "cuda":
        return rows
    affordable = int(GPU_MEMORY_SHARE * _gpu_memory(device)) // (dim * dtype.itemsize)
    return max(rows, min(GPU_ROWS, affordable))


@private.constant_while_tracing
def _gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def even_chunks(rows: int, chunk_size: int) -> list[slice]:
    """As few chunks as `chunk_size` allows, of about one length, the first being the longest."""
    count = -(-rows // chunk_size)
    return [slice(-(-rows * index // count), -(-rows * (index + 1) // count)) for index in range(count)]


def zero_gradients(linear: Linear, wanted: Wanted, dtype: torch.dtype) -> list[Tensor]:
    return [
        linear.hidden.new_zeros(leaf.shape if leaf is not None and is_wanted else 0, dtype=dtype)
        for leaf, is_wanted in zip(linear, wanted)
    ]


def run_chunks(linear: Linear, job: Job, wanted: Wanted, row_factors: Tensor | None) -> Totals:
    """The loss and its gradients, without autograd. `row_factors` weigh the rows in the gradients."""
    call, dtype, team, need_grad = job.call, job.dtype, job.team, any(wanted)
    if call.weight is not None and call.options.partial_labels:
        call = call._replace(weight=label_weights(call.weight, call.tables))
    of_rows = call._replace(options=call.options._replace(reduction="none", need_grad=need_grad))
    hidden, matrix = linear.hidden.to(dtype), linear.matrix.to(dtype)
    bias = None if linear.bias is None else linear.bias.to(dtype)
    sums = _Sums(Linear(hidden, matrix, bias), wanted)
    losses = hidden.new_empty(len(hidden), dtype=sum_type(dtype))
    chunks = even_chunks(len(hidden), job.chunk_size)
    features_buffer = hidden.new_empty(chunks[0].stop if chunks else 0, len(matrix))
    in_place = call.options.backend == "cpu" and isinstance(call.tables, TreeTables) and team is None
    grad_buffer = torch.empty_like(features_buffer) if need_grad and not in_place else features_buffer

    with no_autocast(hidden.device):
        for rows in chunks:
            inputs = hidden[rows]
            features = features_buffer[: len(inputs)]
            out = grad_buffer[: len(inputs)] if need_grad else None
            if bias is None:
                torch.mm(inputs, matrix.T, out=features)
            else:
                torch.addmm(bias, inputs, matrix.T, out=features)
            if team is None:
                result = launch(features, of_rows._replace(target=call.target[rows]), out)
            else:
                result = team.chunk_loss(features, rows, out)
            losses[rows] = result.loss
            if need_grad:
                sums.add(
                    rows, result, None if row_factors is None else row_factors[rows], call.options.backend
                )

    loss, factor = _reduce(losses, call) if team is None else team.reduce(losses)
    return Totals(loss, factor, *sums.finish())


def _reduce(losses: Tensor, call: Call) -> tuple[Tensor, Tensor]:
    if call.options.reduction == "mean":
        divisor = mean_divisor(call.target, call.weight, call.options.ignore_index, losses.dtype)
        return torch.where(divisor == 0, torch.nan, losses.sum() / divisor), grad_factor(divisor)
    return losses if call.options.reduction == "none" else losses.sum(), losses.new_ones(())


class _Sums:
    """The gradients of a `Linear`, added up over the chunks in float32 or wider.

    float16 cannot hold a chunk's gradient as it is. So that and the sums are multiples of `unit`, a power
    of two that keeps the greatest value so far near 2^14.
    """

    def __init__(self, linear: Linear, wanted: Wanted) -> None:
        self.hidden, self.matrix, self.wanted = linear.hidden, linear.matrix, wanted
        dtype = sum_type(linear.hidden.dtype)
        self.hidden_grad, self.matrix_grad, self.bias_grad = zero_gradients(linear, wanted, dtype)
        self.unit: Tensor | None = None
        if wanted.hidden and self.matrix.dtype == torch.float16 and not self.matrix.is_cuda:
            self.matrix = self.matrix.float()  # once, where `add_product` would for each chunk

    def add(self, rows: slice, result: LossResult, factors: Tensor | None, backend: str) -> None:
        grad = result.grad
        assert grad is not None
        if result.grad_scale is not None:
            factors = result.grad_scale if factors is None else factors * result.grad_scale
        if factors is not None:
            if grad.dtype == torch.float16:
                factors = factors / self._raise_unit(grad, factors)
            grad = load(backend).scale_grad(grad, None, packed(factors), True) if grad.numel() else grad
        if self.wanted.hidden:
            hidden_grad = self.hidden_grad[rows]
            add_product(hidden_grad, grad, self.matrix)
            if self.unit is not None:
                hidden_grad.mul_(self.unit)
        if self.wanted.matrix:
            add_product(self.matrix_grad, grad.T, self.hidden[rows])
        if self.wanted.bias:
            self.bias_grad.add_(grad.sum(0, dtype=self.bias_grad.dtype))

    def _raise_unit(self, grad: Tensor, factors: Tensor) -> Tensor:
        peaks = torch.linalg.vector_norm(grad, torch.inf, dim=1) * factors.abs()
        unit = torch.exp2((peaks.nan_to_num(0.0, 0.0).amax().log2().floor() - 14).clamp_min(-80))
        if self.unit is not None:
            unit = torch.maximum(unit, self.unit)
            self._scale_parameters(self.unit / unit)
        self.unit = unit
        return unit

    def _scale_parameters(self, factor: Tensor) -> None:
        self.matrix_grad.mul_(factor)
        self.bias_grad.mul_(factor)

    def finish(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.unit is not None:
            self._scale_parameters(self.unit)
        return self.hidden_grad, self.matrix_grad, self.bias_grad


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right``, where the factors may be of a half type and `total` is not."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda and (
        left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device) >= (8, 0)
    ):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == torch.bfloat16:
        total.add_(left @ right)  # its range is that of float32
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
