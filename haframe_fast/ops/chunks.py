"""The loop over chunks of rows: a product for the features, their loss, and two products back."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._core import private
from .._core.tensors import no_autocast, packed, sum_type
from ..backends import load
from ..interface.backend import Call
from ..interface.common import divisor_of, grad_factor
from ..tables.tree import TreeTables
from .ancestors import label_weights
from .loss import launch, takes_padded_rows, with_sound_backend

# Each chunk reads the weight twice and rewrites its gradient, so chunks of few rows wait for memory.
CHUNK_BYTES = 2**26
LEAST_BYTES_A_FEATURE = 384
# A GPU needs about a thousand rows to hide that. The features of a chunk get a share of its memory.
GPU_ROWS = 4096
GPU_MEMORY_SHARE = 1 / 32
# cuBLAS has its fast kernels only for rows of a multiple of 16 bytes.
ROW_ALIGNMENT = {"cuda": 16}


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

    def run_chunk(self, features: Tensor, rows: slice, need_grad: bool) -> Tensor | None:
        """Note these rows' losses, and give their gradient in `features`; in float32 for float16."""

    def totals(self) -> tuple[Tensor, Tensor]:
        """Over the rows of all ranks: the sum of the losses, or for "none" each one, and their divisor."""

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


def row_padding(matrix: Tensor, dtype: torch.dtype) -> int:
    """How many values to add to each row of features."""
    return -matrix.shape[0] % max(1, ROW_ALIGNMENT.get(matrix.device.type, 0) // dtype.itemsize)


def zero_gradients(linear: Linear, wanted: Wanted, dtype: torch.dtype) -> list[Tensor]:
    return [
        linear.hidden.new_zeros(leaf.shape if leaf is not None and is_wanted else 0, dtype=dtype)
        for leaf, is_wanted in zip(linear, wanted)
    ]


def run_chunks(linear: Linear, job: Job, wanted: Wanted, row_factors: Tensor | None) -> Totals:
    """The loss and its gradients, without autograd. `row_factors` weigh the rows in the gradients."""
    team, need_grad, products = job.team, any(wanted), _Products(linear, job, wanted)
    whole = call = job.call._replace(weight=label_weights(job.call))
    if team is None:
        call = call._replace(options=call.options._replace(reduction="none", need_grad=need_grad))
        call = with_sound_backend(products.hidden, call, products.padding)
    padded = products.padding > 0 and takes_padded_rows(call)
    losses = products.hidden.new_empty(len(linear.hidden), dtype=sum_type(job.dtype))
    with no_autocast(losses.device):
        for rows in products.chunks:
            features = products.features(rows)
            factors = None if row_factors is None else row_factors[rows]
            if team is not None:
                grad, backend = team.run_chunk(features, rows, need_grad), None
            else:
                out = products.room_for_gradient(features, call) if need_grad else None
                result = launch(features, call._replace(target=call.target[rows]), out, padded)
                losses[rows], grad, backend = result.loss, result.grad, call.options.backend
                if result.grad_scale is not None:
                    factors = result.grad_scale if factors is None else factors * result.grad_scale
            if grad is not None:
                products.add_gradient(rows, grad, factors, backend)
            del grad  # before the next is made
    if team is not None:
        total, divisor = team.totals()
    else:
        total = losses if whole.options.reduction == "none" else losses.sum()
        divisor = divisor_of(whole, losses.dtype)
    loss = torch.where(divisor == 0, torch.nan, total / divisor).to(losses.dtype)
    return Totals(loss, grad_factor(divisor), *products.gradients())


class _Products:
    """The matrix products of a `Linear`, a chunk at a time. Its gradients add up in float32 or wider.

    Where rows are padded, the matrix gets as many rows of zeros, and the buffers hold zeros there.

    float16 cannot hold a chunk's gradient as it is. So that and the sums are kept times `scale`, which
    brings the greatest value so far to 2^14.
    """

    def __init__(self, linear: Linear, job: Job, wanted: Wanted) -> None:
        self.dim, self.wanted = len(linear.matrix), wanted
        self.padding = row_padding(linear.matrix, job.dtype)
        self.hidden, matrix = linear.hidden.to(job.dtype), self._padded(linear.matrix, job.dtype)
        self.bias = None if linear.bias is None else self._padded(linear.bias, job.dtype)
        self.hidden_grad, self.matrix_grad, self.bias_grad = zero_gradients(
            Linear(self.hidden, matrix, self.bias), wanted, sum_type(job.dtype)
        )
        self.transposed = matrix.T
        self.chunks = even_chunks(len(self.hidden), job.chunk_size)
        self.features_buffer = matrix.new_empty(self.chunks[0].stop if self.chunks else 0, len(matrix))
        # Only a GPU multiplies float16 into float32. Elsewhere the products back run in float32.
        self.widens = job.dtype == torch.float16 and not matrix.is_cuda and any(wanted)
        self.inputs, self.matrix = self.hidden, matrix
        if self.widens:
            self.inputs, self.matrix = self.hidden.float(), matrix.float()
        self.scale = matrix.new_full((), 2.0**80, dtype=torch.float32) if job.dtype == torch.float16 else None

    def _padded(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.padding:
            return values.to(dtype)
        padded = values.new_empty(self.dim + self.padding, *values.shape[1:], dtype=dtype)
        padded[: self.dim], padded[self.dim :] = values, 0
        return padded

    @cached_property
    def grad_buffer(self) -> Tensor:
        buffer = torch.empty_like(self.features_buffer)
        buffer[:, self.dim :] = 0
        return buffer

    def room_for_gradient(self, features: Tensor, call: Call) -> Tensor | None:
        """Where the kernel is to write; None where it cannot write padded rows."""
        if self.padding:
            return self.grad_buffer[: len(features), : self.dim] if takes_padded_rows(call) else None
        if call.options.backend == "cpu" and isinstance(call.tables, TreeTables):
            return features
        return self.grad_buffer[: len(features)]

    def features(self, rows: slice) -> Tensor:
        features = self.features_buffer[: rows.stop - rows.start]
        if self.bias is None:
            torch.mm(self.hidden[rows], self.transposed, out=features)
        else:
            torch.addmm(self.bias, self.hidden[rows], self.transposed, out=features)
        return features[:, : self.dim] if self.padding else features

    def add_gradient(self, rows: slice, grad: Tensor, factors: Tensor | None, backend: str | None) -> None:
        """Take in the gradient in these rows' features. `backend` may apply the rows' `factors`, in place."""
        if not self.dim:
            return
        if self.scale is not None:
            self.scale = scale = self._lower_scale(self.scale, grad, factors)
            factors = scale if factors is None else factors * scale
        if self.padding or backend is None:
            grad = self._into_buffer(grad, factors)
        elif factors is not None:
            grad = load(backend).scale_grad(grad, None, packed(factors), True)
        if self.widens:
            grad = grad.float()

        if self.wanted.hidden:
            hidden_grad = self.hidden_grad[rows]
            _add_product(hidden_grad, grad, self.matrix)
            if self.scale is not None:
                hidden_grad.div_(self.scale)
        if self.wanted.matrix:
            _add_product(self.matrix_grad, grad.T, self.inputs[rows])
        if self.wanted.bias:
            self.bias_grad.add_(grad.sum(0, dtype=self.bias_grad.dtype))

    def _into_buffer(self, grad: Tensor, factors: Tensor | None) -> Tensor:
        """``grad * factors``, with the padding and in the products' type."""
        if factors is None and not self.padding:
            return grad
        whole = self.grad_buffer[: len(grad)]
        room = whole[:, : self.dim] if self.padding else whole
        if factors is not None:
            torch.mul(grad, factors[:, None] if factors.dim() else factors, out=room)
        elif grad.data_ptr() != room.data_ptr():
            room.copy_(grad)
        return whole

    def _lower_scale(self, previous: Tensor, grad: Tensor, factors: Tensor | None) -> Tensor:
        """A scale that suits this chunk too, to which the sums so far are converted."""
        peaks = torch.linalg.vector_norm(grad, torch.inf, dim=1)
        peaks = peaks if factors is None else peaks * factors.abs()
        scale = torch.div(2.0**14, peaks.nan_to_num_(0.0, 0.0).amax())
        if grad.dtype == torch.float16:  # a power of two does not round it again
            scale = scale.log2().floor().exp2()
        scale = torch.minimum(scale, previous)
        self._scale_sums(scale / previous)
        return scale

    def _scale_sums(self, factor: Tensor) -> None:
        self.matrix_grad.mul_(factor)
        self.bias_grad.mul_(factor)

    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.scale is not None:
            self._scale_sums(1 / self.scale)
        return self.hidden_grad, self.matrix_grad[: self.dim], self.bias_grad[: self.dim]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right``, where the factors may be of a half type and `total` is not."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda and (
        left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device) >= (8, 0)
    ):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)  # bfloat16, whose range is that of float32
