"""What the tests of adoption share."""

import torch

import haframe_fast as hf
from tests.support import dense_loss

TAXONOMY = hf.Taxonomy.from_paths(["pet > cat", "pet > dog", "tree > fir", "tree > oak", "rock"])
CLASSES = ["cat", "dog", "fir", "oak", "rock"]


def whole_loss(layer, logits, target, **options):
    """The definition, from the features that give these logits."""
    vectors = layer.frame.vectors().double()
    features = torch.linalg.solve(vectors, logits.double().reshape(-1, len(vectors)).T).T
    target = target if target.is_floating_point() else target.flatten()
    return dense_loss(features, target, vectors, **{"alpha": layer.alpha, **options})


def train(model, loss_of, steps=4):
    """Take a few steps, which must lower the loss, and leave the model in eval mode."""
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    losses = []
    for _ in range(steps):
        torch.manual_seed(0)  # the same dropout
        optimizer.zero_grad()
        losses.append(loss_of())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    model.eval()


def gradient(model, loss):
    parameters = [each for each in model.parameters() if each.requires_grad]
    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance / 10)
