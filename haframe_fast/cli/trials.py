"""The batches of `haframe-fast check`. They are compared with the reference in float64."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .. import synthetic
from .._core.tensors import sum_type
from ..distributed.trial import sharded_in_one_process
from ..frame import Frame, TreeFrame, build_frame
from ..interface.backend import Call, LossOptions
from ..loss.functional import evaluate, tables_of, term_weights_tensor
from ..ops import drawn_trial

CPU = torch.device("cpu")
FLOAT32_LIMIT = 1e-5
DRAWN_WIDTH = 64
TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Trial(NamedTuple):
    kind: str  # "tree", "dense", "sharded" or "drawn"
    classes: int
    rows: int
    dtype: torch.dtype
    target: str = "labels"  # or "ancestors", or "probabilities" with class weights and smoothing
    logits: bool = True  # whether to compare those too, and a tree frame's own backward

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.kind}, {self.rows:,} x {self.classes:,}, {dtype}, {self.target}"


def trials_for(name: str, device: torch.device) -> list[Trial]:
    """Each prebuilt kernel in each type. A CUDA block holds 1, 2 or 4 rows as a batch grows, then loops."""
    if name == "triton":
        return _triton_trials(device)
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
    trials += [
        Trial("tree", 70_001, 3, torch.float32),  # in several tiles
        Trial("sharded", 1010, 5, torch.float32, "ancestors"),
        Trial("sharded", 1010, 5, torch.bfloat16, "probabilities"),
    ]
    if name != "cuda":  # which leaves these to Triton
        trials += [
            Trial("dense", 100, 19, torch.float16),
            Trial("dense", 200, 19, torch.float32, "probabilities"),
            Trial("drawn", drawn_trial.CLASSES, drawn_trial.ROWS, torch.float32),
        ]
    return trials


def _triton_trials(device: torch.device) -> list[Trial]:
    """Few variants, since each takes seconds to compile. Any other is checked on its first use."""
    units = multiprocessors(device)
    dense_rows = 2200 if device.type == "cuda" else 19  # on a GPU, enough for the tensor cores
    return [
        Trial("tree", 1032, 4 * units + 5, torch.bfloat16),  # so that a program takes a second pack
        Trial("tree", 1032, 3, torch.bfloat16, "ancestors"),
        Trial("tree", 40_000, 3, torch.bfloat16),  # in several tiles
        Trial("tree", 100, 3 * units, torch.float32, "probabilities", logits=False),
        Trial("sharded", 1011, 5, torch.float32, "ancestors"),
        Trial("dense", 100, 19, torch.float16),
        Trial("dense", 1010, dense_rows, torch.bfloat16, "probabilities"),
        Trial("drawn", drawn_trial.CLASSES, drawn_trial.ROWS, torch.bfloat16),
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
    if trial.kind == "drawn":
        outputs = drawn_trial.try_draws(name, device, dtype, DRAWN_WIDTH)
        return {part: value.cpu() for part, value in outputs.items()}

    noise = torch.randn(3, trial.rows, trial.classes, generator=torch.Generator().manual_seed(0))
    features, upstream, scores = noise.to(trial.dtype)
    x = features.to(device, dtype)
    frame = _frame(trial.kind == "dense", trial.classes).to(device)
    call = _call(trial, frame, x, scores, name)
    if trial.kind == "sharded":
        loss, gradient = sharded_in_one_process(x, call, 3)
        return {"loss": loss.cpu(), "gradient": gradient.cpu()}

    result = evaluate(x.requires_grad_(), call, x.device, trial.logits)
    outputs = (
        {"loss": result} if isinstance(result, Tensor) else {"loss": result.loss, "logits": result.logits}
    )
    # A factor such as a gradient scaler's, or float16 would underflow.
    (outputs["gradient"],) = torch.autograd.grad(1024 * outputs["loss"], x)
    if trial.logits and isinstance(frame, TreeFrame):
        outputs["frame's logits"] = logits = frame(x, backend=name)
        (outputs["frame's backward"],) = torch.autograd.grad(logits, x, upstream.to(x))
    return {part: value.detach().cpu() for part, value in outputs.items()}


def _call(trial: Trial, frame: Frame, features: Tensor, scores: Tensor, name: str) -> Call:
    """The trial's kind of target, made from random `scores`."""
    (tables, device), dtype = tables_of(frame, features), sum_type(features.dtype)
    if trial.target == "probabilities":
        target, smoothing = (3 * scores.float()).softmax(1).to(dtype), 0.1
        weight = torch.linspace(0.5, 1.5, trial.classes, device=device).to(dtype)
    else:
        target, smoothing, weight = scores.argmax(1), 0.0, None
        target[1] = -100
    if ancestors := trial.target == "ancestors":
        target[2] = trial.classes + 1
    options = LossOptions(-100, "mean", smoothing, need_grad=True, partial_labels=ancestors, backend=name)
    return Call(tables, target.to(device), weight, term_weights_tensor(0.4, None, device), options)
