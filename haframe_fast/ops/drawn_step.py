"""The layer's exact loss and its drawn gradient, without autograd. docs/internals/drawn.md derives them.

A is the layer's weight and h a row of `hidden`, each with one more column for the bias. The features are
``x = A h``, and with the folded weight ``M = W A`` the logits are ``z = M h``.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.tensors import packed, sum_type
from ..backends import drawn
from ..interface.backend import Call
from ..interface.drawn import Affine, Draws, Links
from ..tables.dense import TINY_NORM
from ..tables.tree import TreeTables
from .ancestors import check_labels, label_weights
from .drawn_trial import sound_backend
from .tree_maps import prepare_maps

CLASSES_A_SUM = 1024  # the mean class vector is summed in two stages, for its rounding and for the threads


class Slopes(NamedTuple):
    """The derivatives of each row's loss in four of its sums. They are stacked as [4, rows]."""

    xx: Tensor  # |x|^2
    zz: Tensor  # |z|^2
    zs: Tensor  # z . S[label]
    zw: Tensor  # z . weight, which smoothing brings in


class Saved(NamedTuple):
    """All that the gradient in the parameters needs, beside them and the call."""

    folded_matrix: Tensor
    folded_bias: Tensor
    rows: Tensor  # h, [rows, width + 1]; zeros where a row is ignored
    classes: Tensor  # [rows, links]: the positions of the label, and of the classes that were drawn
    logit_grads: Tensor  # the sparse gradient in their logits
    slopes: Tensor


class Forward(NamedTuple):
    losses: Tensor
    row_weights: Tensor  # of the labels; "mean" divides by their sum
    hidden_grad: Tensor  # each row's, of its own loss


class DrawnStep:
    """One call of the layer, whose matrix products run in `dtype`."""

    def __init__(self, matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, call: Call) -> None:
        assert isinstance(call.tables, TreeTables)
        self.call, self.dtype, self.real = call, dtype, sum_type(dtype)
        self.backend = drawn.load(sound_backend(call.options, matrix.device, dtype, matrix.shape[1]))
        self.maps = call.tables.layout(prepare_maps, matrix.device, self.real)
        self.num_classes = len(matrix)
        bias = matrix.new_zeros(len(matrix)) if bias is None else bias
        self.parameters = Affine(packed(matrix), packed(bias.to(self.real)))
        self.kept, self.floor = call.options.target_shares(self.num_classes)

    def forward(self, hidden: Tensor, keys: Tensor) -> tuple[Forward, Saved]:
        backend, call = self.backend, self.call
        check_labels(call)
        is_counted = call.target != call.options.ignore_index
        labels, counted = call.target * is_counted, is_counted.to(self.real)
        spans, is_class = self.maps.spans[labels], labels < self.num_classes
        positions = spans[:, 0].contiguous()  # for an ancestor label, a class that gets factors of 0
        weight = label_weights(call)
        row_weights = counted if weight is None else counted * weight[labels]
        alpha, beta = call.term_weights.to(self.real)
        hidden = packed(torch.where(is_counted[:, None], hidden, 0).to(self.dtype))
        h = F.pad(hidden.to(self.real), (0, 1), value=1.0)

        folded = self.parameters.new_empty(self.num_classes, self.dtype)
        self.maps.fold.apply(backend, self.parameters, folded)
        rivals = backend.draw(hidden, folded, spans, False, packed(keys))
        label_vector = self._gathered(Links(positions[:, None], torch.ones_like(h[:, :1])), folded)
        named = Draws(torch.where(is_class, _dot(label_vector, h), -torch.inf)[None], positions[None])
        if call.options.partial_labels:
            below = self._draw_below(hidden, folded, spans, is_class, keys)
            named = Draws(*map(torch.cat, zip(named, below)))
        total_weight = self.num_classes if call.weight is None else call.weight.sum()
        own, spread = beta * self.kept * row_weights, beta * self.floor * total_weight * counted
        losses, links = _cross_entropy(named, rivals, own, spread)

        stacked = h.new_zeros(len(Slopes._fields), len(h))
        slopes = Slopes(*stacked)
        h_grad = self._gathered(links, folded)
        if self.floor:
            slopes.zw.copy_(-beta * self.floor * counted)
            weighted_sum = self._weighted_sum(folded)
            losses += slopes.zw * (h @ weighted_sum)
            h_grad.addr_(slopes.zw, weighted_sum)
        if not alpha.is_cpu or alpha != 0:  # a GPU is not asked
            factors = alpha * row_weights * is_class
            cosine, grad = self._cosine(h, positions, folded, label_vector, factors, slopes)
            losses += cosine
            h_grad += grad
        return Forward(losses, row_weights, h_grad[:, :-1].contiguous()), Saved(*folded, h, *links, stacked)

    def backward(self, saved: Saved, upstream: Tensor) -> Affine:
        """The gradient in the parameters of the rows' losses times `upstream`."""
        backend, similarity, h = self.backend, self.maps.similarity, saved.rows
        rows, slopes = Affine.split(h), Slopes(*(saved.slopes * upstream))
        logit_grads, positions = saved.logit_grads * upstream[:, None], saved.classes[:, 0]
        has_cosine = not h.is_cpu or bool(slopes.zz.any())

        # First the gradient in M.
        if has_cosine:
            to_parents = Links(similarity.leaves.up.indices[positions], slopes.zs[:, None])
            grad = rows.new_empty(self.num_classes)
            backend.gather(grad, similarity.leaves.down, similarity.node_values(backend, to_parents, rows))
            logit_grads[:, 0] += slopes.zs * similarity.leaves.own[positions]
            folded = Affine(saved.folded_matrix, saved.folded_bias)
            backend.add_product(grad, folded, (2 * slopes.zz * h.T) @ h, self.dtype)
        else:
            grad = rows.new_zeros(self.num_classes)
        backend.scatter(grad, Links(saved.classes, logit_grads), rows)
        if self.floor:
            from_one_row = Links(torch.zeros_like(self.maps.labels)[:, None], self._weights()[:, None])
            one_row = Affine.split(slopes.zw[None] @ h)
            backend.gather(grad, from_one_row, one_row, grad, torch.ones_like(grad.bias))

        self.maps.unfold.apply(backend, grad, grad)
        if has_cosine:
            backend.add_product(grad, self.parameters, (2 * slopes.xx * h.T) @ h, self.dtype)
        return grad

    def _cosine(
        self,
        h: Tensor,
        positions: Tensor,
        folded: Affine,
        label_vector: Tensor,
        factor: Tensor,
        slopes: Slopes,
    ) -> tuple[Tensor, Tensor]:
        """``factor * |z / |x| - S[label]|^2`` and its gradient in h, both exact. It fills in `slopes`."""
        backend, similarity = self.backend, self.maps.similarity
        from_parents = Links(*(each[positions] for each in similarity.leaves.down))
        similar = self._gathered(from_parents, similarity.node_values(backend, similarity.leaves.up, folded))
        similar += similarity.leaves.own[positions, None] * label_vector  # (S M)[label]
        x_back = h @ backend.gram(self.parameters, self.dtype)  # A.T x
        z_back = h @ backend.gram(folded, self.dtype)  # M.T z

        xx = _dot(x_back, h)
        inv_norm = torch.where(xx < TINY_NORM**2, 0, xx.rsqrt())
        squares, products = inv_norm**2 * _dot(z_back, h), inv_norm * _dot(similar, h)
        slopes.xx.copy_(factor * inv_norm**2 * (products - squares))
        slopes.zz.copy_(factor * inv_norm**2)
        slopes.zs.copy_(-2 * factor * inv_norm)
        grad = (
            2 * slopes.xx[:, None] * x_back + 2 * slopes.zz[:, None] * z_back + slopes.zs[:, None] * similar
        )
        return factor * (squares - 2 * products + self.maps.similarity_norms[positions]).clamp_min(0), grad

    def _draw_below(
        self, hidden: Tensor, folded: Affine, spans: Tensor, is_class: Tensor, keys: Tensor
    ) -> Draws:
        """Draws from the classes below each ancestor label, and none for the other rows."""
        draws = Draws(folded.bias.new_full(keys.shape, -torch.inf), spans.new_zeros(keys.shape))
        spans = torch.where(is_class[:, None], self.num_classes, spans)
        # A GPU cannot count those rows for the host. It sorts them, and its kernel skips what no span meets.
        rows = (~is_class).nonzero()[:, 0] if hidden.is_cpu else spans[:, 0].argsort()
        if len(rows):
            below = self.backend.draw(hidden[rows], folded, spans[rows], True, packed(keys[:, rows]))
            draws.log_sums[:, rows], draws.classes[:, rows] = below
        return draws

    def _gathered(self, links: Links, table: Affine) -> Tensor:
        out = table.new_empty(len(links.indices))
        self.backend.gather(out, links, table)
        return out.joined()

    def _weights(self) -> Tensor:
        """The class weights by position."""
        weight = self.call.weight
        return torch.ones_like(self.parameters.bias) if weight is None else weight[self.maps.labels]

    def _weighted_sum(self, folded: Affine) -> Tensor:
        """``M.T weight``"""
        runs = torch.arange(self.num_classes, device=folded.bias.device) // CLASSES_A_SUM
        sums = folded.new_zeros(1 + self.num_classes // CLASSES_A_SUM)
        self.backend.scatter(sums, Links(runs[:, None], self._weights()[:, None]), folded)
        return sums.joined().sum(0)


def _cross_entropy(named: Draws, rivals: Draws, own: Tensor, spread: Tensor) -> tuple[Tensor, Links]:
    """Each row's cross-entropy, but for its term in `Slopes.zw`, and the sparse gradient in the logits.

    The target gives `own` to what the label names, and `spread` to all classes together, by smoothing.
    """
    (log_named, named_shares), (log_rivals, rival_shares) = _shares(named), _shares(rivals)
    log_odds = log_rivals - log_named
    losses = (own + spread) * torch.logaddexp(log_odds, torch.zeros_like(log_odds)) + spread * log_named
    rival_mass = (own + spread) * log_odds.sigmoid()
    grads = torch.cat([(spread - rival_mass) * named_shares, rival_mass * rival_shares])
    return losses, Links(torch.cat([named.classes, rivals.classes]).T.contiguous(), grads.T.contiguous())


def _shares(draws: Draws) -> tuple[Tensor, Tensor]:
    """The log-sum-exp of all strata, and each one's share of it. Without any class, the shares are 0."""
    log_sum = draws.log_sums.logsumexp(0)
    return log_sum, torch.where(log_sum.isneginf(), 0, draws.log_sums.softmax(0))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)
