"""`haframe-fast check`: what is installed, and whether each back end agrees with the reference here."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends, synthetic
from .._core.version import __version__
from ..errors import SlowPathWarning
from ..frame import Frame, TreeFrame, build_frame
from ..loss import fixed_frame_loss

CPU = torch.device("cpu")
FUSED = ("cpu", "cuda", "triton")
FLOAT32_LIMIT = 1e-5


class Trial(NamedTuple):
    method: str
    classes: int
    rows: int
    dtype: torch.dtype
    soft: bool = False  # a probability target, class weights and label smoothing

    def __str__(self) -> str:
        kind = "tree" if self.method == "tree" else "dense"
        target = "probabilities" if self.soft else "labels"
        return f"{kind}, K = {self.classes:,}, {str(self.dtype).removeprefix('torch.')}, {target}"


# Short, medium and streamed rows take different kernels, as do small and large dense frames.
TRIALS = (
    Trial("tree", 100, 37, torch.float32),
    Trial("tree", 1010, 19, torch.bfloat16),
    Trial("tree", 1010, 19, torch.float16, soft=True),
    Trial("tree", 70_001, 3, torch.float32),
    Trial("eigen", 100, 19, torch.float16),
    Trial("eigen", 200, 19, torch.float32, soft=True),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        choices=FUSED,
        metavar="BACKEND",
        help=f"also fail where this back end cannot run: {', '.join(FUSED)} (repeatable)",
    )


def run(args: argparse.Namespace) -> int:
    gpus = [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())
    ]
    for line in _versions(gpus):
        print(line)

    print("\nback ends\n  reference: available")
    usable = []
    for name in FUSED:
        for device in gpus if gpus and name != "cpu" else [CPU]:
            reason = backends.load(name).why_not(device, torch.float32, False)
            print(f"  {name}: " + (f"not available: {reason}" if reason else f"available on {device}"))
            usable += [] if reason else [(name, device)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)  # the reasons stand above
        for device in (CPU, *gpus):
            tree, dense = (backends.choose("auto", device, torch.float32, dense) for dense in (False, True))
            print(f"  auto on {device}: {tree} for tree frames, {dense} for dense frames")

    failures = [f"{name} is required" for name in args.require if name not in dict(usable)]
    for name, device in usable or [("reference", CPU)]:
        print(f"\n{name} on {device}, against the reference in float64")
        for trial in TRIALS:
            if backends.load(name).why_not(device, trial.dtype, trial.method != "tree") is None:
                passed, verdict = _verdict(trial, name, device)
                print(f"  {trial!s:<42} {verdict}", flush=True)
                failures += [] if passed else [f"{name} on {device}"]
    print(f"\nFAILED: {'; '.join(dict.fromkeys(failures))}" if failures else "\nall checks passed")
    return 1 if failures else 0


def _versions(gpus: list[torch.device]) -> Iterator[str]:
    yield f"haframe-fast {__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"torch {torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA")
    for package in ("triton", "numpy", "scipy"):
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{package} is not installed"
    yield f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for device in gpus:
        gpu = torch.cuda.get_device_properties(device)
        yield f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _verdict(trial: Trial, name: str, device: torch.device) -> tuple[bool, str]:
    expected = _outputs(trial, "reference", CPU, torch.float64)
    try:
        actual = _outputs(trial, name, device, trial.dtype)
    except Exception as error:  # a compiler's or a driver's: report it, and go on to the other back ends
        return False, f"ERROR {type(error).__name__}: {' '.join(str(error).split())}"
    worst = (0.0, 1.0, "")
    for part, exact in expected.items():
        found = actual[part]
        limit = FLOAT32_LIMIT if found.dtype == torch.float32 else 2 * _error(exact.to(found.dtype), exact)
        if not (gap := _error(found, exact)) <= limit:
            return False, f"MISMATCH in the {part}: relative error {gap:.1e}, limit {limit:.1e}"
        worst = max(worst, (gap, limit, part), key=lambda entry: entry[0] / entry[1])
    return True, "ok (relative error {:.1e} of {:.1e} allowed, in the {})".format(*worst)


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


@functools.cache
def _frame(method: str, classes: int) -> Frame:
    return build_frame(synthetic.ranked_taxonomy(classes), gamma=3.0, method=method, device=CPU)


def _outputs(trial: Trial, name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Everything that a back end computes, from the same rounded input whatever `dtype` is."""
    frame, generator = _frame(trial.method, trial.classes).to(device), torch.Generator().manual_seed(0)
    features, upstream, scores = torch.randn(3, trial.rows, trial.classes, generator=generator).to(
        trial.dtype
    )
    target, weight, smoothing = scores.argmax(1), None, 0.0
    target[1] = -100
    if trial.soft:
        target, smoothing = (3 * scores.float()).softmax(1), 0.1
        weight = torch.linspace(0.5, 1.5, trial.classes).to(device)
    x = features.to(device, dtype).requires_grad_()
    details = fixed_frame_loss(
        x, target.to(device), frame, weight=weight, label_smoothing=smoothing, backend=name, details=True
    )
    # A factor such as a gradient scaler's, or float16 would underflow.
    outputs = {"loss": details.loss, "logits": details.logits}
    (outputs["gradient"],) = torch.autograd.grad(1024 * details.loss, x)
    if isinstance(frame, TreeFrame):
        outputs["frame's logits"] = logits = frame(x, backend=name)
        (outputs["frame's backward"],) = torch.autograd.grad(logits, x, upstream.to(x))
    return {part: value.detach().cpu() for part, value in outputs.items()}
