"""Argument types, path checks and notes that the commands share."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from .._core.files import check_writable

Number = TypeVar("Number", int, float)


def number(kind: type[Number], least: float, *, strict: bool = False) -> Callable[[str], Number]:
    """A finite number of at least `least`, or above it if `strict`."""

    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if (value > least if strict else value >= least) and value < (2**63 if kind is int else math.inf):
                return value
        except ValueError:
            pass
        wanted = (
            f"{'an integer' if kind is int else 'a number'} {'above' if strict else 'of at least'} {least}"
        )
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


def several(parse: Callable[[str], Number]) -> Callable[[str], list[Number]]:
    """Values between commas, without repeats."""
    return lambda text: list(dict.fromkeys(parse(part) for part in text.split(",")))


def device(text: str) -> str:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0][:200]}") from None
    return text


def check_output(path: str, inputs: Iterable[str | None]) -> None:
    """Fail before the work, not after it, and never overwrite an input."""
    target = check_writable(path)
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise ValueError(f"cannot write {path}: its folder does not exist or is read-only")
    others = (os.path.expanduser(other) for other in inputs if other)
    if target.exists() and any(os.path.exists(other) and target.samefile(other) for other in others):
        raise ValueError(f"cannot write {path}: it is one of the inputs")


def note(text: str) -> None:
    print(f"haframe-fast: note: {text}", file=sys.stderr)
