"""The options that `fit` and `demo` share."""

from __future__ import annotations

import argparse

from ..frame.build import DEFAULT_GAMMA
from ..training.recipe import FEW_ROWS, HEADS, PRECISIONS, STARTS, Recipe
from .arguments import device, number, several
from .report import METRICS

HXE_ALPHAS, SOFT_BETAS = "0.1,0.3,0.5", "15,30,60"


def add_training_options(parser: argparse.ArgumentParser) -> None:
    count, positive = number(int, 1), number(float, 0, strict=True)
    weights, as_is = several(number(float, 0)), "(default: %(default)s)"

    loss = parser.add_argument_group("the loss (several values, as in --gamma 1,2,3, start a sweep)")
    add = loss.add_argument
    add(
        "--gamma",
        type=several(positive),
        default=[DEFAULT_GAMMA],
        help="how fast similarity falls (default: 3)",
    )
    add("--alpha", type=weights, help="the cosine term's weight (default: 50 / classes, at most 0.5)")
    add(
        "--margin",
        type=weights,
        help="by which far classes must lose (default: from 0 at 100 classes up to 7)",
    )
    add("--select", choices=METRICS, default="distance@1", help=f"what a sweep optimises {as_is}")
    add("--method", choices=("tree", "eigen"), default="tree", help=f"the kind of frame {as_is}")
    add("--draws", type=count, help="rival classes a row, for a drawn gradient (default: the exact one)")

    add = parser.add_argument_group("rivals").add_argument
    add("--compare", action="store_true", help="also train HXE, soft labels and the conditional softmax")
    add("--hxe-alpha", type=weights, default=HXE_ALPHAS, help=f"to choose among {as_is}")
    add("--soft-beta", type=several(positive), default=SOFT_BETAS, help=f"to choose among {as_is}")

    add = parser.add_argument_group("probabilities and answers").add_argument
    add("--temperature", type=positive, help="divides the logits (default: fitted on the validation rows)")
    add("--accuracy", type=several(positive), help="to report calibrated answers at (default: 0.95)")

    add = parser.add_argument_group(f"training (few rows: at most {FEW_ROWS:,})").add_argument
    add("--head", choices=HEADS, default="narrow", help=as_is)
    add("--start", choices=STARTS, help="the narrow head's first weights (default: as suits the rows)")
    add("--width", type=count, help="of the narrow head (default: the features', up to 512; few rows: 4,096)")
    add("--blocks", type=number(int, 0), help="residual blocks of the narrow head (default: 1; few rows: 0)")
    add("--epochs", type=count, default=Recipe.epochs, help=as_is)
    add("--batch-size", type=number(int, 2), default=Recipe.batch_size, help=as_is)
    add("--learning-rate", type=positive, help="(default: 0.002; few rows: 0.0005)")
    add("--weight-decay", type=number(float, 0), default=Recipe.weight_decay, help=as_is)
    add(
        "--seed",
        type=several(number(int, 0)),
        default="0",
        help=f"several, as in 0,1,2, are averaged {as_is}",
    )
    add("--device", type=device, default=Recipe.device, help=as_is)
    add("--precision", choices=PRECISIONS, default=Recipe.precision, help=f"of the matrix products {as_is}")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
