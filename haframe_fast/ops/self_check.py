"""Before a GPU kernel's first result is used, the kernel is compared with the reference on made-up rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from .. import backends
from .._core import private
from .._core.tensors import no_autocast
from ..errors import BackendError
from ..interface.backend import Call
from ..interface.common import num_labels
from ..tables.dense import DenseTables

CHECKED_DEVICES = {"cuda"}
TRIAL_ELEMENTS = 2**23
FEWEST_ROWS = 5
LARGEST_DENSE = 1536  # classes and features; a larger dense frame runs the same kernels
TOLERANCE = 1e-4  # of a row's norm; for a half type, its own precision

# Runs the back end of that name on seeded input, and gives named results whose first dimension is the rows.
Trial = Callable[[str], dict[str, Tensor]]

_faults: dict[Hashable, str | None] = {}  # for each back end, device, type and variant that was tried


def sound_backend(
    variant: Hashable, name: str, may_fall_back: bool, device: torch.device, dtype: torch.dtype, trial: Trial
) -> str:
    """`name`, unless it fails `trial`: then the next sound back end, or an error unless `may_fall_back`.

    `variant` is whatever else decides which kernel runs. Each is tried once, outside capture and tracing.
    """
    if device.type not in CHECKED_DEVICES or name == "reference":
        return name
    key = (name, device, dtype, variant)
    if key not in _faults:
        if private.dispatch_modes() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return name
        with torch.no_grad(), no_autocast(device):
            _faults[key] = _find_fault(trial, name, max(TOLERANCE, torch.finfo(dtype).eps))
    if (fault := _faults[key]) is None:
        return name
    if not may_fall_back:
        raise BackendError(f"backend {name!r} failed its self-check: {fault}. Use another, or backend='auto'")
    return sound_backend(variant, backends.fall_back(name, device, dtype, fault), True, device, dtype, trial)


def _find_fault(trial: Trial, name: str, tolerance: float) -> str | None:
    try:
        actual = trial(name)
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel
    except Exception as error:  # a compiler's or a driver's, of any class
        return f"{type(error).__name__}: {' '.join(str(error).split()):.500}"
    for part, expected in trial("reference").items():
        exact = torch.atleast_1d(expected).double()
        errors = (actual[part].reshape(exact.shape) - exact).reshape(len(exact), -1).norm(dim=1)
        sizes = exact.reshape(len(exact), -1).norm(dim=1)
        # A row that is small by chance is held against the mean.
        worst = float((errors / sizes.clamp_min(sizes.mean() + torch.finfo(torch.float32).tiny)).max())
        if not worst <= tolerance:
            return f"its {part} differs from the reference's by {worst:.1e} of a row's norm"
    return None


def trial_rows(width: int, device: torch.device) -> list[int]:
    """Few, some and many rows for each multiprocessor, since a block takes more rows as they grow."""
    units = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    most = max(FEWEST_ROWS, TRIAL_ELEMENTS // width)
    return sorted({max(FEWEST_ROWS, min(rows, most)) for rows in (1, 3 * units, 8 * units)})


def noise(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    """Normal float32 values that depend on the arguments alone, and leave every random state as it is."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def made_up_call(like: Call, rows: int, dtype: torch.dtype) -> Call:
    """A call of the same kind. `dtype` is that of its sums."""
    tables, device, options = like.tables, like.target.device, like.options._replace(ignore_index=-100)
    if isinstance(tables, DenseTables):
        tables = _made_up_frame(tables, rows, dtype)
    classes = tables.num_classes
    if like.target.is_floating_point():
        target = made_up_target(rows, classes, None, device).to(dtype)
    else:
        target = made_up_target(
            rows, classes, num_labels(tables) if options.partial_labels else classes, device
        )
    weight = None if like.weight is None else torch.linspace(0.5, 1.5, classes, dtype=dtype, device=device)
    return Call(tables, target, weight, torch.tensor([0.4, 0.6], dtype=torch.float64, device=device), options)


def made_up_target(rows: int, classes: int, labels: int | None, device: torch.device) -> Tensor:
    """Probabilities, or with a count of `labels`, labels. Among those are -100 and the greatest."""
    if labels is None:
        return (3 * noise((rows, classes), device, 1)).softmax(1)
    target = torch.randint(labels, (rows,), generator=torch.Generator("cpu").manual_seed(1), device="cpu")
    target[1], target[2] = -100, labels - 1
    return target.to(device)


def _made_up_frame(like: DenseTables, rows: int, dtype: torch.dtype) -> DenseTables:
    """Tables with the same parts. The user's may be too large for the reference, or may change each call."""
    classes, dim = (min(size, LARGEST_DENSE) for size in like.vectors.shape)
    device = like.vectors.device
    tables = DenseTables.of(noise((classes, dim), device, 2).to(dtype) / dim**0.5)
    positions = torch.arange(classes, device=device)
    if like.similarity is not None:
        wide = DenseTables.of(tables.vectors.double())  # a float32 product may be set to run in TF32
        tables = tables._replace(similarity=wide.similarity_rows(positions).to(dtype))
    if like.cosine_targets is not None:
        tables = tables._replace(cosine_targets=noise((rows, classes), device, 3).tanh().to(dtype))
    spans = torch.tensor([[0, classes], [0, (classes + 1) // 2]], device=device)
    return tables._replace(positions=positions, ancestor_spans=spans)
