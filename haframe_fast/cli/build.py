"""`haframe-fast build`: store the frame of a taxonomy."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..errors import FrameError
from ..frame import build_frame
from ..frame.build import DEFAULT_GAMMA, METHODS
from .arguments import check_output
from .frame_options import add_similarity_options, describe_mapping
from .taxonomy_options import add_taxonomy_options, as_flags, read_taxonomy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("taxonomy", metavar="FILE", type=Path, help="a taxonomy file")
    parser.add_argument("-o", "--output", required=True, type=Path, help="such as frame.safetensors")
    add_similarity_options(parser, f"how fast similarity falls with distance (default: {DEFAULT_GAMMA:g})")
    parser.add_argument(
        "--method",
        choices=METHODS,
        default="tree",
        help="eigen is the paper's dense construction, for --dim or any distances (default: tree)",
    )
    parser.add_argument("--dim", type=int, help="the length of the features (default: the number of classes)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the rotation (default: 0)")
    add_taxonomy_options(parser)


def run(args: argparse.Namespace) -> None:
    check_output(args.output, [args.taxonomy, args.classes])
    taxonomy = read_taxonomy(args.taxonomy, args)
    gamma = DEFAULT_GAMMA if args.gamma is None and args.mapping == "exponential" else args.gamma
    settings = {name: getattr(args, name) for name in ("s_min", "method", "dim", "seed", "mapping")}
    try:
        frame = build_frame(taxonomy, gamma=gamma, **settings)
    except FrameError as error:
        raise FrameError(as_flags(str(error))) from None
    frame.save(args.output)
    print(
        f"wrote {args.output}: {frame.num_classes:,} classes, dim {frame.dim:,}, method {args.method}, "
        f"{describe_mapping(frame)}, s_min {frame.s_min:.7g}"
    )
