"""The frame beside a cross-entropy baseline: what `fit` and `demo` both run."""

from __future__ import annotations

import argparse
import itertools
import sys
from dataclasses import asdict, dataclass, field, fields
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import metrics, prediction
from ..backends import choose
from ..classifier import Classifier
from ..frame import Frame, build_frame
from ..loss.linear import default_alpha
from ..taxonomy import Taxonomy
from ..training.examples import Examples
from ..training.recipe import (
    DEFAULT_GAMMA,
    FEW_ROWS,
    HEADS,
    STARTS,
    Recipe,
    logits_in_chunks,
    train_baseline,
    train_frame,
)
from .arguments import device, number, several

METRICS = ("top1", "severity", "distance@1", "distance@5", "distance@20")
MODELS = {
    "frame": "frame",
    "cross_entropy": "cross-entropy",
    "frame_reranked": "frame, re-ranked",
    "cross_entropy_reranked": "cross-entropy, re-ranked",
}
RANKED = 20
Scores = dict[str, float]


def add_training_options(parser: argparse.ArgumentParser) -> None:
    count, positive = number(int, 1), number(float, 0, strict=True)
    add = parser.add_argument_group(
        "the loss (several values, as in --gamma 1,2,3, start a sweep)"
    ).add_argument
    add(
        "--gamma",
        type=several(positive),
        help=f"how fast similarity falls with distance (default: {DEFAULT_GAMMA:g})",
    )
    add(
        "--alpha",
        type=several(number(float, 0)),
        help="the cosine term's weight (default: 50 / classes, at most 0.5)",
    )
    add(
        "--select",
        choices=METRICS,
        default="distance@1",
        help="what a sweep optimises (default: %(default)s)",
    )
    add(
        "--method", choices=("tree", "eigen"), default="tree", help="the kind of frame (default: %(default)s)"
    )
    add = parser.add_argument_group(f"training (few rows: at most {FEW_ROWS:,})").add_argument
    add("--head", choices=HEADS, default="narrow", help="(default: %(default)s)")
    add("--start", choices=STARTS, help="the narrow head's first weights (default: as suits the rows)")
    add("--width", type=count, help="of the narrow head (default: the features', up to 512; few rows: 4,096)")
    add("--blocks", type=number(int, 0), help="residual blocks of the narrow head (default: 1; few rows: 0)")
    add("--epochs", type=count, default=Recipe.epochs, help="(default: %(default)s)")
    add("--batch-size", type=number(int, 2), default=Recipe.batch_size, help="(default: %(default)s)")
    add("--learning-rate", type=positive, help="(default: 0.002; few rows: 0.0005)")
    add("--weight-decay", type=number(float, 0), default=Recipe.weight_decay, help="(default: %(default)s)")
    add(
        "--seed",
        type=several(number(int, 0)),
        default=[0],
        help="several, as in 0,1,2, are averaged (default: 0)",
    )
    add("--device", type=device, default=Recipe.device, help="(default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


@dataclass
class Run:
    """A trained model, its scores, and the label it gave each row."""

    model: nn.Module
    plain: Scores
    reranked: Scores
    predicted: Tensor
    collapse: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Outcome:
    """`report` is what --json prints. The runs are those of the first seed."""

    report: dict[str, Any]
    frame: Run
    baseline: Run
    labels: Tensor

    @property
    def classifier(self) -> Classifier:
        assert isinstance(self.frame.model, Classifier)
        return self.frame.model


class Comparison:
    def __init__(self, taxonomy: Taxonomy, args: argparse.Namespace, *, track_collapse: bool = False) -> None:
        self.taxonomy, self.args, self.track_collapse = taxonomy, args, track_collapse
        alphas = args.alpha or [default_alpha(taxonomy.num_classes)]
        self.grid = list(itertools.product(args.gamma or [DEFAULT_GAMMA], alphas))
        self.frames = {  # built first, so that a gamma with no frame fails before any training
            (gamma, args.seed[0]): self._build(gamma, args.seed[0]) for gamma in dict(self.grid)
        }

    def _build(self, gamma: float, seed: int) -> Frame:
        return build_frame(
            self.taxonomy, gamma=gamma, method=self.args.method, seed=seed, device=self.args.device
        )

    def run(self, train: Examples, validation: Examples | float, test: Examples | None) -> Outcome:
        """Sweep on `validation` (rows, or a share of `train`), then score on `test` if there is one."""
        count = self.taxonomy.num_classes
        options = {option.name: getattr(self.args, option.name) for option in fields(Recipe)}
        self.recipe = Recipe.suited_to(train, count, **options)
        seeds, sweeping = self.args.seed, len(self.grid) > 1
        if test is not None and not sweeping:
            tuning = (train, test)  # never used
        else:
            tuning = (train, validation) if isinstance(validation, Examples) else train.split(validation)
        tuning = tuning[0], self._scorable(tuning[1])
        final = tuning if test is None else (train, self._scorable(test))
        reuse = sweeping and test is None  # the sweep's winner is then the first seed's run
        trained_on = [tuning[0]] * (len(self.grid) if sweeping else 0) + [final[0]] * (2 * len(seeds) - reuse)

        runs: list[dict[str, Scores]] = []
        with self._progress_bar(trained_on) as bar:
            (gamma, alpha), winner, sweep = (
                self._sweep(*tuning, bar) if sweeping else (self.grid[0], None, [])
            )
            for seed in seeds:
                if winner and reuse and not runs:
                    frame = winner
                else:
                    frame = self._frame_run(*final, gamma, alpha, seed, bar)
                baseline = self._baseline_run(*final, seed, bar)
                if not runs:
                    outcome = Outcome({}, frame, baseline, final[1].labels)
                scores = frame.plain, baseline.plain, frame.reranked, baseline.reranked
                runs.append(dict(zip(MODELS, scores)))

        for name in MODELS:
            outcome.report[name] = {metric: fmean(run[name][metric] for run in runs) for metric in METRICS}
        outcome.report["settings"] = {
            "gamma": gamma,
            "alpha": alpha,
            "train_rows": len(final[0].labels),
            "ancestor_rows": int((final[0].labels >= count).sum()),
            "scored_rows": len(final[1].labels),
            "scored_on": "validation" if test is None else "test",
            **self._settings(outcome.classifier),
        }
        outcome.report["sweep"] = sweep
        outcome.report["runs"] = [{"seed": seed, **run} for seed, run in zip(seeds, runs)]
        return outcome

    def _scorable(self, examples: Examples) -> Examples:
        if not len((known := examples.of_classes(self.taxonomy.num_classes)).labels):
            raise ValueError("every row to score has an ancestor label, but the scores need classes")
        return known

    def _progress_bar(self, trained_on: list[Examples]) -> tqdm:
        steps = self.recipe.epochs * sum(self.recipe.steps_per_epoch(len(each.labels)) for each in trained_on)
        pace = {} if sys.stderr.isatty() else {"mininterval": 10, "maxinterval": 600}  # a log keeps all lines
        return tqdm(total=steps, unit="step", leave=False, disable=self.args.quiet, **pace)

    def _settings(self, model: Classifier) -> dict[str, Any]:
        return {
            "num_classes": self.taxonomy.num_classes,
            "select": self.args.select,
            "method": self.args.method,
            "backend": choose("auto", model.frame.device, torch.float32, self.args.method != "tree"),
            "seeds": self.args.seed,
            **asdict(self.recipe),
        }

    def _sweep(
        self, train: Examples, validation: Examples, bar: tqdm
    ) -> tuple[tuple[float, float], Run, list[dict[str, Any]]]:
        select, table = self.args.select, []
        best: tuple[float, tuple[float, float], Run] | None = None
        for gamma, alpha in self.grid:
            run = self._frame_run(train, validation, gamma, alpha, self.args.seed[0], bar)
            table.append({"gamma": gamma, "alpha": alpha, "frame": run.plain, "frame_reranked": run.reranked})
            cost = -run.plain[select] if select == "top1" else run.plain[select]
            if best is None or cost < best[0]:
                best = cost, (gamma, alpha), run
        assert best is not None
        return best[1], best[2], table

    def _frame_run(
        self, train: Examples, scored: Examples, gamma: float, alpha: float, seed: int, bar: tqdm
    ) -> Run:
        bar.set_description(f"gamma {gamma:g}, alpha {alpha:g}, seed {seed}")
        frame = self.frames.get((gamma, seed)) or self._build(gamma, seed)
        history: list[dict[str, float]] = []
        tracked = self.track_collapse and seed == self.args.seed[0]
        run = self._score(
            train_frame(train, frame, alpha, self.recipe, seed, bar, history if tracked else None), scored
        )
        run.collapse = history
        return run

    def _baseline_run(self, train: Examples, scored: Examples, seed: int, bar: tqdm) -> Run:
        bar.set_description(f"cross-entropy, seed {seed}")
        return self._score(train_baseline(train, self.taxonomy, self.recipe, seed, bar), scored)

    def _score(self, model: nn.Module, examples: Examples) -> Run:
        taxonomy, count = self.taxonomy, self.taxonomy.num_classes
        chunks = [
            (logits.topk(min(RANKED, count)).indices, prediction.rerank(logits, taxonomy, RANKED).labels)
            for _, logits in logits_in_chunks(model, examples.features, count)
        ]
        both = [torch.cat(ranking).cpu() for ranking in zip(*chunks)]
        plain, reranked = (metrics.summary(ranking, examples.labels, taxonomy) for ranking in both)
        for scores in (plain, reranked):
            scores["top1"] *= 100
        return Run(model, plain, reranked, both[0][:, 0])


def format_report(report: dict[str, Any]) -> str:
    settings, lines = report["settings"], []
    if report["sweep"]:
        rows = {}
        for entry in report["sweep"]:
            chosen = (entry["gamma"], entry["alpha"]) == (settings["gamma"], settings["alpha"])
            rows[f"gamma {entry['gamma']:g}, alpha {entry['alpha']:g}{' *' * chosen}"] = entry["frame"]
        lines += [f"Sweep on the validation rows (* has the best {settings['select']}):", *_table(rows), ""]
    seeds = settings["seeds"]
    if settings["ancestor_rows"]:
        lines.append(
            f"{settings['ancestor_rows']:,} training rows have ancestor labels. No such row is scored."
        )
    lines += [
        "{num_classes:,} classes, {train_rows:,} training rows, {head} head, {method} frame, "
        "gamma {gamma:g}, alpha {alpha:g}, back end {backend!r}".format(**settings),
        f"On {settings['scored_rows']:,} {settings['scored_on']} rows"
        + (f", mean of {len(seeds)} seeds:" if len(seeds) > 1 else ":"),
        *_table({title: report[name] for name, title in MODELS.items()}),
    ]
    return "\n".join(lines)


def _table(rows: dict[str, Scores]) -> list[str]:
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>13}" for title in ("top-1 %", *METRICS[1:]))]
    for title, scores in rows.items():
        cells = (f"{scores[metric]:13.{2 if metric == 'top1' else 3}f}" for metric in METRICS)
        lines.append(title.ljust(width) + "".join(cells))
    return lines
