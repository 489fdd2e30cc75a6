"""Batches for the GPU back ends."""

from functools import partial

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


def compare_plain_loss(backend, frame, features, target):
    """Without the logits and with no option, which takes another binary than `compare_with_reference`."""
    actual, expected = (
        loss_and_grad(
            partial(hf.fixed_frame_loss, target=target, frame=frame, reduction="sum", backend=name), x
        )
        for name, x in ((backend, features), ("reference", features.double()))
    )
    for pair in zip(actual, expected):
        assert_within_contract(*pair, features.dtype)
