"""Compares a GPU back end with the reference in float64."""

import torch

import haframe_fast as hf
from tests.contract.cases import GPU
from tests.support import assert_within_contract, loss_and_grad


def batch(frame, rows, dtype=torch.float32, soft=False):
    """Random rows, and every other one near its class, as late in training."""
    labels = torch.randint(frame.num_classes, (rows,))
    labels[0] = frame.num_classes - 1
    features = torch.randn(rows, frame.dim)
    if isinstance(frame, hf.TreeFrame):
        picks = torch.nn.functional.one_hot(labels, frame.dim).double().to(GPU)
        vectors = frame.transpose(picks, backend="reference").cpu()
        features[1::2] = 6 * vectors[1::2] + 2 * features[1::2] / frame.dim**0.5
    target = labels
    if soft:
        target = torch.zeros(rows, frame.num_classes).scatter_(1, labels[:, None], 1.0)
        target = 0.8 * target + 0.2 * target.roll(1, 0)
        target[0] = (3 * torch.randn(frame.num_classes)).softmax(0)
    return features.to(GPU, dtype), target.to(GPU)


def compare_loss(frame, features, target, backend="triton", **options):
    def run(backend, x):
        x = x.detach().requires_grad_()
        details = hf.fixed_frame_loss(x, target, frame, backend=backend, details=True, **options)
        details.loss.sum().backward()
        return *details, x.grad

    for actual, expected in zip(run(backend, features), run("reference", features.double())):
        assert_within_contract(actual, expected, features.dtype)


def compare_products(frame, features, backend="triton"):
    upstream = torch.randn_like(features)
    actual = loss_and_grad(lambda x: frame(x, backend=backend), features, upstream)
    expected = loss_and_grad(lambda x: frame(x, backend="reference"), features.double(), upstream)
    for pair in zip(actual, expected):
        assert_within_contract(*pair, features.dtype)
