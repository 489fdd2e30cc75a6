"""`haframe-fast check`: what is installed, and whether each back end agrees with the reference here."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from .. import backends
from .._core.version import __version__
from ..errors import SlowPathWarning
from .trials import CPU, trials_for, verdict

FUSED = ("cpu", "cuda", "triton")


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
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(count)]
    for line in _versions(gpus):
        print(line)

    usable = _report_back_ends(gpus)
    failures = [f"{name} is required" for name in args.require if name not in dict(usable)]
    for name, device in usable or [("reference", CPU)]:
        if not _run_trials(name, device):
            failures.append(f"{name} on {device}")
    print(f"\nFAILED: {'; '.join(failures)}" if failures else "\nall checks passed")
    return 1 if failures else 0


def _report_back_ends(gpus: list[torch.device]) -> list[tuple[str, torch.device]]:
    """Say why each back end is or is not there, and give those that are, with their devices."""
    print("\nback ends\n  reference: available")
    usable = []
    for name in FUSED:
        for device in gpus if gpus and name != "cpu" else [CPU]:
            if reason := backends.load(name).why_not(device, torch.float32, False):
                print(f"  {name}: not available: {reason}")
            else:
                print(f"  {name}: available on {device}")
                usable.append((name, device))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)  # the reasons stand above
        for device in (CPU, *gpus):
            tree, dense = (backends.choose("auto", device, torch.float32, dense) for dense in (False, True))
            print(f"  auto on {device}: {tree} for tree frames, {dense} for dense frames")
    return usable


def _run_trials(name: str, device: torch.device) -> bool:
    print(f"\n{name} on {device}, against the reference in float64", flush=True)
    trials, all_passed = trials_for(name, device), True
    # Triton's trials spend their time in its compiler, which runs side by side in threads.
    with ThreadPoolExecutor(len(trials) if name == "triton" else 1) as pool:
        for trial, (passed, line) in zip(
            trials, pool.map(partial(verdict, name=name, device=device), trials)
        ):
            print(f"  {trial!s:<46} {line}", flush=True)
            all_passed &= passed
    return all_passed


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
