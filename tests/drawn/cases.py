"""The back ends that draw, and layers that draw however small they are."""

import contextlib
from unittest import mock

import pytest
import torch

import haframe_fast as hf
from haframe_fast.ops import drawn
from tests.contract.cases import GPU, Case
from tests.support import dense_loss

CPU = Case("cpu", "tree")
BACK_ENDS = [
    pytest.param(Case("reference", "tree"), id="reference"),
    pytest.param(CPU, id="cpu"),
    pytest.param(Case("triton", "tree", GPU), id="triton"),
]
on_every_back_end = pytest.mark.parametrize("case", BACK_ENDS, indirect=True)


@contextlib.contextmanager
def always_drawing():
    """Draws pay only at sizes that a test cannot afford."""
    with mock.patch.object(drawn, "draws_are_faster", lambda *sizes: True):
        yield


def make_layer(case, classes=37, width=5, **options):
    options = {"alpha": 0.3, "draws": 4, "backend": case.backend, "class_dim": -1} | options
    if "weight" in options:
        options["weight"] = options["weight"].to(case.device)
    return hf.FrameLinear(width, case.frame(classes), **options)


def step(layer, hidden, target, upstream=None, run=None):
    """The loss, and the gradients in `hidden` and in the parameters."""
    hidden = hidden.detach().requires_grad_()
    loss = (layer if run is None else run)(hidden, target)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, [hidden, *layer.parameters()], upstream)


def exact_step(case, layer, hidden, target, upstream=None):
    """The same from the definition, in float64."""
    leaves = [leaf.detach().cpu().double().requires_grad_() for leaf in (hidden, *layer.parameters())]
    names = ("alpha", "beta", "ignore_index", "reduction", "label_smoothing")
    weight = layer.criterion.weight
    loss = dense_loss(
        torch.nn.functional.linear(*leaves),
        target.cpu(),
        case.vectors(layer.out_features),
        weight=None if weight is None else weight.cpu(),
        **{name: getattr(layer, name) for name in names},
    )
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream)
