"""The back ends and frames on which the contract is checked."""

import functools
from dataclasses import dataclass

import pytest
import torch

import haframe_fast as hf
from haframe_fast import backends, synthetic
from tests.triton_kernels.quick_interpreter import speed_up

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # without a GPU, Triton runs in its interpreter
HALF_TYPES = [torch.bfloat16, torch.float16]


@functools.cache
def tree_frame(num_classes):
    return hf.build_frame(synthetic.ragged_taxonomy(num_classes, seed=num_classes), gamma=2.0)


@functools.cache
def dense_vectors(kind, num_classes):
    if kind == "tree":
        return tree_frame(num_classes)(torch.eye(num_classes, dtype=torch.float64), backend="reference").T
    generator = torch.Generator().manual_seed(num_classes)
    if kind == "narrow":  # D < K, and rows of many lengths
        lengths = 0.1 + torch.rand(num_classes, 1, generator=generator)
        return torch.randn(num_classes, max(2, num_classes // 3), generator=generator) * lengths / 2
    # "wide": D > K, and past the size of a single Triton launch
    basis = torch.linalg.qr(torch.randn(num_classes + 130, num_classes, generator=generator)).Q
    return tree_frame(num_classes).vectors() @ basis.T


@dataclass(frozen=True)
class Case:
    backend: str
    kind: str  # "tree", "narrow" or "wide"
    device: str = "cpu"

    @property
    def is_interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")

    def require(self, dtype=torch.float32):
        device = torch.empty(0, device=self.device).device
        if reason := backends.load(self.backend).why_not(device, dtype, self.kind != "tree"):
            pytest.skip(reason)
        if self.is_interpreted:
            speed_up()
        return self

    def frame(self, num_classes=37):
        if self.kind == "tree":
            return hf.build_frame(tree_frame(num_classes).taxonomy, gamma=2.0, device=self.device)
        return hf.DenseFrame.from_vectors(dense_vectors(self.kind, num_classes).to(self.device))

    def vectors(self, num_classes=37):
        """The frame as a float64 matrix on the CPU."""
        return dense_vectors(self.kind, num_classes).double()

    def criterion(self, num_classes=37, **options):
        options = {"alpha": 0.4} | options
        return hf.FixedFrameLoss(self.frame(num_classes), backend=self.backend, **options).to(self.device)

    def batch(self, rows=11, num_classes=37, dtype=torch.float32, soft=False):
        features = torch.randn(rows, self.vectors(num_classes).shape[1]).to(self.device, dtype)
        target = (
            (3 * torch.randn(rows, num_classes)).softmax(1) if soft else torch.randint(num_classes, (rows,))
        )
        return features, target.to(self.device)


def _cases():
    devices = [("reference", "cpu"), ("cpu", "cpu"), ("triton", GPU), ("cuda", "cuda"), ("reference", "cuda")]
    for backend, device in devices:
        for kind in ("tree",) if backend == "cuda" else ("tree", "narrow", "wide"):
            marks = [pytest.mark.gpu] if device == "cuda" else []
            suffix = "-gpu" if (backend, device) == ("reference", "cuda") else ""
            yield pytest.param(Case(backend, kind, device), id=f"{backend}-{kind}{suffix}", marks=marks)


CASES = list(_cases())
# For what happens above the back ends, one back end of each device and kind of frame is enough.
_AUTO_CASES = [case for case in CASES if case.id in ("cpu-tree", "cpu-narrow", "cuda-tree")]
_AUTO_CASES.append(pytest.param(Case("triton", "narrow", "cuda"), id="triton-narrow", marks=pytest.mark.gpu))
above_the_back_ends = pytest.mark.parametrize("case", _AUTO_CASES, indirect=True)
