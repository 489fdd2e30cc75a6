"""The options that `inspect` and `build` share to choose a frame's similarities."""

from __future__ import annotations

import argparse

from ..frame import Frame
from ..tables.mapping import MAPPINGS


def add_similarity_options(parser: argparse.ArgumentParser, gamma_help: str) -> None:
    parser.add_argument("--gamma", type=float, help=gamma_help)
    parser.add_argument(
        "--s-min", type=float, help="the floor of the similarities (default: the lowest valid)"
    )
    parser.add_argument(
        "--mapping",
        choices=MAPPINGS,
        default="exponential",
        help="from distance to similarity; linear takes no gamma (default: exponential)",
    )


def describe_mapping(frame: Frame) -> str:
    return "linear mapping" if frame.gamma is None else f"gamma {frame.gamma:g}"
