"""The batches of `haframe-fast check`. Together they launch every kernel that ships."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .. import synthetic
from ..distributed.trial import sharded_in_one_process
from ..frame import Frame, TreeFrame, build_frame
from ..interface.backend import LossOptions
from ..loss import fixed_frame_loss

CPU = torch.device("cpu")
FLOAT32_LIMIT = 1e-5
TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Trial(NamedTuple):
    kind: str  # "tree", "dense" or "sharded"
    classes: int
    rows: int
    dtype: torch.dtype
    target: str = "labels"  # or "ancestors", or "probabilities" with class weights and smoothing

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.kind}, {self.rows:,} x {self.classes:,}, {dtype}, {self.target}"


def trials_for(device: torch.device) -> list[Trial]:
    """A CUDA block holds 1, 2 or 4 rows, as the rows for each multiprocessor grow. With 101 it loops."""
    units = multiprocessors(device)
    trials = [
        Trial("tree", classes, rows, dtype, target)
        for dtype in TYPES
        for classes, rows, target in (
            (100, 3 * units, "labels"),
            (1010, 3, "ancestors"),
            (1010, 3, "probabilities"),
            (37, max(101 * units, 1100), "labels"),
        )
    ]
    return [
        *trials,
        Trial("tree", 70_001, 3, torch.float32),  # streamed by CUDA, and in sections by Triton
        Trial("sharded", 1010, 5, torch.float32, "ancestors"),
        Trial("sharded", 1010, 5, torch.bfloat16, "probabilities"),
        Trial("dense", 100, 19, torch.float16),
        Trial("dense", 200, 19, torch.float32, "probabilities"),
        *[Trial("dense", 1010, 2200, torch.bfloat16)] * (device.type == "cuda"),  # on the tensor cores
    ]


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def verdict(trial: Trial, name: str, device: torch.device) -> tuple[bool, str]:
    """Whether the back end `name` agrees with the reference in float64, and a line that says how well."""
    expected = _outputs(trial, "reference", CPU, torch.float64)
    try:
        actual = _outputs(trial, name, device, trial.dtype)
    except Exception as error:  # a compiler's or a driver's: report it, and go on to the other back ends
        return False, f"ERROR {type(error).__name__}: {' '.join(str(error).split())}"
    worst = (0.0, 1.0, "")
    for part, exact in expected.items():
        found = actual[part]
        limit = FLOAT32_LIMIT if found.element_size() > 2 else 2 * _error(exact.to(found.dtype), exact)
        if not (gap := _error(found, exact)) <= limit:
            return False, f"MISMATCH in the {part}: relative error {gap:.1e}, limit {limit:.1e}"
        worst = max(worst, (gap, limit, part), key=lambda entry: entry[0] / entry[1])
    return True, "ok (relative error {:.1e} of {:.1e} allowed, in the {})".format(*worst)


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


@functools.cache
def _frame(dense: bool, classes: int) -> Frame:
    method = "eigen" if dense else "tree"
    return build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0, method=method, device=CPU)


def _outputs(trial: Trial, name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Everything that a back end computes, from the same rounded input whatever `dtype` is."""
    frame = _frame(trial.kind == "dense", trial.classes).to(device)
    noise = torch.randn(3, trial.rows, trial.classes, generator=torch.Generator().manual_seed(0))
    features, upstream, scores = noise.to(trial.dtype)
    target, weight, smoothing = scores.argmax(1), None, 0.0
    target[1] = -100
    if partial := trial.target == "ancestors":
        target[2] = trial.classes + 1
    elif trial.target == "probabilities":
        target, smoothing = (3 * scores.float()).softmax(1), 0.1
        weight = torch.linspace(0.5, 1.5, trial.classes).to(device)
    x, target = features.to(device, dtype), target.to(device)

    if trial.kind == "sharded":
        assert isinstance(frame, TreeFrame)
        options = LossOptions(-100, "none", smoothing, True, False)
        loss, gradient = sharded_in_one_process(name, frame.tables, 3, x, target, weight, options)
        return {"loss": loss.cpu(), "gradient": gradient.cpu()}
    details = fixed_frame_loss(
        x.requires_grad_(),
        target,
        frame,
        weight=weight,
        label_smoothing=smoothing,
        partial_labels=partial,
        backend=name,
        details=True,
    )
    outputs = {"loss": details.loss, "logits": details.logits}
    # A factor such as a gradient scaler's, or float16 would underflow.
    (outputs["gradient"],) = torch.autograd.grad(1024 * details.loss, x)
    if isinstance(frame, TreeFrame):
        outputs["frame's logits"] = logits = frame(x, backend=name)
        (outputs["frame's backward"],) = torch.autograd.grad(logits, x, upstream.to(x))
    return {part: value.detach().cpu() for part, value in outputs.items()}
