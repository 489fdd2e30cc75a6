"""`haframe-fast demo`: what `fit` does, on generated features, and the loss's speed beside dense PyTorch."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifier import Classifier
from ..frame import build_frame
from ..loss import FixedFrameLoss
from ..synthetic import ranked_taxonomy
from ..training.examples import Examples
from ..training.temperature import HELD_SHARE
from .comparison import Comparison
from .demo_data import demo_taxonomy, generated_examples
from .report import format_report
from .training_options import add_training_options

TRAIN_ROWS, TEST_ROWS, CALIBRATION_ROWS = 8000, 4000, 1000
SHOWN_ROWS = 6
TIMED_CLASSES, TIMED_ROWS, TIMED_SECONDS = (100, 1000, 4000), 256, 0.7
ALPHA = 0.4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_options(parser)


def run(args: argparse.Namespace) -> None:
    taxonomy = demo_taxonomy()
    train, test, calibration = generated_examples(taxonomy, TRAIN_ROWS, TEST_ROWS, CALIBRATION_ROWS)
    if not args.json:
        print(
            "A built-in taxonomy of animals, plants and objects, with generated features (not real data).\n"
        )
    comparison = Comparison(taxonomy, args, train, HELD_SHARE, test, calibration)
    comparison.run()
    if not args.json:
        print(format_report(comparison.report))
        _show_answers(comparison.classifier, test.take(slice(SHOWN_ROWS)), max(comparison.accuracies))
    speed = [time_losses(count, torch.device(args.device)) for count in TIMED_CLASSES]
    if args.json:
        print(json.dumps({**comparison.report, "data": "generated", "speed": speed}, indent=2))
        return
    threads = torch.get_num_threads()
    where = f"CPU threads: {threads}" if args.device == "cpu" else args.device
    print(f"\nThe loss on generated trees, forward and backward, {TIMED_ROWS} rows of float32, {where}:")
    print(f"{'classes':>8}{'dense PyTorch':>17}{'haframe_fast':>17}{'speed-up':>11}")
    for row in speed:
        dense, fused = row["dense_ms"], row["haframe_fast_ms"]
        print(f"{row['num_classes']:8,}{dense:14.2f} ms{fused:14.2f} ms{dense / fused:10.1f}x")


def _show_answers(model: Classifier, rows: Examples, accuracy: float) -> None:
    with torch.no_grad():
        logits = model(rows.features.to(model.frame.device))
    classes, answers = model.frame.classes, model.calibration(accuracy).predict(logits).names
    assert isinstance(answers, list)
    print(f"\nThe first test rows:\n{'true class':20}{'best guess':20}answer at {100 * accuracy:g}%")
    for label, guess, answer in zip(rows.labels.tolist(), logits.argmax(1).tolist(), answers):
        print(f"{classes[label]:20}{classes[guess]:20}{answer}", flush=True)


def time_losses(num_classes: int, device: torch.device) -> dict[str, float]:
    """Median times of this package's loss and of the same loss in eager PyTorch, with W and S precomputed."""
    frame = build_frame(ranked_taxonomy(num_classes), gamma=3.0, device=device)
    vectors, similarity = frame.vectors(), frame.similarity()
    features = torch.randn(TIMED_ROWS, num_classes, device=device, requires_grad=True)
    labels = torch.randint(num_classes, (TIMED_ROWS,), device=device)

    def dense(features: Tensor, labels: Tensor) -> Tensor:
        logits = features @ vectors.T
        cosine = F.mse_loss(logits / features.norm(dim=1, keepdim=True), similarity[labels], reduction="sum")
        return (1 - ALPHA) * F.cross_entropy(logits, labels) + ALPHA / len(labels) * cosine

    def milliseconds(loss_of: Callable[[Tensor, Tensor], Tensor]) -> float:
        times: list[float] = []
        while len(times) < 4 or sum(times[1:]) < TIMED_SECONDS:  # the first call only warms up
            start = time.perf_counter()
            torch.autograd.grad(loss_of(features, labels), features)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times.append(time.perf_counter() - start)
        return 1000 * median(times[1:])

    return {
        "num_classes": num_classes,
        "dense_ms": milliseconds(dense),
        "haframe_fast_ms": milliseconds(FixedFrameLoss(frame, ALPHA)),
    }
