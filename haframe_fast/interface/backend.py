"""What a back end is: a module with the functions of `Backend`.

Arguments are checked above the back ends. Every tensor that reaches one is contiguous, on one
device, and has at least one row; it need not be aligned beyond its element size. No back end
writes to its inputs, `out` aside. `sum_dtype` is float64 where the features are float64, and else float32:

    features      [rows, D] of any float type that the back end accepts
    target        int64 [rows] labels (not yet checked for range), or sum_dtype [rows, K] probabilities
    weight        sum_dtype [K] or None
    term_weights  float64 [2]: alpha and beta. A tensor, so that changing them recompiles nothing
    out           None, or a buffer for the gradient: like the features, and apart from them in memory.
                  For the CPU's tree kernel it may also be the features themselves

A back end that sets ``STRIDED_ROWS = True`` takes padded rows in `tree_loss`: `features` and `out` then have
one ``stride(0)`` above D. It must not write between the rows.

The loss of a row, with w the class weights, q the target (one-hot for a label) and e the smoothing:

    tau = w * ((1 - e) * q + e / K)        cross_entropy = -sum(tau * log_softmax(z))
    cosine = sum over k of w[k] * q[k] * |cos - S[k]|^2,   cos = z / |x|, or 0 where |x| < TINY_NORM
    loss = beta * cross_entropy + alpha * cosine

"mean" divides by the sum of w[label] over the rows not ignored, or by the rows for probabilities.
Where that is 0, the loss is NaN and the gradient 0. An ignored row has loss and gradient 0 whatever
its features hold, and still gets its logits.

With `partial_labels`, label K + j is an *ancestor label*: it says only that the class lies at one of
the positions ``tables.ancestor_spans[j]``. `weight` then has one more entry for each such label, so
``w[label]`` serves all rows and the mean's divisor. With P the probability of that span:

    cross_entropy = -(1 - e) * w[label] * log(P) - e / K * sum(w[:K] * log_softmax(z)),   cosine = 0
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._core.checks import as_integer, as_real
from ..tables.dense import DenseTables
from ..tables.shard import ShardTables
from ..tables.tree import TreeTables

IGNORED, CLASS, ANCESTOR = range(3)  # the kinds of label that a shard sees
BACKENDS = ("reference", "cpu", "triton", "cuda")
REDUCTIONS = ("mean", "sum", "none")


class LossOptions(NamedTuple):
    """The one record of options, from the public signatures to the kernels. It holds no tensor.

    The operators' schemas are made from its fields. On the way to a back end, `need_grad` and
    `need_logits` are set, "auto" is resolved, and `partial_labels` is cleared for probabilities.
    """

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    need_grad: bool = False
    need_logits: bool = False
    partial_labels: bool = False
    backend: str = "auto"
    class_dim: int | None = None
    draws: int | None = None
    margin: float = 0.0  # served above the back ends
    may_fall_back: bool = False  # the back end was "auto", so one that fails its self-check is passed over

    def checked(self) -> LossOptions:
        """These options, as a user gave them, in plain Python values."""
        options = self
        if type(self.ignore_index) is not int:
            options = options._replace(ignore_index=as_integer("ignore_index", self.ignore_index))
        if type(self.label_smoothing) is not float:
            options = options._replace(label_smoothing=as_real("label_smoothing", self.label_smoothing))
        if self.class_dim is not None:
            options = options._replace(class_dim=as_integer("class_dim", self.class_dim))
        if self.draws is not None:
            options = options._replace(draws=(draws := as_integer("draws", self.draws)))
            if draws < 1:
                raise ValueError(f"expected draws of at least 1, or None for the exact gradient, got {draws}")
        if type(self.margin) is not float:
            options = options._replace(margin=as_real("margin", self.margin))
        if not 0.0 <= options.margin < math.inf:
            raise ValueError(f"expected a finite margin of at least 0, got {options.margin}")
        if options.margin and self.draws is not None:
            raise ValueError("a margin needs the exact gradient: set margin=0 or draws=None")
        if self.reduction not in REDUCTIONS:
            raise ValueError(f"expected reduction to be one of {REDUCTIONS}, got {self.reduction!r}")
        if not 0.0 <= options.label_smoothing <= 1.0:
            raise ValueError(f"expected label_smoothing between 0 and 1, got {options.label_smoothing}")
        if not isinstance(self.partial_labels, bool):
            raise TypeError(f"expected partial_labels to be True or False, got {self.partial_labels!r:.60}")
        check_name(self.backend)
        return options

    def target_shares(self, num_classes: int) -> tuple[float, float]:
        """`kept` and `floor` of the smoothed target, ``tau = w * (kept * q + floor)``."""
        return 1 - self.label_smoothing, self.label_smoothing / num_classes


def check_name(backend: str) -> str:
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"expected backend to be 'auto' or one of {BACKENDS}, got {backend!r}")
    return backend


class Call(NamedTuple):
    """The checked arguments of a loss, but for the features. No part of it gets a gradient.

    A back end is also handed its own layout of `tables`.
    """

    tables: TreeTables | DenseTables
    target: Tensor
    weight: Tensor | None
    term_weights: Tensor
    options: LossOptions

    def tensors(self) -> tuple[Tensor | None, ...]:
        dense = () if isinstance(self.tables, TreeTables) else self.tables
        return self.target, self.weight, self.term_weights, *dense


class LossResult(NamedTuple):
    """The gradient of `loss` in row i is ``grad[i] * grad_scale[i]``, the mean's divisor included.

    None for `grad_scale` means 1, which lets backward hand on `grad` untouched. A float16 `grad`
    must come with one: each row is stored near the top of float16's range, so that it neither
    underflows nor overflows before the upstream factor reaches it.
    """

    loss: Tensor  # sum_dtype; a scalar, or [rows] for "none". Not a view.
    terms: Tensor  # sum_dtype [2] or [2, rows]: cross-entropy and cosine, reduced alike, not yet weighted
    grad: Tensor | None  # like the features
    grad_scale: Tensor | None  # sum_dtype [rows]
    logits: Tensor | None  # [rows, K] in class order, in the features' type


class Summary(NamedTuple):
    """What a shard's part tells the top of the tree. Back ends stack it as float64 [rows, parts, 12].

    All sums run over the part's leaves. `z` is the logits that the part's features would give with
    nothing above it, and ``s = S @ (w * q)`` with S summed over the part's own nodes and leaves.
    In a row with an ancestor label q is 0, so tau holds the smoothing alone.

    The top subtracts the squares from each other. So that nothing is lost near collapse, they must
    be the float64 sums of one set of slightly rounded z and s, not sums that were rounded apart.
    """

    upward: Tensor  # sum(rho * t) over the part's subtrees
    norm_squared: Tensor  # sum(x^2)
    log_others: Tensor  # log(sum(exp(z))) over the leaves that the label does not name; -inf for none
    log_named: Tensor  # the same over those it names: one leaf, an ancestor's span, or none for probabilities
    z: Tensor  # sum(z)
    zz: Tensor  # sum(z^2)
    s: Tensor  # sum(s)
    ss: Tensor  # sum(s^2)
    zs: Tensor  # sum(z * s)
    mass: Tensor  # sum(w * q)
    tau: Tensor  # sum(tau), for a label without its own (1 - e) * w[label], which the top knows
    tau_z: Tensor  # sum(tau * z), of that same tau


class Coefficients(NamedTuple):
    """What the top of the tree sends back to a part, stacked as float64 [rows, parts, 10].

    With z, s and tau as in `Summary`, and W the part's own frame, the gradients are

        g = (named if the label names the leaf else others) * exp(z - shift)
            + of_z * z + of_s * s + of_tau * tau + constant
        dx = W.T g + downward * d(upward)/dx + of_x * x

    where shift is `named_shift` or `others_shift` alike, which is at least the greatest such z. The
    term weights are in them. An ignored row gets zeros. `of_z`, `of_s`,
    `of_tau` and `of_x` are the same in all parts of a row.
    """

    others: Tensor
    others_shift: Tensor
    named: Tensor
    named_shift: Tensor
    of_z: Tensor
    of_s: Tensor
    of_tau: Tensor
    constant: Tensor
    downward: Tensor
    of_x: Tensor


class RowFacts(NamedTuple):
    """What the top of the tree knows of a row's target, stacked as float64 [rows, 3]."""

    counted: Tensor  # 0 for an ignored row, and else 1
    own: Tensor  # (1 - e) * w[label]; 0 for probabilities
    target_norms: Tensor  # sum(w * q * |S[k]|^2) for probabilities; unused for labels


class TopInput(NamedTuple):
    """All parts of some rows of a sharded tree, in float64 and contiguous."""

    summaries: Tensor  # [parts, rows, 12]
    offsets: Tensor  # [parts, rows], what the top adds to a part's z
    similarities: Tensor  # [parts, rows], what it adds to a part's s
    sizes: Tensor  # [parts], the leaves of each
    facts: Tensor  # [rows, 3]
    term_weights: Tensor  # [2]


class Backend(Protocol):
    def why_not(self, device: torch.device, dtype: torch.dtype, dense: bool) -> str | None:
        """Why this back end cannot serve such features and frame, with the remedy; None if it can."""

    def prepare_tree(self, tables: TreeTables, device: torch.device) -> Any:
        """The back end's layout of the tables. It is made once a device, before any graph capture."""

    def tree_product(self, layout: Any, rows: Tensor, transpose: bool) -> Tensor:
        """Logits in class order from features, or with `transpose`, ``rows @ W``; in the rows' type."""

    def tree_loss(
        self, layout: Any, features: Tensor, call: Call, out: Tensor | None = None
    ) -> LossResult: ...

    def prepare_shard(self, shard: ShardTables, device: torch.device) -> Any:
        """As `prepare_tree`, for a run of positions. `tree_product` takes this layout too."""

    def shard_pass(
        self, layout: Any, features: Tensor, call: Call, coefficients: Tensor | None = None
    ) -> Tensor:
        """The pass that reads, stopped at the shard's parts: a `Summary` for each row and part.

        With their `coefficients` it is the pass that writes, and gives dx, like the features. No state
        passes between the two calls.

        Everything lies by position within the shard, whose n leaves are counted from 0. `features`
        is [rows, n], of float32, bfloat16 or float64. `weight` is [n]. `target` is [rows, n]
        probabilities, or int64 [rows, 3] of (kind, begin, end), already checked: the label names the
        leaves ``begin:end``, which are none, one leaf, those of a node, or one or more whole parts.
        Its kind is `IGNORED`, `CLASS` or `ANCESTOR`. An ignored row's summaries may hold anything. Of
        the options only `label_smoothing` counts, whose K is ``shard.total_classes``.
        """

    def shard_top(self, top: TopInput, soft: bool) -> tuple[Tensor, Tensor]:
        """Between the passes: the rows' losses and [parts, rows, 10] `Coefficients`; zeros if ignored.

        `downward` holds the sum of g over the part, from which the caller works out the real one.
        `soft` says that the targets are probabilities. The CUDA C++ back end leaves this step to Triton.
        """

    def dense_loss(
        self, tables: DenseTables, features: Tensor, call: Call, out: Tensor | None = None
    ) -> LossResult: ...

    def scale_grad(self, grad: Tensor, grad_scale: Tensor | None, upstream: Tensor, reuse: bool) -> Tensor:
        """``grad * grad_scale * upstream`` by rows, rounded once. With `reuse`, `grad` may be overwritten.

        `upstream` is contiguous and of `sum_dtype`: a scalar, or [rows].
        """
